"""What a finding must add because it comes from two files."""

import dataclasses
from collections.abc import Iterator

from closecall.align.values import ancestors
from closecall.recordings.judging import values
from closecall.recordings.judging.reasons import FLIPPED
from closecall.recordings.judging.results import Results, Row
from closecall.recordings.judging.starts import Start
from closecall.recordings.records import Recordings, Role
from closecall.types.finding import Finding, Table, TensorFinding, Verdict
from closecall.types.graph import Origin
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Kind
from closecall.types.wording import count, size, some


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
    notes = (*_on_starts(starts), *finding.notes, *results.notes, *_on_runs(recordings, results))
    return dataclasses.replace(
        finding,
        worst=finding.worst and restated(finding.worst),
        tensors=tuple(map(restated, finding.tensors)),
        coverage=dataclasses.replace(
            finding.coverage, checked=tuple(_checked(recordings, starts, results))
        ),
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
    theirs, ours = (outcome.value for outcome in row.sides)
    detail = tensor.detail if tensor.verdict is not Verdict.DIFFERENT else None
    if theirs.shape != ours.shape:
        detail = values.unlike_shapes(theirs, ours)
    elif not values.holds_floats(ours) and not row.same_bits:
        detail = "some of its integers differ"
    elif tensor.detail and tensor.detail.startswith("zero or missing"):
        detail = tensor.detail
    return dataclasses.replace(tensor, shape=ours.shape, dtype=ours.dtype, detail=detail)


def _checked(recordings: Recordings, starts: list[Start], results: Results) -> Iterator[str]:
    kinds = [pair.kind for pair in results.rows]
    held = {(s.sides[REFERENCE].role, s.sides[REFERENCE].name) for s in starts}
    roles = [role for role, _ in held]
    parts = [
        count(kinds.count(Kind.OUTPUT), "output"),
        count(kinds.count(Kind.GRADIENT), "gradient"),
    ]
    parts += [count(kinds.count(Kind.AFTER), "changed tensor")] * (Kind.AFTER in kinds)
    parts += [
        count(roles.count(Role.INPUT), "input"),
        count(roles.count(Role.WEIGHT), "state tensor"),
    ]
    steps = len({row.stage[0] for row in results.rows.values()})
    ranks = max(recording.rank.world_size for recording in recordings)
    yield (
        ", ".join(parts) + f" over {steps} steps" * (steps > 1) + f" on {ranks} ranks" * (ranks > 1)
    )
    if sketched := sum(not row.is_whole for row in results.rows.values()):
        yield f"{sketched:,} of the results by their sketches"
    yield "the values come from an observed run on each side"
    for role, recording in zip(ROLES, recordings, strict=True):
        behind = ancestors(recording.nodes, [outcome.node for outcome in recording.outcomes])
        nodes = (recording.nodes[index] for index in sorted(behind))
        if unseen := dict.fromkeys(node.op for node in nodes if node.origin is Origin.UNSHADOWED):
            yield f"no float64 shadow for {some(unseen)} in the {role}"


def _on_starts(starts: list[Start]) -> Iterator[str]:
    near = {s.sides[REFERENCE].name: s for s in starts if s.near}
    if near:
        gap = size(max(start.gap for start in near.values()))
        casts = any(len({s.value.dtype for s in start.sides}) > 1 for start in near.values())
        why = "a cast" if casts else "one seed on another processor"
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
        if recording.other_threads:
            yield f"in the {ROLES[side]}, modules or optimizers ran unrecorded on another thread"
        for note in recording.notes:
            yield note if note in recordings[1 - side].notes else f"in the {ROLES[side]}, {note}"


def _environments(recordings: Recordings) -> Iterator[Table]:
    theirs, ours = recordings[REFERENCE].environment, recordings[CANDIDATE].environment
    rows = tuple(
        (name, theirs.get(name, "-"), ours.get(name, "-"))
        for name in {**theirs, **ours}
        if theirs.get(name) != ours.get(name)
    )
    if rows:
        yield Table(title="The environments differ", columns=("", *ROLES), rows=rows)
