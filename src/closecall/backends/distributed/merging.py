"""One trace from the traces of all ranks."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from closecall.types.errors import Error
from closecall.types.graph import Node
from closecall.types.pieces import Piece, on_rank
from closecall.types.ranks import (
    EXCHANGE,
    Layout,
    laid_out,
    result_keys,
    same_result,
    steps_of,
    unlike_state,
    whole_result,
)
from closecall.types.trace import Key, State, Trace

# A rank, and the index of a node in that rank's own trace.
Local = tuple[int, int]


def merge_ranks(traces: Sequence[Trace], state: State | None = None) -> Trace:
    """Each node keeps its rank, and what a collective gives descends from what all ranks gave it.

    Replicas that are unlike the first rank's are results of their own here. A comparison lays
    `Trace.ranks` out again, once it knows the other side's tensors. `state` is that of an earlier
    merge, if no rank's has changed since.
    """
    nodes, indices = merged_nodes([trace.nodes for trace in traces])
    ranks = tuple(map(_reindexed, traces, indices))
    notes = (n.replace(f" on rank {r}", "") for r, own in enumerate(traces) for n in own.notes)
    coarsest = max(traces, key=lambda trace: trace.precision.roundoff)
    merged = dataclasses.replace(
        coarsest,
        ranks=ranks,
        results={},
        state=state or State(),
        pieces={},
        nodes=nodes,
        differentiable=any(trace.differentiable for trace in traces),
        backward=any(trace.backward for trace in traces),
        remembers=any(trace.remembers for trace in traces),
        writes_state=any(trace.writes_state for trace in traces),
        notes=list(dict.fromkeys(notes)),
        cotangents=tuple(node for trace in ranks for node in trace.cotangents),
        constants={bits: t for trace in traces for bits, t in trace.constants.items()},
        flips=sum(trace.flips for trace in traces),
        reads=sum(trace.reads for trace in traces),
        decides=any(trace.decides for trace in traces),
        fragile=any(trace.fragile for trace in traces),
        compiled=any(trace.compiled for trace in traces),
        gaps=list(dict.fromkeys(gap for trace in traces for gap in trace.gaps)),
        program=None,
    )
    layout = Layout(own=frozenset(unlike_state(ranks)))
    merged = laid_out(merged, layout)
    for key in result_keys(ranks):
        for rank in range(1, len(ranks)) if key.name not in layout.own else ():
            piece = ranks[rank].pieces.get(key)
            if piece is None or (0 not in piece.group and rank == piece.group[0]):
                replica = whole_result(ranks, layout, key, rank, merged.nodes)
                if replica and not same_result(replica, merged.results.get(key)):
                    merged.results[Key(key.kind, on_rank(key.name, rank))] = replica
    return merged


def combining(traces: Sequence[Trace], keys: Iterable[Key], combine: str) -> None:
    """Mark these results as parts of one whole, unless they say themselves what they are."""
    count = len(traces)
    for key in keys:
        if combine == "replicated" or any(key in trace.pieces for trace in traces):
            continue
        parts = [trace.results[key].real for trace in traces if key in trace.results]
        by_rows = combine == "cat" and all(part.ndim for part in parts)
        if len(parts) < count or len({part.shape[by_rows:] for part in parts}) > 1:
            raise Error(f'combine="{combine}" cannot join {key.name}: the ranks\' shapes differ.')
        start = 0
        for rank, (trace, part) in enumerate(zip(traces, parts, strict=True)):
            piece = Piece.term_of(part, rank, count, 1 if combine == "sum" else count)
            if by_rows:
                rows, start = tuple(range(start, start + len(part))), start + len(part)
                shape = (sum(map(len, parts)), *part.shape[1:])
                piece = Piece(piece.group, shape, (rows, *piece.positions[1:]))
            trace.pieces = {**trace.pieces, key: piece}


def _reindexed(trace: Trace, indices: list[int]) -> Trace:
    results = {
        key: dataclasses.replace(result, node=None if result.node is None else indices[result.node])
        for key, result in trace.results.items()
    }
    cotangents = tuple(indices[node] for node in trace.cotangents)
    return dataclasses.replace(trace, results=results, cotangents=cotangents, nodes=[])


def merged_nodes(graphs: list[list[Node]]) -> tuple[list[Node], list[list[int]]]:
    """The nodes, and where each rank's went."""
    given: dict[object, dict[Local, None]] = {}
    for rank, graph in enumerate(graphs):
        for node in graph:
            if exchange := dict(node.settings).get(EXCHANGE):
                given.setdefault(exchange, {}).update({(rank, p): None for p in node.parents})

    def received(rank: int, node: Node) -> list[Local]:
        return [s for s in given.get(dict(node.settings).get(EXCHANGE), ()) if s[0] != rank]

    merged: list[Node] = []
    indices: list[list[int]] = [[] for _ in graphs]
    sources = [[received(rank, node) for node in graph] for rank, graph in enumerate(graphs)]
    for rank, index in _in_step(graphs, sources):
        node, own = graphs[rank][index], indices[rank]
        remote = [indices[r][i] for r, i in sources[rank][index] if i < len(indices[r])]
        parents = (*(own[parent] for parent in node.parents), *remote)
        own.append(len(merged))
        merged.append(
            dataclasses.replace(
                node,
                place=node.place._replace(rank=rank),
                parents=parents,
                settings=tuple(item for item in node.settings if item[0] != EXCHANGE),
                forward_index=node.forward_index
                and own[min(node.forward_index, index + 1) - 1] + 1,
                overwrites=None if node.overwrites is None else own[node.overwrites],
                from_input=node.from_input or any(merged[p].from_input for p in parents),
                live=node.live or any(merged[p].live for p in parents),
            )
        )
    return merged, indices


def _in_step(graphs: list[list[Node]], sources: list[list[list[Local]]]) -> Iterator[Local]:
    """All ranks take each step together, so that an earlier node is earlier in the program."""
    steps = [steps_of(graph) for graph in graphs]
    takers = Counter(step for own in steps for step in own)
    done, shared_done = [0] * len(graphs), [0] * len(graphs)

    def shared(rank: int) -> bool:
        return takers[steps[rank][done[rank]]] == len(graphs)

    def urgency(rank: int) -> tuple[bool, bool, int, bool]:
        blocked = any(index >= done[other] for other, index in sources[rank][done[rank]])
        # The outputs of one op stay next to each other.
        return blocked, not graphs[rank][done[rank]].output, shared_done[rank], shared(rank)

    while unfinished := [rank for rank, graph in enumerate(graphs) if done[rank] < len(graph)]:
        rank = min(unfinished, key=urgency)
        yield rank, done[rank]
        shared_done[rank] += shared(rank)
        done[rank] += 1
