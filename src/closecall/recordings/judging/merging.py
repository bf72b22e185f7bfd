"""One recording from those of all ranks."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from closecall.backends.distributed.merging import merged_nodes
from closecall.recordings.records import Numbers, Outcome, Recording, Source, Value, gathered
from closecall.types.errors import Error
from closecall.types.graph import Node, Read
from closecall.types.precision import coarsest, precision_of

Entry = TypeVar("Entry", Source, Outcome)


def merge_recordings(ranks: Sequence[Recording]) -> Recording:
    first = ranks[0]
    if len(ranks) == 1:
        return first
    nodes, moved = merged_nodes([rank.nodes for rank in ranks])
    both = list(zip(ranks, moved, strict=True))

    def after(count: int, indices: list[int]) -> int:
        return indices[count - 1] + 1 if count else 0

    longest = max(ranks, key=lambda rank: len(rank.steps))
    steps = [
        step._replace(end=max(after(r.steps[min(i, len(r.steps) - 1)].end, at) for r, at in both))
        for i, step in enumerate(longest.steps)
    ]
    return Recording(
        environment=_environment(ranks),
        nodes=nodes,
        sources=_entries([rank.sources for rank in ranks], moved, nodes),
        outcomes=_entries([rank.outcomes for rank in ranks], moved, nodes),
        steps=steps,
        jumps=frozenset(at[index] for rank, at in both for index in rank.jumps),
        flipped=frozenset(at[index] for rank, at in both for index in rank.flipped),
        reads=tuple(Read(at[r.node], after(r.time, at)) for rank, at in both for r in rank.reads),
        diverged={at[i]: flips for rank, at in both for i, flips in rank.diverged.items()},
        losses={at[index]: step for rank, at in both for index, step in rank.losses.items()},
        compiled_calls=first.compiled_calls,
        compiler_fault=next(filter(None, (rank.compiler_fault for rank in ranks)), None),
        first_step=first.first_step,
        stopped=all(rank.stopped for rank in ranks),
        gaps=tuple(dict.fromkeys(gap for rank in ranks for gap in rank.gaps)),
        version=first.version,
        declared=coarsest(precision_of(rank.declared) for rank in ranks).name,
        training=first.training,
        uncompiled=any(rank.uncompiled for rank in ranks),
        other_threads=any(rank.other_threads for rank in ranks),
        notes=tuple(dict.fromkeys(note for rank in ranks for note in rank.notes)),
        rank=first.rank,
    )


def _environment(ranks: Sequence[Recording]) -> dict[str, str]:
    names = dict.fromkeys(name for rank in ranks for name in rank.environment)
    return {
        name: ", ".join(dict.fromkeys(rank.environment.get(name, "-") for rank in ranks))
        for name in names
    }


def _entries(ranks: list[list[Entry]], moved: list[list[int]], nodes: list[Node]) -> list[Entry]:
    """All ranks' entries, with each part of a DTensor replaced by the whole tensor."""

    def key(entry: Entry) -> object:
        return (entry.kind, entry.name, entry.step) if isinstance(entry, Outcome) else entry.name

    entries = [
        dataclasses.replace(entry, node=moved[rank][entry.node], rank=rank)
        for rank, own in enumerate(ranks)
        for entry in own
    ]
    known = {(entry.rank, key(entry)): entry for entry in entries}
    for index, entry in enumerate(entries):
        if not (group := entry.value.group):
            continue
        parts = [known[rank, key(entry)] for rank in group if (rank, key(entry)) in known]
        if len(parts) < len(group) or len({(p.value.shape, p.value.dtype) for p in parts}) > 1:
            raise Error(
                f"The ranks' recordings do not hold the same parts of {entry.name}. "
                "Record the same span on every rank."
            )
        node = (
            gathered(nodes, [p.node for p in parts], "the parts of a DTensor")
            if isinstance(entry, Outcome)
            else entry.node
        )
        entries[index] = dataclasses.replace(entry, node=node, value=_sum([p.value for p in parts]))
    return entries


def _sum(parts: list[Value]) -> Value:
    digest = hashlib.sha256(repr([part.digest for part in parts]).encode()).hexdigest()
    whole, sketch = _added([p.whole for p in parts]), _added([p.sketch for p in parts])
    positions = _added([part.positions for part in parts])
    return Value(parts[0].shape, parts[0].dtype, digest, whole, sketch, positions)


def _added(given: list[Numbers | None]) -> Numbers | None:
    parts = [part for part in given if part is not None]
    if len(parts) < len(given):
        return None

    def total(terms: list[Tensor]) -> Tensor:
        if terms[0].ndim == 1:
            # A sketch has only the bands that it needs.
            terms = list(torch.nn.utils.rnn.pad_sequence(terms, batch_first=True))
        return sum(terms[1:], terms[0])

    exacts = [part.real if part.exact is None else part.exact for part in parts]
    known = any(part.exact is not None for part in parts)
    return Numbers(total([part.real for part in parts]), total(exacts) if known else None)
