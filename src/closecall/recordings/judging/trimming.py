"""Cutting a recording down to some of its steps, as if it had begun there."""

import dataclasses

from closecall.recordings.judging import values
from closecall.recordings.records import Recording, Role, Source
from closecall.types.graph import Node, Origin, Place, Read
from closecall.types.trace import Kind


def weights_at(recording: Recording, step: int) -> dict[tuple[int, str], Source]:
    """By rank and name: each weight as it was before that step."""
    return {key: s for key, s in _sources_at(recording, step).items() if s.role is Role.WEIGHT}


def _sources_at(recording: Recording, step: int) -> dict[tuple[int, str], Source]:
    found = {(source.rank, source.name): source for source in recording.sources}
    changes = (o for o in recording.outcomes if o.kind is Kind.AFTER and o.step < step)
    for change in sorted(changes, key=lambda change: change.step):
        key = change.rank, change.name
        value = values.without_exact(change.value)
        found[key] = dataclasses.replace(found[key], node=change.node, value=value)
    return found


def trimmed(recording: Recording, start: int, stop: int) -> Recording:
    """One rank's steps from `start` to before `stop`.

    What they read of earlier steps becomes a stored value. Its node keeps the rounding error that
    it had by then, which marks it as one whose shadow did not start from the real value.
    """
    steps, nodes = recording.steps[start:stop], recording.nodes
    span = range(recording.steps[start - 1].end if start else 0, steps[-1].end)
    outcomes = [o for o in recording.outcomes if start <= o.step < stop]
    sources = {s.node: s for s in _sources_at(recording, start).values() if s.step < stop}
    earlier = {o.node for o in outcomes} | {s.node for s in sources.values() if s.step >= start}
    earlier |= {other for index in span for other in _refers_to(nodes[index])}
    earlier |= {read.node for read in recording.reads if read.time in span}
    for index in reversed(range(span.start)):
        if index in earlier and nodes[index].origin is Origin.VIEW and index not in sources:
            earlier.update(nodes[index].parents)
    changed = {o.name for o in outcomes if o.kind is not Kind.OUTPUT}
    earlier |= {index for index, source in sources.items() if source.name in changed}
    kept = [*sorted(index for index in earlier if index < span.start), *span]
    moved = {index: position for position, index in enumerate(kept)}
    shift = span.start - (len(kept) - len(span))
    origins = {source.name: nodes[source.node].origin for source in recording.sources}

    def renumbered(index: int) -> Node:
        node, source = nodes[index], sources.get(index)
        if index < span.start and (source or node.origin is not Origin.VIEW):
            return _stored(node, source, origins[source.name] if source else Origin.CONSTANT)
        forward = node.forward_index
        return dataclasses.replace(
            node,
            parents=tuple(moved[parent] for parent in node.parents),
            overwrites=None if node.overwrites is None else moved[node.overwrites],
            forward_index=None if forward is None or forward < span.start else forward - shift,
        )

    fault = recording.compiler_fault
    return dataclasses.replace(
        recording,
        nodes=list(map(renumbered, kept)),
        sources=[
            dataclasses.replace(source, node=moved[source.node], step=max(source.step - start, 0))
            for source in _sources_at(recording, start).values()
            if source.node in moved and source.step < stop
        ],
        outcomes=[
            dataclasses.replace(o, node=moved[o.node], step=o.step - start) for o in outcomes
        ],
        steps=[step._replace(end=step.end - shift) for step in steps],
        jumps=frozenset(moved[index] for index in recording.jumps if index in span),
        flipped=frozenset(moved[index] for index in recording.flipped if index in span),
        diverged={moved[index]: n for index, n in recording.diverged.items() if index in span},
        reads=tuple(Read(moved[r.node], r.time - shift) for r in recording.reads if r.time in span),
        losses={moved[i]: step - start for i, step in recording.losses.items() if i in span},
        compiler_fault=fault._replace(step=max(fault.step - start, 0)) if fault else None,
        first_step=recording.first_step + start,
        stopped=recording.stopped or stop < len(recording.steps),
    )


def _refers_to(node: Node) -> tuple[int, ...]:
    return node.parents if node.overwrites is None else (*node.parents, node.overwrites)


def _stored(node: Node, source: Source | None, origin: Origin) -> Node:
    return dataclasses.replace(
        node,
        op="stored",
        origin=origin if origin.stored else Origin.CONSTANT,
        place=Place("forward"),
        parents=(),
        settings=(),
        output=0,
        name=source.name if source else None,
        forward_index=None,
        overwrites=None,
        partial=False,
        from_input=bool(source and source.role is Role.INPUT),
    )
