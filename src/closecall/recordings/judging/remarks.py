"""What a finding must add because it comes from two files."""

import dataclasses
from collections.abc import Iterator

from closecall.recordings.judging import values
from closecall.recordings.judging.reasons import FLIPPED
from closecall.recordings.judging.results import Results, Row
from closecall.recordings.judging.starts import Start
from closecall.recordings.records import Recordings
from closecall.types.finding import Finding, Table, TensorFinding, Verdict
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.wording import size, some


def with_remarks(
    finding: Finding, recordings: Recordings, starts: list[Start], results: Results
) -> Finding:
    rows = {(pair.kind.value, pair.name): row for pair, row in results.rows.items()}

    def restated(tensor: TensorFinding) -> TensorFinding:
        row = rows.get((tensor.kind, tensor.name))
        return tensor if row is None else _restated(tensor, row)

    pictures = finding.pictures
    mapped = pictures.error_map and rows.get((pictures.error_map.kind, pictures.error_map.name))
    if mapped and not mapped.is_whole:
        pictures = dataclasses.replace(pictures, error_map=None)
    notes = (
        *_on_starts(starts, late=any(r.first_step for r in recordings)),
        *finding.notes,
        *_on_runs(recordings, results),
    )
    return dataclasses.replace(
        finding,
        worst=finding.worst and restated(finding.worst),
        tensors=tuple(map(restated, finding.tensors)),
        notes=tuple(dict.fromkeys(notes)),
        tables=(*finding.tables, *_environments(recordings)),
        pictures=pictures,
        environments={role: r.environment for role, r in zip(ROLES, recordings, strict=True)},
    )


def _restated(tensor: TensorFinding, row: Row) -> TensorFinding:
    """The judge described the sketch, not the tensor."""
    if tensor.detail == FLIPPED.detail:
        # Beyond a flip the shadow is not the exact function.
        tensor = dataclasses.replace(tensor, exact_difference=None)
    if row.is_whole:
        return tensor
    reference, candidate = (outcome.value for outcome in row.sides)
    detail = tensor.detail if tensor.verdict is not Verdict.DIFFERENT else None
    if reference.shape != candidate.shape:
        detail = values.unlike_shapes(reference, candidate)
    elif not values.holds_floats(candidate) and not row.same_bits:
        detail = "some of its integers differ"
    elif tensor.detail and tensor.detail.startswith("zero or missing"):
        detail = tensor.detail
    return dataclasses.replace(tensor, shape=candidate.shape, dtype=candidate.dtype, detail=detail)


def _on_starts(starts: list[Start], *, late: bool) -> Iterator[str]:
    near = {s.sides[REFERENCE].name: s for s in starts if s.near and not s.carried}
    if any(start.carried for start in starts):
        yield "one shadow has run on from earlier steps; --skip starts it afresh, which is sharper"
    if near:
        gap = size(max(start.gap for start in near.values()))
        casts = any(len({s.value.dtype for s in start.sides}) > 1 for start in near.values())
        why = "rounding in the skipped steps" if late else "one seed on another processor"
        why = "a cast" if casts else why
        yield f"the runs start up to {gap} apart, as {why} would explain, in {some(near)}"


def _on_runs(recordings: Recordings, results: Results) -> Iterator[str]:
    special = (
        pair.name
        for pair, row in results.rows.items()
        if not row.is_whole and all(values.has_specials(o.value) for o in row.sides)
    )
    if names := dict.fromkeys(special):
        yield f"both sides have NaN, infinity or the lowest number in {some(names)}"
    for side, recording in enumerate(recordings):
        for note in recording.notes:
            yield note if note in recordings[1 - side].notes else f"in the {ROLES[side]}, {note}"


def _environments(recordings: Recordings) -> Iterator[Table]:
    reference, candidate = recordings[REFERENCE].environment, recordings[CANDIDATE].environment
    rows = tuple(
        (name, reference.get(name, "-"), candidate.get(name, "-"))
        for name in {**reference, **candidate}
        if reference.get(name) != candidate.get(name)
    )
    if rows:
        yield Table(title="The environments differ", columns=("", *ROLES), rows=rows)
