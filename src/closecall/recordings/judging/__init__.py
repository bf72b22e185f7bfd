"""Two recordings, through the judge of a comparison. Neither can be run again."""

import dataclasses
import math
from collections.abc import Sequence

from closecall.align.results import Pairing
from closecall.judge import summary
from closecall.judge.asks import Inquiry
from closecall.judge.comparison import Options
from closecall.judge.evidence import Evidence
from closecall.judge.observed import observe, side_by_side
from closecall.judge.pictures import illustrated
from closecall.judge.rulings import rule
from closecall.recordings.judging import coverage, resume, set_up
from closecall.recordings.judging.batches import match_batches
from closecall.recordings.judging.culprits import changed_formula, find_culprit, first_stage
from closecall.recordings.judging.doubts import Doubts
from closecall.recordings.judging.names import with_plain_names
from closecall.recordings.judging.noise_sources import Recorded, noise_sources
from closecall.recordings.judging.optimizers import first_step
from closecall.recordings.judging.remarks import with_remarks
from closecall.recordings.judging.results import Results, lay_out
from closecall.recordings.judging.schedules import later_difference
from closecall.recordings.judging.side import RecordedSide
from closecall.recordings.judging.starts import Start, pair_sources
from closecall.recordings.judging.window import common_steps
from closecall.recordings.records import Recording, Recordings, Role
from closecall.types.finding import Finding, Verdict
from closecall.types.roles import REFERENCE
from closecall.types.trace import RunRequest
from closecall.types.wording import some


def judge_recordings(ranks: Sequence[Sequence[Recording]], options: Options) -> Inquiry[Finding]:
    """`ranks` has each side's recordings, in the order of its ranks."""
    window = common_steps(ranks, options.names)
    recordings, left_out = with_plain_names(window.recordings)
    batches = match_batches(recordings)
    starts = pair_sources(recordings, batches, options.names)
    results = lay_out(recordings, batches, starts)
    unlike = set_up.unlike_starts(recordings, starts)
    other_weights = any(start.sides[REFERENCE].role is Role.WEIGHT for start in unlike)
    if (window.disjoint or other_weights) and (finding := resume.no_common_step(window)):
        return with_remarks(finding, recordings, starts, results)
    finding = yield from _judge(recordings, starts, unlike, results, options)
    finding = set_up.if_out_of_step(finding, recordings)
    for step, account in coverage.of_gradients(recordings, starts, results):
        finding = _earlier(finding, _at_step(account, recordings, step)).covering(account.coverage)
    if _found_no_fault(finding):
        later = later_difference(recordings, resumed=window.resumed is not None)
        finding = set_up.compiler_fault(recordings) or later or finding
    finding = resume.explained(finding, window, unlike)
    finding = finding.covering(coverage.of_recordings(recordings, starts, results) | left_out)
    return with_remarks(finding, recordings, starts, results)


def _judge(
    recordings: Recordings,
    starts: list[Start],
    unlike: list[Start],
    results: Results,
    options: Options,
) -> Inquiry[Finding]:
    sides = []
    for side, trace in enumerate(results.traces):
        sides.append((yield from observe(side, RecordedSide(trace), RunRequest(), trace)))
    evidence = Evidence(Pairing([], list(results.rows)), side_by_side(*sides))
    doubts = Doubts(recordings, evidence, starts, regrouped=bool(results.batches.regrouped))
    recorded = Recorded(recordings, results, starts, doubts)
    evidence = dataclasses.replace(evidence, known_loose=doubts.loose)
    evidence = yield from rule(evidence, noise_sources(recorded))
    if blamed := _starts_to_blame(unlike, recorded, evidence):
        finding = set_up.different_start(recordings, blamed)
        if finding.verdict is Verdict.DIFFERENT or not (
            changed := changed_formula(recorded, evidence)
        ):
            return _at_step(finding, recordings, blamed[0].step)
        # Whatever else differs, one changed setting in the same ops is a fault.
        evidence = changed
    elif names := some(dict.fromkeys(s.sides[REFERENCE].name for s in unlike if not s.rearranged)):
        evidence = evidence.with_note(f"{names}: other values in the candidate")
    blame, step = yield from find_culprit(recorded, evidence)
    finding = summary.conclude(evidence, blame, options.min_effect)
    if first := first_stage(results, evidence):
        earliest = summary.conclude(first, blame, options.min_effect)
        finding = dataclasses.replace(
            finding, summary=earliest.summary, worst=earliest.worst, bits_lost=earliest.bits_lost
        )
    elif finding.verdict is Verdict.ROUNDING and _all_bits_equal(starts, results):
        finding = summary.identical(evidence.pairing, results.traces)
    # The judge counted sketches, and knows nothing of steps.
    own = dataclasses.replace(finding.coverage, checked=())
    finding = dataclasses.replace(finding, coverage=own)
    if finding.verdict is not Verdict.IDENTICAL:
        finding = illustrated(finding, evidence)
    return _at_step(finding, recordings, step)


def _all_bits_equal(starts: list[Start], results: Results) -> bool:
    same_starts = all(start.equal or start.carried for start in starts)
    return same_starts and all(row.same_bits for row in results.rows.values())


def _starts_to_blame(unlike: list[Start], recorded: Recorded, evidence: Evidence) -> list[Start]:
    """An earlier step's fault comes first. Other code may expect other values."""
    failing = [
        recorded.results.rows[pair].stage[0]
        for pair, ruling in evidence.rulings.items()
        if not (ruling.maths or ruling).verdict.safe
    ]
    same_code = bool(unlike) and all(recorded.likeness(pair).same for pair in evidence.rulings)
    return [
        start
        for start in unlike
        if start.step <= min(failing, default=math.inf)
        if not start.rearranged or start.step in failing
        if same_code or (start.namesakes and failing)
    ]


def _found_no_fault(finding: Finding) -> bool:
    return finding.passed or finding.verdict is Verdict.INCONCLUSIVE


def _earlier(finding: Finding, account: Finding) -> Finding:
    """A lost gradient is the cause of whatever differs in the update, or in later steps."""
    if account.verdict is not Verdict.DIFFERENT or account.culprit is None:
        return finding
    place = finding.culprit and (finding.culprit.step or 0, finding.culprit.phase == "update")
    if _found_no_fault(finding) or (place and place > (account.culprit.step or 0, False)):
        return dataclasses.replace(account, tensors=finding.tensors, notes=finding.notes)
    return finding


def _at_step(finding: Finding, recordings: Recordings, step: int | None) -> Finding:
    stepped = any(len(r.steps) > 1 or r.steps[0].optimizer or r.first_step for r in recordings)
    if finding.culprit is None or step is None or not stepped:
        return finding
    culprit = dataclasses.replace(finding.culprit, step=first_step(recordings) + step)
    return dataclasses.replace(finding, culprit=culprit)
