"""The ways in which the parts of an output can make up the whole."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from closecall.recordings.judging.tokens import Tokens
from closecall.recordings.records import Outcome

_JOINED = "the parts were joined"

# Gives None where the parts do not fit it.
Join = Callable[[Sequence[Tensor]], Tensor | None]


def ways_to_join(
    parts: list[Outcome], tokens: Tokens | None, *, scalars: bool
) -> Iterator[tuple[str, Join]]:
    """Each with the words that a report has for it."""
    ranks = len({part.rank for part in parts})
    if scalars:
        for how, divisor in (("mean", len(parts)), ("sum", 1), ("mean over the ranks", ranks)):
            yield f"the {how} was compared", functools.partial(_total, divisor)
        return
    if tokens:
        yield "the samples were matched by their tokens, without padding", tokens.select
    for axis in range(len(parts[0].value.shape) if len(parts) > 1 else 1):
        yield _JOINED, functools.partial(_concatenated, axis)
    if ranks > 1 and len(parts) % ranks == 0:
        yield _JOINED, functools.partial(_call_by_call, ranks, in_turn=False)
        # As DistributedSampler deals them out.
        yield "the rows were taken in turn", functools.partial(_call_by_call, ranks, in_turn=True)


def _total(divisor: int, parts: Sequence[Tensor]) -> Tensor:
    return torch.stack([part.reshape(()) for part in parts]).sum() / divisor


def _concatenated(axis: int, parts: Sequence[Tensor]) -> Tensor | None:
    rest = {(part.ndim, *part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}
    return torch.cat(list(parts), axis) if len(rest) == 1 and axis < parts[0].ndim else None


def _call_by_call(ranks: int, parts: Sequence[Tensor], *, in_turn: bool) -> Tensor | None:
    """The parts are listed rank by rank."""
    if len({part.shape for part in parts}) > 1 or not parts[0].ndim:
        return None
    by_rank: Tensor = torch.stack(list(parts)).unflatten(0, (ranks, -1))
    return by_rank.movedim(0, 2 if in_turn else 1).flatten(0, 2)
