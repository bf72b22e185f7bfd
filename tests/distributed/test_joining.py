"""Putting ranks' tensors and graphs together, without starting any."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import closecall
from closecall.align.ranks.layouts import infer_layout
from closecall.backends.distributed.merging import combining, merge_ranks, merged_nodes
from closecall.types.graph import Fingerprint, Node, Origin, Place
from closecall.types.pieces import Piece, assemble
from closecall.types.precision import precision_of
from closecall.types.ranks import EXCHANGE, laid_out
from closecall.types.trace import Key, Kind, Result, State, Trace

OUTPUT, GRADIENT = Key(Kind.OUTPUT, "output"), Key(Kind.GRADIENT, "w")


def holding(weight, gradient=None):
    results = {} if gradient is None else {GRADIENT: Result(gradient)}
    return Trace(results=results, state=State(tensors={"w": weight}, parameters=frozenset("w")))


def joined(ranks, reference):
    merged = merge_ranks(ranks)
    return laid_out(merged, infer_layout(merged, reference, {"w": "w"}))


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.data())
def test_pieces_make_the_whole(shape, data):
    whole, grids = torch.randn(shape), [()]
    for length in shape:
        order, cut = data.draw(st.permutations(range(length))), data.draw(st.integers(0, length))
        cuts = data.draw(st.sampled_from([[None], [tuple(order[:cut]), tuple(order[cut:])]]))
        grids = [(*grid, positions) for grid in grids for positions in cuts]
    pieces = [Piece((), tuple(shape), grid) for grid in grids]
    assert assemble([(piece, piece.take(whole)) for piece in pieces]).equal(whole)


@given(st.integers(2, 4), st.integers(0, 1), st.integers(1, 3), st.booleans())
def test_shards_made_by_hand_are_recognised(ranks, axis, blocks, zeros):
    gradient = torch.randn(24 * 3, 24 * 3)
    weight = torch.zeros_like(gradient) if zeros else torch.randn_like(gradient)

    def shard(whole, rank):
        return torch.cat([b.chunk(ranks, axis)[rank] for b in whole.chunk(blocks, axis)], axis)

    traces = [holding(shard(weight, rank), shard(gradient, rank)) for rank in range(ranks)]
    trace = joined(traces, holding(weight, gradient))
    assert trace.state.tensors["w"].equal(weight)
    assert trace.results[GRADIENT].real.equal(gradient)


@given(st.integers(2, 5), st.data())
def test_no_drifted_replica_hides_behind_the_others(ranks, data):
    weight, odd = torch.randn(4), data.draw(st.integers(0, ranks - 1))
    traces = [holding(weight + 0.01 * (rank == odd)) for rank in range(ranks)]
    assert joined(traces, holding(weight)).state.tensors["w"].equal(weight + 0.01)


@pytest.mark.parametrize(
    ("combine", "whole"), [("cat", [1, 2, 3, 6]), ("sum", [4, 8]), ("mean", [2, 4])]
)
def test_results_are_combined(combine, whole):
    traces = [Trace(results={OUTPUT: Result(torch.tensor(part))}) for part in ([1.0, 2], [3.0, 6])]
    combining(traces, [OUTPUT], combine)
    assert merge_ranks(traces).results[OUTPUT].real.tolist() == whole


def test_unlike_terms_are_refused():
    traces = [Trace(results={OUTPUT: Result(torch.ones(length))}) for length in (1, 2)]
    with pytest.raises(closecall.Error, match="cannot join output"):
        combining(traces, [OUTPUT], "sum")


@given(st.lists(st.lists(st.integers(0, 3), min_size=3, max_size=3), min_size=2, max_size=4))
def test_a_collective_descends_from_what_every_rank_gave_it(extra_steps):
    blank = Fingerprint(1, 0, 0, 0, 0)
    first = Node(
        "stored", Origin.INPUT, Place("forward"), (), (), (), precision_of("float32"), blank
    )
    graphs = []
    for extras in extra_steps:
        graph = [first]
        for turn, extra in enumerate(extras):
            for op, settings in [("own", ())] * extra + [("c10d", ((EXCHANGE, f"#{turn}"),))]:
                parents = (len(graph) - 1,)
                graph.append(dataclasses.replace(first, op=op, parents=parents, settings=settings))
        graphs.append(graph)
    nodes, indices = merged_nodes(graphs)
    assert sorted(index for own in indices for index in own) == list(range(len(nodes)))
    for index, node in enumerate(nodes):
        assert all(parent < index for parent in node.parents)
        sources = {nodes[parent].place.rank for parent in node.parents}
        assert len(sources) == {"stored": 0, "own": 1, "c10d": len(graphs)}[node.op]
