"""The results and state of several ranks, as one side's."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from closecall.types.bits import same_bits
from closecall.types.graph import Fingerprint, Node, Origin
from closecall.types.pieces import Piece, assemble, on_rank
from closecall.types.trace import Key, Kind, Result, State, Trace

if TYPE_CHECKING:
    from torch import Tensor

# The names, among a node's settings, of how it reduces over ranks and of the exchange it is in.
REDUCTION, EXCHANGE = "reduce_op", "exchange"


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What is known about plain tensors, which do not say themselves whether they are shards."""

    # Of replicated results, this rank's are taken.
    rank: int = 0
    # Of these replicated state tensors, another rank's than the first.
    holders: Mapping[str, int] = field(default_factory=dict)
    # Each rank's piece of a state tensor, by its name, or of a result.
    pieces: Mapping[str | Key, Mapping[int, Piece]] = field(default_factory=dict)
    # State tensors that are another tensor on each rank. `on_rank` names them.
    own: frozenset[str] = frozenset()
    # Replicated weights that only this rank reads.
    users: Mapping[str, int] = field(default_factory=dict)

    def sources(self, ranks: Sequence[Trace], key: Key) -> list[int]:
        """For a result that belongs to a state tensor, the ranks that should have it."""
        if key.kind is Kind.GRADIENT and key.name in self.users:
            return [self.users[key.name]]
        return [] if key.kind is Kind.OUTPUT else holders_of(ranks, key.name)

    def piece(self, ranks: Sequence[Trace], key: str | Key, rank: int) -> Piece | None:
        return self.pieces[key].get(rank) if key in self.pieces else ranks[rank].pieces.get(key)


def steps_of(nodes: Iterable[Node]) -> list[tuple[object, ...]]:
    """For each node, what it has in common with the same step on another rank."""
    taken: Counter[tuple[object, ...]] = Counter()
    steps: list[tuple[object, ...]] = []
    for node in nodes:
        place = node.place
        line = node.op, node.output, node.name, *place[:2], place.source, place.autograd_node
        taken[place.rank, line] += 1
        steps.append((line, taken[place.rank, line]))
    return steps


def holders_of(ranks: Sequence[Trace], name: str) -> list[int]:
    return [rank for rank, trace in enumerate(ranks) if name in trace.state.tensors]


def unlike_state(ranks: Sequence[Trace]) -> list[str]:
    """The plain state tensors whose values are not the same on all ranks."""
    first: dict[str, Tensor] = {}
    unlike: dict[str, None] = {}
    for trace in ranks:
        for name, tensor in trace.state.tensors.items():
            if name not in trace.pieces and not same_bits(first.setdefault(name, tensor), tensor):
                unlike[name] = None
    return list(unlike)


def whole_state(ranks: Sequence[Trace], layout: Layout, name: str, rank: int) -> Tensor:
    """As `rank` and the ranks that hold the other shards have it."""
    if (piece := layout.piece(ranks, name, rank)) is None:
        return ranks[rank].state.tensors[name]
    parts = ((layout.piece(ranks, name, r), ranks[r].state.tensors[name]) for r in piece.group)
    return assemble([(own, part) for own, part in parts if own])


def whole_result(
    ranks: Sequence[Trace], layout: Layout, key: Key, rank: int, nodes: list[Node] | None = None
) -> Result | None:
    """A result that is put together gets a node of its own, at the end of `nodes`."""
    piece = layout.piece(ranks, key, rank)
    if piece is None or not any(key in ranks[member].results for member in piece.group):
        return result_of(ranks[rank], key)
    found = ((layout.piece(ranks, key, r), result_of(ranks[r], key)) for r in piece.group)
    parts = [(own, result) for own, result in found if own and result]
    real, exact, node = assemble([(own, result.real) for own, result in parts]), None, None
    if any(result.exact is not None for _, result in parts):
        exact = assemble([(p, r.real.double() if r.exact is None else r.exact) for p, r in parts])
    parents = tuple(result.node for _, result in parts if result.node is not None)
    if nodes and parents:
        node = len(nodes)
        nodes.append(_joining(nodes, parents, real, any(own.term for own, _ in parts)))
    return Result(real, exact, node)


def result_keys(ranks: Sequence[Trace]) -> list[Key]:
    return list(dict.fromkeys(key for trace in ranks for key in trace.results))


def same_result(first: Result | None, second: Result | None) -> bool:
    if first is None or second is None:
        return first is second
    exact = first.exact is None or second.exact is None or same_bits(first.exact, second.exact)
    return exact and same_bits(first.real, second.real)


def laid_out(merged: Trace, layout: Layout, state: State | None = None) -> Trace:
    """`merged.ranks` as one trace. `state` saves putting that together again."""
    ranks, results = merged.ranks, {}
    nodes = [_renamed(node, layout) for node in merged.nodes if node.place.rank is not None]
    for key in result_keys(ranks):
        if key in merged.results and _spans_all(ranks, key):
            known = merged.results[key]
            results[key] = dataclasses.replace(known, node=known.node and len(nodes))
            nodes += [merged.nodes[known.node]] if known.node else []
            continue
        having = layout.sources(ranks, key)
        if key.name in layout.own:
            sources = {on_rank(key.name, rank): rank for rank in having}
        else:
            sources = {key.name: having[0] if having and layout.rank not in having else layout.rank}
        for name, rank in sources.items():
            if result := whole_result(ranks, layout, key, rank, nodes):
                results[Key(key.kind, name)] = result
            elif key.kind is Kind.GRADIENT and having and key.name not in layout.own:
                # A copy that is frozen while another trains has a wrong gradient.
                results[key] = Result(whole_state(ranks, layout, key.name, rank).mul(0))
    return dataclasses.replace(
        merged,
        results=results,
        nodes=nodes,
        labels=ranks[layout.rank].labels,
        state=state or _state(merged, layout),
    )


def _spans_all(ranks: Sequence[Trace], key: str | Key) -> bool:
    """Then its whole is the same under every layout, and is put together only once."""
    return key in ranks[0].pieces and len(ranks[0].pieces[key].group) == len(ranks)


def result_of(trace: Trace, key: Key) -> Result | None:
    """A run that leaves a tensor alone, while another changes it, still has a value for it."""
    if key in trace.results or key.kind is not Kind.AFTER:
        return trace.results.get(key)
    untouched = trace.inputs.get(key.name, trace.state.tensors.get(key.name))
    return None if untouched is None else Result(untouched)


def _state(merged: Trace, layout: Layout) -> State:
    ranks, known = merged.ranks, merged.state.tensors
    tensors: dict[str, Tensor] = {}
    parameters, ties, training = set[str](), list[tuple[str, ...]](), dict[str, bool]()
    for rank, trace in enumerate(ranks):
        called = {n: on_rank(n, rank) if n in layout.own else n for n in trace.state.tensors}
        for name, new in called.items():
            if name in known and _spans_all(ranks, name):
                tensors[name] = known[name]
            elif new not in tensors:
                tensors[new] = whole_state(ranks, layout, name, layout.holders.get(name, rank))
        parameters |= {called[name] for name in trace.state.parameters & called.keys()}
        ties += [tuple(called.get(name, name) for name in tie) for tie in trace.state.ties]
        training = {**trace.state.training, **training}
    return State(
        tensors=tensors,
        parameters=frozenset(parameters),
        ties=tuple(dict.fromkeys(ties)),
        drifted=frozenset(layout.holders),
        training={**training, **ranks[layout.rank].state.training},
    )


def _renamed(node: Node, layout: Layout) -> Node:
    if node.name is None or node.name not in layout.own:
        return node
    return dataclasses.replace(node, name=on_rank(node.name, node.place.rank or 0))


def _joining(nodes: list[Node], parents: tuple[int, ...], whole: Tensor, summed: bool) -> Node:
    parts = [nodes[parent] for parent in parents]
    return dataclasses.replace(
        parts[0],
        origin=Origin.COMPUTED if summed else Origin.MOVED,
        place=parts[0].place._replace(rank=None),
        parents=parents,
        shape=tuple(whole.shape),
        strides=whole.stride(),
        fingerprint=Fingerprint(*map(sum, zip(*(part.fingerprint for part in parts), strict=True))),
        bits=sum(part.bits for part in parts) % 2**64,
        error=max(part.error for part in parts),
        settings=((REDUCTION, "sum"),) if summed else (),
        name=None,
        overwrites=None,
        partial=False,
        flips=0,
    )
