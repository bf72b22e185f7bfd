"""Laying the results of two recordings side by side, as the traces that the judge reads."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from closecall.align.results import Pair
from closecall.align.weights import Arrangement
from closecall.judge.asks import Traces
from closecall.measure import sizes
from closecall.recordings.judging import values
from closecall.recordings.judging.batches import Batches, rank_pairs
from closecall.recordings.judging.joining import Joiner
from closecall.recordings.judging.optimizers import first_step
from closecall.recordings.judging.regrouped_results import Regrouped
from closecall.recordings.judging.starts import Start
from closecall.recordings.records import (
    MADE_IN_PYTHON,
    Outcome,
    Recording,
    Recordings,
    Role,
    Source,
    step_of,
)
from closecall.types.coverage import Coverage
from closecall.types.finding import Phase
from closecall.types.graph import Origin
from closecall.types.pieces import on_rank
from closecall.types.precision import is_float, precision_of
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Key, Kind, Result, State, Trace

_ORDER: tuple[Phase, ...] = ("state", "forward", "backward", "update")
FORWARD, BACKWARD, UPDATE = range(1, len(_ORDER))


class Row(NamedTuple):
    """One result, as each side has it."""

    sides: tuple[Outcome, Outcome]
    # The step, and the position of the phase within it.
    stage: tuple[int, int]

    @property
    def is_whole(self) -> bool:
        return values.is_whole(*(outcome.value for outcome in self.sides))

    @property
    def is_few(self) -> bool:
        """So that the size of its error depends on luck."""
        return math.prod(self.sides[CANDIDATE].value.shape) < sizes.STEADY_FROM

    @property
    def same_bits(self) -> bool:
        return values.same_bits(*(outcome.value for outcome in self.sides))


@dataclass
class Results:
    traces: Traces
    batches: Batches
    rows: dict[Pair, Row] = field(default_factory=dict)
    # Outputs that only that side has.
    unshared: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    # Those of them that are numbers or text, which version 1 did not always record.
    newly_recorded: list[str] = field(default_factory=list)
    # Each side's gradients and changes that no row compares.
    unpaired: tuple[list[Outcome], list[Outcome]] = field(default_factory=lambda: ([], []))
    coverage: Coverage = field(default_factory=Coverage)

    @property
    def first_update(self) -> tuple[int, int] | None:
        """The stage at which weights first change."""
        return next((row.stage for row in self.rows.values() if row.stage[1] == UPDATE), None)

    @property
    def are_few(self) -> bool:
        return all(row.is_few for row in self.rows.values())


def lay_out(recordings: Recordings, batches: Batches, starts: list[Start]) -> Results:
    traces = _trace(recordings[0], starts, 0), _trace(recordings[1], starts, 1)
    results, joiner = Results(traces, batches), Joiner(recordings, batches, traces)
    outcomes = [_comparable(own, other) for own, other in (recordings, recordings[::-1])]
    steps = min(max((outcome.step for outcome in own), default=0) for own in outcomes) + 1
    found, first = joiner.take(outcomes), first_step(recordings)
    regrouped = Regrouped(results.traces)
    for ranks in rank_pairs(recordings):
        own = [[o for o in outcomes[side] if o.rank == ranks[side]] for side in (0, 1)]
        found += _outputs(recordings, own, results)
        here = [s for s in starts if tuple(source.rank for source in s.sides) == ranks]
        found += regrouped.take(own, here, steps)
        here = [start for start in here if start.match.is_plain]
        found += _of_sources(own, here, steps, results)
    results.coverage |= joiner.coverage | regrouped.coverage
    seen = set()
    for reference, candidate in found:
        # A replica with the bits of an earlier one has nothing to add.
        identity = (
            reference.kind,
            reference.name,
            reference.step,
            reference.value.digest,
            candidate.value.digest,
        )
        if identity not in seen:
            seen.add(identity)
            _add(results, reference, candidate, first)
    results.rows = dict(sorted(results.rows.items(), key=lambda item: item[1].stage))
    return results


def _comparable(recording: Recording, other: Recording) -> list[Outcome]:
    """A file of version 1 does not say what became of tensors outside the modules."""
    outside = {s.name for s in recording.sources if s.role is Role.CONSTANT and other.version < 2}
    return [o for o in recording.outcomes if o.kind is not Kind.AFTER or o.name not in outside]


def _outputs(
    recordings: Recordings, own: list[list[Outcome]], results: Results
) -> list[tuple[Outcome, Outcome]]:
    named = [{(o.name, o.step): o for o in side if o.kind is Kind.OUTPUT} for side in own]
    for side, outputs in enumerate(named):
        for output in (o for key, o in outputs.items() if key not in named[1 - side]):
            is_new = recordings[1 - side].version < recordings[side].version
            is_new &= recordings[side].nodes[output.node].op == MADE_IN_PYTHON
            names = results.newly_recorded if is_new else results.unshared[side]
            names.append(_at_step(output.name, first_step(recordings) + output.step))
    return [(o, named[CANDIDATE][key]) for key, o in named[REFERENCE].items() if key in named[1]]


def _of_sources(
    own: list[list[Outcome]], starts: list[Start], steps: int, results: Results
) -> list[tuple[Outcome, Outcome]]:
    """Gradients and changes. A side that has none left the tensor alone, and that is compared."""
    free: list[dict[tuple[Kind, str, int], Outcome]] = [
        {(o.kind, o.name, o.step): o for o in side if o.kind is not Kind.OUTPUT} for side in own
    ]
    backward = [{step for kind, _, step in side if kind is Kind.GRADIENT} for side in free]
    found = []
    for start in starts:
        if start.differs or len({s.value.shape for s in start.sides}) > 1:
            continue
        latest = [_unchanged(source) for source in start.sides]
        for step in range(steps):
            keys = [(Kind.GRADIENT, source.name, step) for source in start.sides]
            given = [side.get(key) for side, key in zip(free, keys, strict=True)]
            expected = all(
                s.trainable and step in b for s, b in zip(start.sides, backward, strict=True)
            )
            if (some_gradient := given[0] or given[1]) and (expected or all(given)):
                zeros = values.zeros_like(some_gradient.value)
                reference, candidate = (
                    side.pop(key, Outcome(*key, source.node, zeros, source.rank))
                    for side, key, source in zip(free, keys, start.sides, strict=True)
                )
                found.append((reference, candidate))
            keys = [(Kind.AFTER, source.name, step) for source in start.sides]
            if any(key in side for side, key in zip(free, keys, strict=True)):
                latest = [
                    side.pop(key, dataclasses.replace(before, step=step))
                    for side, key, before in zip(free, keys, latest, strict=True)
                ]
                found.append((latest[0], latest[1]))
    for unpaired, left in zip(results.unpaired, free, strict=True):
        unpaired += (outcome for outcome in left.values() if outcome.step < steps)
    return found


def _unchanged(source: Source) -> Outcome:
    return Outcome(Kind.AFTER, source.name, 0, source.node, source.value, source.rank)


def _at_step(name: str, step: int) -> str:
    return f"{name} at step {step}" if step else name


def _add(results: Results, reference: Outcome, candidate: Outcome, first: int) -> None:
    label = on_rank(
        _at_step(reference.name, first + reference.step), max(reference.rank, candidate.rank)
    )
    pair = Pair(reference.kind, (Arrangement((label,)), Arrangement((label,))))
    both = values.side_by_side(reference.value, candidate.value)
    phases = []
    for trace, outcome, numbers in zip(results.traces, (reference, candidate), both, strict=True):
        exact = numbers.exact
        if exact is None and is_float(numbers.real):
            exact = numbers.real.to(
                torch.complex128 if numbers.real.is_complex() else torch.float64
            )
        # A gradient that is missing was made by no op.
        made = pair.kind is not Kind.GRADIENT or not trace.nodes[outcome.node].origin.stored
        trace.results[Key(pair.kind, label)] = Result(
            numbers.real, exact, outcome.node if made else None
        )
        phases.append(trace.nodes[outcome.node].place.phase)
    phase = max(map(_ORDER.index, ["backward"] if pair.kind is Kind.GRADIENT else phases))
    results.rows[pair] = Row((reference, candidate), (reference.step, phase))


def _trace(recording: Recording, starts: list[Start], side: int) -> Trace:
    # The judge takes repeated calls of one line for slices of a whole. Steps must stay apart.
    nodes = [
        dataclasses.replace(
            node, place=node.place._replace(call_path=hash((step, node.place.call_path)))
        )
        if (step := step_of(recording.steps, index))
        else node
        for index, node in enumerate(recording.nodes)
    ]
    for start in starts:
        source = start.sides[side]
        if start.near:
            # As a constant, its small difference is allowed for when the fault is located.
            nodes[source.node] = dataclasses.replace(
                nodes[source.node], origin=Origin.CONSTANT, parents=(), live=True, error=0.0
            )
    backward = any(outcome.kind is Kind.GRADIENT for outcome in recording.outcomes)
    feeds_backward = {p for n in nodes if n.place.phase == "backward" for p in n.parents}
    return Trace(
        results={},
        state=State(training=recording.training),
        differentiable=backward,
        backward=backward,
        nodes=nodes,
        cotangents=tuple(
            index
            for index in sorted(feeds_backward)
            if nodes[index].op == "aten.ones_like" and nodes[index].place.phase != "backward"
        ),
        precision=precision_of(recording.declared),
        decides=bool(recording.jumps),
    )
