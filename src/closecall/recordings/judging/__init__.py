"""Two recordings, through the judge of a comparison. It can ask for no second run of either."""

import dataclasses
import math

from closecall.align.results import Pairing
from closecall.judge import summary
from closecall.judge.asks import Inquiry, observe
from closecall.judge.comparison import Options
from closecall.judge.evidence import Evidence
from closecall.judge.maths import judge_maths
from closecall.judge.pictures import illustrated
from closecall.recordings.judging import caveats, set_up
from closecall.recordings.judging.culprits import find_culprit, first_stage
from closecall.recordings.judging.noise import RecordedSide
from closecall.recordings.judging.remarks import with_remarks
from closecall.recordings.judging.results import Results, lay_out
from closecall.recordings.judging.review import Review
from closecall.recordings.judging.starts import Kinship, Start, pair_sources
from closecall.recordings.records import Recordings
from closecall.types.finding import Finding, Verdict
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import RunRequest
from closecall.types.wording import some


def judge_recordings(
    recordings: Recordings, options: Options
) -> tuple[Inquiry[Finding], list[RecordedSide]]:
    """The inquiry, and the sides that answer it."""
    starts = pair_sources(recordings, options.names)
    results = lay_out(recordings, starts)
    return _inquiry(recordings, starts, results, options), list(map(RecordedSide, results.traces))


def _inquiry(
    recordings: Recordings, starts: list[Start], results: Results, options: Options
) -> Inquiry[Finding]:
    finding = yield from _judge(recordings, starts, results, options)
    if all(start.kinship is Kinship.SAME for start in starts):
        finding = caveats.if_bits_agree(finding, results)
    if finding.passed:
        finding = caveats.if_incomplete(finding, recordings, results)
    else:
        finding = caveats.if_out_of_step(finding, recordings)
    return with_remarks(finding, recordings, starts, results)


def _judge(
    recordings: Recordings, starts: list[Start], results: Results, options: Options
) -> Inquiry[Finding]:
    pairing, traces = Pairing([], list(results.rows)), results.traces
    theirs = yield from observe(REFERENCE, RunRequest(), traces[REFERENCE])
    ours = yield from observe(CANDIDATE, RunRequest(), traces[CANDIDATE])
    evidence = Evidence(pairing, (theirs.beside(ours), ours.beside(theirs)))
    # It rules on every pair at once. What it then asks for, to lift a doubt, no file has.
    next(judge_maths(evidence, pairing.pairs), None)
    review = Review(recordings, results, evidence, starts)
    review.settle_maths()

    if unlike := set_up.unlike_starts(recordings, starts):
        failing = [
            row.stage[0] for p, row in results.rows.items() if not evidence.rulings[p].verdict.safe
        ]
        same_code = all(review.likeness(pair).same for pair in pairing.pairs)
        # An earlier step's fault comes first. Other code may expect other values.
        in_time = [
            s for s in unlike if set_up.step_at(recordings, s) <= min(failing, default=math.inf)
        ]
        if blamed := [s for s in in_time if same_code or (s.namesakes and failing)]:
            finding = set_up.different_start(recordings, blamed)
            return _at_step(finding, recordings, set_up.step_at(recordings, blamed[0]))
        names = some(dict.fromkeys(start.sides[REFERENCE].name for start in unlike))
        evidence.notes.append(f"{names}: other values in the candidate")

    if not evidence.ruled(Verdict.DIFFERENT):
        yield from review.settle_accuracy()
    verdict, found, step = yield from find_culprit(recordings, results, evidence, review)
    finding = summary.conclude(evidence, verdict, found, [], options.min_effect)
    if first := first_stage(results, evidence):
        earliest = summary.conclude(first, verdict, found, [], options.min_effect)
        finding = dataclasses.replace(
            finding, summary=earliest.summary, worst=earliest.worst, bits_lost=earliest.bits_lost
        )
    return _at_step(illustrated(finding, evidence), recordings, step)


def _at_step(finding: Finding, recordings: Recordings, step: int | None) -> Finding:
    stepped = any(
        len(recording.steps) > 1 or recording.steps[0].optimizer for recording in recordings
    )
    if finding.culprit is None or not stepped:
        return finding
    return dataclasses.replace(finding, culprit=dataclasses.replace(finding.culprit, step=step))
