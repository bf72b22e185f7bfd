"""Where each row of a quantised matrix comes from, by value.

A converter renames, transposes, splits, stacks and reorders weights, but keeps their rows whole.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.linalg import vector_norm

# The cosine of a row and its original. Two bits give about 0.9.
_SAME_ROW = 0.8
# Rows are placed so many at a time. Reordering moves them less far: it stays within one head.
_CHUNK = 512
# Real weights have dead rows, which resemble nothing. So many tries find a live one.
_TRIES = 4


@dataclass(eq=False)
class Source:
    """One of the reference's weights, which all of `names` hold."""

    names: list[str]
    tensor: Tensor
    transposed: bool

    @cached_property
    def rows(self) -> Tensor:
        return (self.tensor.mT if self.transposed else self.tensor).flatten(0, -2)

    def from_rows(self, rows: Tensor) -> Tensor:
        if not self.transposed:
            return rows.view(self.tensor.shape)
        return rows.view(self.tensor.mT.shape).mT.contiguous()


class RowFinder:
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        # By the length of their rows.
        self._sources: dict[int, list[Source]] = {}
        self._first_rows: dict[int, Tensor] = {}
        groups: dict[object, list[tuple[list[str], Tensor]]] = {}
        for name, tensor in weights.items():
            if tensor.ndim < 2 or not (tensor.is_floating_point() and tensor.numel()):
                continue
            tensor = tensor.detach().cpu()
            alike = groups.setdefault((tensor.shape, float(tensor[(0,) * tensor.ndim])), [])
            if equal := next((names for names, own in alike if torch.equal(own, tensor)), None):
                equal.append(name)
                continue
            alike.append((names := [name], tensor))
            for transposed in (False, True):
                width = tensor.shape[-2 if transposed else -1]
                self._sources.setdefault(width, []).append(Source(names, tensor, transposed))

    def find(self, matrix: Tensor) -> dict[Source, Tensor]:
        """For each source, and each row of `matrix`: its row there, or -1."""
        found: dict[Source, Tensor] = {}
        open_rows, tries = torch.ones(len(matrix), dtype=torch.bool, device="cpu"), 0
        start, anchor = 0, None
        while tries < _TRIES and len(left := open_rows[start:].nonzero()):
            row = start + int(left[0])
            if anchor is None or not _is_at(matrix[row], anchor[0], row + anchor[1]):
                anchor = self._search(matrix, row, list(found))
            if anchor is None:
                start, tries = row + 1, tries + 1
                continue
            source, shift = anchor
            places = found.setdefault(source, torch.full_like(open_rows, -1, dtype=torch.long))
            chunk = slice(row, row + _CHUNK)
            placed = _place(matrix[chunk], source.rows, row + shift)
            places[chunk] = placed.where(open_rows[chunk], places[chunk])
            open_rows[chunk] &= placed < 0
            start, tries = row + 1, 0
        _fill_holes(found, open_rows)
        return found

    def _search(self, matrix: Tensor, row: int, used: list[Source]) -> tuple[Source, int] | None:
        """A source that holds this row, and how many rows further on it lies there."""
        width, wanted = matrix.shape[1], matrix[row : row + 1]
        if width not in self._sources or not wanted.any():
            return None
        sources = self._sources[width]
        if width not in self._first_rows:
            self._first_rows[width] = torch.stack([_first_row(source) for source in sources])
        best = _cosines(wanted, self._first_rows[width])[0].max(0)
        if best.values > _SAME_ROW:
            return sources[int(best.indices)], -row
        for source in (*used, *(source for source in sources if source not in used)):
            best = _cosines(wanted, source.rows)[0].max(0)
            if best.values > _SAME_ROW:
                return source, int(best.indices) - row
        return None


def _first_row(source: Source) -> Tensor:
    tensor = source.tensor.mT if source.transposed else source.tensor
    return tensor[(0,) * (tensor.ndim - 1)].float()


def _is_at(row: Tensor, source: Source, place: int) -> bool:
    rows = source.rows[max(place, 0) : place + 1]
    return bool(len(rows)) and float(_cosines(row[None], rows)) > _SAME_ROW


def _place(chunk: Tensor, rows: Tensor, start: int) -> Tensor:
    """`start` is where its first row lies. Most rows just follow that one."""
    places = torch.full((len(chunk),), -1, device="cpu")
    following = rows[start : start + len(chunk)].float()
    own = chunk[: len(following)]
    lengths = vector_norm(own, dim=1) * vector_norm(following, dim=1)
    if ((own * following).sum(1) > _SAME_ROW * lengths).all():
        places[: len(following)] = torch.arange(start, start + len(following), device="cpu")
        return places
    first = max(start - _CHUNK, 0)
    best = _cosines(chunk, rows[first : start + 2 * _CHUNK]).max(1)
    return (best.indices + first).where(best.values > _SAME_ROW, places)


def _fill_holes(found: dict[Source, Tensor], open_rows: Tensor) -> None:
    """A dead or damaged row among rows that follow each other is the one that is left over."""
    for source, places in found.items() if open_rows.any() else ():
        placed = (places >= 0).nonzero()[:, 0]
        holes = open_rows.nonzero()[:, 0]
        before = placed[(torch.searchsorted(placed, holes) - 1).clamp(min=0)]
        guesses = places[before] + holes - before
        free = (guesses >= 0) & (guesses < len(source.rows)) & ~torch.isin(guesses, places)
        free &= (holes - before).abs() < _CHUNK
        places[holes[free]], open_rows[holes[free]] = guesses[free], False


def _cosines(own: Tensor, other: Tensor) -> Tensor:
    other = other.float()
    lengths = own.norm(dim=1)[:, None] * other.norm(dim=1)
    return torch.nan_to_num(own @ other.T / lengths, 0.0, 0.0, 0.0)
