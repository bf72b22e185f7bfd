"""Where each sample's tokens lie in each side's batches, so that padding can be left out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.recordings.judging import values
from closecall.recordings.judging.batches import Argument


class Tokens(NamedTuple):
    """One side's batches of a step."""

    # For each call of the model: [sample, position], true where that is no padding.
    masks: list[Tensor]
    # The samples of all calls, in an order that both sides share.
    order: list[int]

    def select(self, parts: Sequence[Tensor]) -> Tensor | None:
        """Outputs per token or per sample, in the shared order. None for any other shape."""
        if len(parts) != len(self.masks):
            return None
        both = list(zip(parts, self.masks, strict=True))
        if all(part.shape[:2] == mask.shape for part, mask in both):
            rows = [row[keep] for part, mask in both for row, keep in zip(part, mask, strict=True)]
        elif all(part.shape[:1] == mask.shape[:1] for part, mask in both):
            rows = [row[None] for part in parts for row in part]
        else:
            return None
        if len({row.shape[1:] for row in rows}) != 1:
            return None
        return torch.cat([rows[index] for index in self.order])


def find_tokens(arguments: Sequence[Argument]) -> tuple[Tokens, Tokens] | None:
    """Tries each integer argument as the one that shows the padding, and keeps the most tokens."""
    matrices = [found for argument in arguments if (found := _matrices(argument))]
    if not matrices:
        return None
    # The token ids tell samples apart best. Labels are a part of them, with -100 for the rest.
    ids = max(matrices, key=lambda sides: (sides[0][0].min() >= 0, len(sides[0][0].unique())))
    best, most = None, 0
    for sides in matrices:
        if any(
            [p.shape for p in a] != [p.shape for p in b] for a, b in zip(sides, ids, strict=True)
        ):
            continue
        for filler in (None, *_fillers([*sides[0], *sides[1]])):
            masks = [[_unpadded(part, filler) for part in own] for own in sides]
            samples = [_samples(*both) for both in zip(ids, masks, strict=True)]
            if (kept := sum(map(len, samples[0]))) > most and sorted(samples[0]) == sorted(
                samples[1]
            ):
                reference, candidate = map(Tokens, masks, map(_order, samples))
                best, most = (reference, candidate), kept
    return best


def _matrices(argument: Argument) -> list[list[Tensor]] | None:
    sides = [[source.value for source in own] for own in argument.sides]
    plain = (v.whole and len(v.shape) == 2 and all(v.shape) for own in sides for v in own)
    if not (argument.same_samples and all(plain)) or values.holds_floats(sides[0][0]):
        return None
    return [[value.whole.real.long() for value in own if value.whole] for own in sides]


def _fillers(parts: list[Tensor]) -> set[int]:
    """Padding is the commonest value in the first or in the last column, or else it is zero."""
    return {0, *(int(torch.cat([p[:, end] for p in parts]).mode().values) for end in (0, -1))}


def _unpadded(batch: Tensor, filler: int | None) -> Tensor:
    if filler is None:
        return torch.ones_like(batch, dtype=torch.bool)
    other = batch != filler
    return (other.cumsum(1) > 0) & (other.flip(1).cumsum(1).flip(1) > 0)


def _samples(ids: list[Tensor], masks: list[Tensor]) -> list[list[int]]:
    both = zip(ids, masks, strict=True)
    return [row[keep].tolist() for batch in both for row, keep in zip(*batch, strict=True)]


def _order(samples: list[list[int]]) -> list[int]:
    return sorted(range(len(samples)), key=samples.__getitem__)
