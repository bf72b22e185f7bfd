"""Two recordings, through the judge of a comparison. Neither can be run again."""

import dataclasses
import math

from closecall.align.results import Pairing
from closecall.judge import summary
from closecall.judge.asks import Inquiry
from closecall.judge.comparison import Options
from closecall.judge.evidence import Evidence
from closecall.judge.observed import observe, side_by_side
from closecall.judge.pictures import illustrated
from closecall.judge.rulings import rule
from closecall.recordings.judging import caveats, set_up
from closecall.recordings.judging.culprits import find_culprit, first_stage
from closecall.recordings.judging.doubts import Doubts
from closecall.recordings.judging.gaps import Recorded, noise_sources
from closecall.recordings.judging.names import with_plain_names
from closecall.recordings.judging.noise import RecordedSide
from closecall.recordings.judging.remarks import with_remarks
from closecall.recordings.judging.results import Results, lay_out
from closecall.recordings.judging.starts import Start, pair_sources
from closecall.recordings.records import Recordings
from closecall.types.finding import Finding
from closecall.types.roles import REFERENCE
from closecall.types.trace import RunRequest
from closecall.types.wording import some


def judge_recordings(recordings: Recordings, options: Options) -> Inquiry[Finding]:
    recordings = with_plain_names(recordings[0]), with_plain_names(recordings[1])
    starts = pair_sources(recordings, options.names)
    results = lay_out(recordings, starts)
    finding = yield from _judge(recordings, starts, results, options)
    if all(start.equal for start in starts):
        finding = caveats.if_bits_agree(finding, results)
    if finding.passed:
        finding = caveats.if_incomplete(finding, recordings, results)
    else:
        finding = caveats.if_out_of_step(finding, recordings)
    return with_remarks(finding.covering(results.coverage), recordings, starts, results)


def _judge(
    recordings: Recordings, starts: list[Start], results: Results, options: Options
) -> Inquiry[Finding]:
    sides = []
    for side, trace in enumerate(results.traces):
        sides.append((yield from observe(side, RecordedSide(trace), RunRequest(), trace)))
    evidence = Evidence(Pairing([], list(results.rows)), side_by_side(*sides))
    doubts = Doubts(recordings, evidence, starts)
    recorded = Recorded(recordings, results, starts, doubts)
    evidence = dataclasses.replace(evidence, known_loose=doubts.loose)
    evidence = yield from rule(evidence, noise_sources(recorded))
    if unlike := set_up.unlike_starts(recordings, starts):
        if blamed := _starts_to_blame(unlike, recorded, evidence):
            finding = set_up.different_start(recordings, blamed)
            return _at_step(finding, recordings, set_up.step_at(recordings, blamed[0]))
        names = some(dict.fromkeys(start.sides[REFERENCE].name for start in unlike))
        evidence = evidence.with_note(f"{names}: other values in the candidate")
    blame, step = yield from find_culprit(recorded, evidence)
    finding = summary.conclude(evidence, blame, options.min_effect)
    if first := first_stage(results, evidence):
        earliest = summary.conclude(first, blame, options.min_effect)
        finding = dataclasses.replace(
            finding, summary=earliest.summary, worst=earliest.worst, bits_lost=earliest.bits_lost
        )
    return _at_step(illustrated(finding, evidence), recordings, step)


def _starts_to_blame(unlike: list[Start], recorded: Recorded, evidence: Evidence) -> list[Start]:
    """An earlier step's fault comes first. Other code may expect other values."""
    failing = [
        recorded.results.rows[pair].stage[0]
        for pair, ruling in evidence.rulings.items()
        if not (ruling.maths or ruling).verdict.safe
    ]
    same_code = all(recorded.likeness(pair).same for pair in evidence.rulings)
    return [
        start
        for start in unlike
        if set_up.step_at(recorded.recordings, start) <= min(failing, default=math.inf)
        if same_code or (start.namesakes and failing)
    ]


def _at_step(finding: Finding, recordings: Recordings, step: int | None) -> Finding:
    stepped = any(
        len(recording.steps) > 1 or recording.steps[0].optimizer for recording in recordings
    )
    if finding.culprit is None or not stepped:
        return finding
    return dataclasses.replace(finding, culprit=dataclasses.replace(finding.culprit, step=step))
