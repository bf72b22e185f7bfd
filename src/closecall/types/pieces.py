"""How the tensors that several ranks hold make one whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Piece(NamedTuple):
    """What one rank's tensor is of the whole. A tensor without a piece is a replica."""

    # The ranks whose pieces make one whole, this one included.
    group: tuple[int, ...]
    # The shape of the whole, and per axis the positions that the piece holds; None for all.
    shape: tuple[int, ...]
    positions: tuple[tuple[int, ...] | None, ...]
    # The whole is the sum of its terms, divided by `divisor`.
    term: int = 0
    divisor: int = 1

    @classmethod
    def term_of(cls, tensor: Tensor, rank: int, ranks: int, divisor: int = 1) -> Piece:
        return cls(tuple(range(ranks)), tuple(tensor.shape), (None,) * tensor.ndim, rank, divisor)

    def take(self, whole: Tensor) -> Tensor:
        return whole[self._index(whole)]

    def _index(self, whole: Tensor) -> tuple[Tensor | slice, ...]:
        import torch

        cut = [axis for axis, positions in enumerate(self.positions) if positions is not None]
        if len(cut) > 1:
            cut = list(range(len(self.shape)))
        index: list[Tensor | slice] = [slice(None)] * len(self.shape)
        for order, axis in enumerate(cut):
            positions = self.positions[axis]
            listed = range(self.shape[axis]) if positions is None else positions
            column = torch.tensor(listed, dtype=torch.long, device=whole.device)
            index[axis] = column.view(len(listed), *[1] * (len(cut) - order - 1))
        return tuple(index)


def assemble(parts: Sequence[tuple[Piece, Tensor]]) -> Tensor:
    piece, first = parts[0]
    terms: dict[int, Tensor] = {}
    for own, part in parts:
        if own.term not in terms:
            terms[own.term] = first.new_zeros(piece.shape)
        if part.numel():
            terms[own.term][own._index(first)] = part.to(first.device)
    whole, *others = terms.values()
    whole = sum(others, whole)
    return whole if piece.divisor == 1 else whole / piece.divisor


def on_rank(name: str, rank: int) -> str:
    """The name of a tensor that is a rank's own. Rank 0 keeps the plain one."""
    return f"{name} on rank {rank}" if rank else name
