"""Outputs that ranks have shared out, put together for a side with another number of ranks."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from closecall.judge.asks import Traces
from closecall.measure import sizes
from closecall.recordings.judging import values
from closecall.recordings.records import Numbers, Outcome, Recordings, Value, gathered
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Kind
from closecall.types.wording import some

_JOINED = "the parts were joined"

Join = Callable[[Sequence[Tensor]], Tensor]


def joined_over_ranks(
    recordings: Recordings, traces: Traces, notes: list[str]
) -> tuple[list[Outcome], list[Outcome]]:
    outcomes = list(recordings[REFERENCE].outcomes), list(recordings[CANDIDATE].outcomes)
    counts = [recording.rank.world_size for recording in recordings]
    if counts.count(1) != 1:
        return outcomes
    many = 1 - counts.index(1)
    told: dict[str, dict[str, None]] = {}
    parts: dict[tuple[str, int], list[int]] = {}
    for index, outcome in enumerate(outcomes[many]):
        if outcome.kind is Kind.OUTPUT:
            parts.setdefault((outcome.name, outcome.step), []).append(index)
    dropped = set()
    for whole in outcomes[1 - many]:
        indices = parts.get((whole.name, whole.step), []) if whole.kind is Kind.OUTPUT else []
        shares = [outcomes[many][index] for index in indices]
        if len(shares) != counts[many] or not _shared_out(whole.value, [s.value for s in shares]):
            continue
        how, value = _nearest(whole.value, [share.value for share in shares])
        told.setdefault(how, {})[whole.name] = None
        if value is None:
            dropped.add((Kind.OUTPUT, whole.name, whole.step))
            continue
        by_rows = how == _JOINED and _axis(whole.value, [s.value for s in shares]) == 0
        op = "aten.cat" if by_rows else "the joining of ranks"
        node = gathered(traces[many].nodes, [share.node for share in shares], op)
        for index, share in zip(indices, shares, strict=True):
            outcomes[many][index] = dataclasses.replace(share, node=node, value=value)
    notes += (
        f"over the {ROLES[many]}'s ranks, {some(names)}: {how}" for how, names in told.items()
    )
    theirs, ours = ([o for o in own if (o.kind, o.name, o.step) not in dropped] for own in outcomes)
    return theirs, ours


def _shared_out(whole: Value, shares: list[Value]) -> bool:
    """Anything else is a replica. To add up whole tensors would hide a missing all-reduce."""
    if math.prod(whole.shape) == 1 and values.holds_floats(whole):
        alike = all(share.shape == whole.shape for share in shares)
        return alike and len({share.digest for share in shares}) > 1
    return _axis(whole, shares) is not None


def _axis(whole: Value, shares: list[Value]) -> int | None:
    for axis, length in enumerate(whole.shape):
        rest = {(*v.shape[:axis], *v.shape[axis + 1 :], len(v.shape)) for v in (whole, *shares)}
        if len(rest) == 1 and sum(share.shape[axis] for share in shares) == length > 0:
            return axis
    return None


def _joins(whole: Value, shares: list[Value]) -> Iterator[tuple[str, Join]]:
    if (axis := _axis(whole, shares)) is None:
        yield "the mean was compared", lambda parts: torch.stack(list(parts)).mean(0)
        yield "the sum was compared", lambda parts: torch.stack(list(parts)).sum(0)
        return
    yield _JOINED, lambda parts: torch.cat(list(parts), axis)
    if axis == 0 and len({share.shape for share in shares}) == 1:
        # As DistributedSampler deals them out.
        yield "the rows were taken in turn", lambda parts: torch.stack(list(parts), 1).flatten(0, 1)


def _nearest(whole: Value, shares: list[Value]) -> tuple[str, Value | None]:
    parts = [share.whole for share in shares if share.whole is not None]
    if whole.whole is None or len(parts) < len(shares) or len({s.dtype for s in shares}) > 1:
        return "not compared, as the parts are too large to have been kept whole", None
    target = values.exact_of(whole.whole)
    exacts = [values.exact_of(part) for part in parts]
    how, join = min(
        _joins(whole, shares), key=lambda way: sizes.norm(sizes.distance(target, way[1](exacts)))
    )
    exact = None if parts[0].exact is None else join(exacts)
    digest = hashlib.sha256(repr([share.digest for share in shares]).encode()).hexdigest()
    numbers = Numbers(join([part.real for part in parts]), exact)
    return how, Value(whole.shape, shares[0].dtype, digest, numbers)
