"""Telling the model calls that evaluate from those that training depends on."""

import bisect
import dataclasses
from typing import NamedTuple

from closecall.align.values import ancestors
from closecall.recordings.records import Recording, Role
from closecall.types.graph import Origin
from closecall.types.trace import Kind


class ModelCall(NamedTuple):
    """One outermost call of a module."""

    nodes: range
    # Indices of the sources that it was the first to read.
    sources: range
    # The nodes of what it returned, where those count as results.
    outputs: tuple[int, ...]


def with_evaluation_marked(recording: Recording, calls: list[ModelCall]) -> Recording:
    """By data flow, because a teacher's call under `no_grad` is part of training too."""
    gradients = [outcome.node for outcome in recording.outcomes if outcome.kind is Kind.GRADIENT]
    if not gradients:
        return recording
    trained = ancestors(recording.nodes, [*gradients, *recording.losses])
    reached = sorted(trained | {node.forward_index or 0 for node in recording.nodes} - {0})
    evaluating = [
        call
        for call in calls
        if call.outputs and trained.isdisjoint(call.outputs)
        if not _any_within(reached, call.nodes, recording)
    ]
    outputs = {node for call in evaluating for node in call.outputs}
    sources = {index for call in evaluating for index in call.sources}
    return dataclasses.replace(
        recording,
        sources=[
            dataclasses.replace(source, evaluation=True)
            if index in sources and source.role is not Role.WEIGHT and source.node not in trained
            else source
            for index, source in enumerate(recording.sources)
        ],
        outcomes=[
            dataclasses.replace(outcome, evaluation=True)
            if outcome.kind is Kind.OUTPUT and outcome.node in outputs
            else outcome
            for outcome in recording.outcomes
        ],
    )


def _any_within(indices: list[int], span: range, recording: Recording) -> bool:
    """Weights and cached tables get their nodes in the first call, whatever that is for."""
    start, stop = (bisect.bisect_left(indices, end) for end in (span.start, span.stop))
    nodes = (recording.nodes[index] for index in indices[start:stop])
    return any(node.from_input and node.origin is Origin.COMPUTED for node in nodes)
