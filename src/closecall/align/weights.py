"""Pairing the two sides' state tensors: by name, by value, and across fused or split layers."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from closecall.align.names import Names, pair_by_name
from closecall.measure import sizes
from closecall.types.bits import blocks_of, same_bits
from closecall.types.precision import BFLOAT16, FLOAT32, precision_of
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Key, Kind, Trace

# The same table from two spellings of its formula differs by a few last places.
_LAST_PLACES = 8
# Fused layers join query, key and value, or the four gates of an LSTM.
_MOST_FUSED = 4


class Relation(Enum):
    EQUAL = auto()
    # One side holds the other's values rounded. The shadow starts from the finer ones.
    REFERENCE_ROUNDED = auto()
    CANDIDATE_ROUNDED = auto()
    DIFFERS = auto()


@dataclass(frozen=True)
class Arrangement:
    """Tensors of one side, joined and turned into the shape that the other side has."""

    names: tuple[str, ...]
    axis: int = 0
    transposed: bool = False

    def join(self, get: Callable[[str], Tensor]) -> Tensor:
        parts = [get(name) for name in self.names]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts, self.axis)
        return joined.mT if self.transposed else joined

    def split(self, joined: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        joined = joined.mT if self.transposed else joined
        if len(self.names) == 1:
            return {self.names[0]: joined}
        parts = joined.split([like[name].shape[self.axis] for name in self.names], self.axis)
        return dict(zip(self.names, parts, strict=True))


@dataclass(frozen=True)
class Match:
    sides: tuple[Arrangement, Arrangement]
    relation: Relation
    # Same name, transposed values: another layout, or a bug. Only behaviour can tell.
    suspect: bool = False

    @property
    def name(self) -> str:
        return " + ".join(self.sides[REFERENCE].names)

    @property
    def settled(self) -> bool:
        return self.relation is not Relation.DIFFERS and not self.suspect


def relate(reference: Tensor, candidate: Tensor, *, detours: bool = True) -> Relation:
    """With `detours`, the candidate may have been saved in a narrower type than it now has.

    Its loss then shows as its error. The reference gets no such credit, since nothing judges its
    error: ones, or weights that came as bfloat16, are the rounding of any small change to them.
    """
    if reference.shape != candidate.shape:
        return Relation.DIFFERS
    candidate = candidate.to(reference.device)
    if same_bits(reference, candidate) or _same_values(reference, candidate, reference.dtype):
        return Relation.EQUAL
    if not (reference.is_floating_point() and candidate.is_floating_point()):
        return Relation.DIFFERS
    narrower = (torch.float32, torch.float16, torch.bfloat16) if detours else ()
    if any(_same_values(reference, candidate, dtype) for dtype in (candidate.dtype, *narrower)):
        return Relation.CANDIDATE_ROUNDED
    if _same_values(candidate, reference, reference.dtype):
        return Relation.REFERENCE_ROUNDED
    units = precision_of(reference.dtype).roundoff, precision_of(candidate.dtype).roundoff
    if reference.dtype != candidate.dtype:
        # Two casts of one original that neither side still has; float16 runs out of range first.
        share = sum(units)
        floor = max(
            torch.finfo(t.dtype).tiny * precision_of(t.dtype).roundoff
            for t in (reference, candidate)
        )
    elif units[0] <= FLOAT32.roundoff:
        share, floor = _LAST_PLACES * units[0], 0.0
    else:
        return Relation.DIFFERS
    for theirs, ours in blocks_of(reference, candidate):
        allowed = sizes.finite(share * sizes.wide(theirs).abs() + floor)
        if not (sizes.distance(theirs, ours) <= allowed).all():
            return Relation.DIFFERS
    return Relation.REFERENCE_ROUNDED if units[0] > units[1] else Relation.CANDIDATE_ROUNDED


def _same_values(first: Tensor, second: Tensor, cast: torch.dtype) -> bool:
    """Whether `first`, after that cast, holds the numbers of `second`."""
    pairs = ((block.to(cast), other) for block, other in blocks_of(first, second))
    return all(same_bits(*pair) or not sizes.distance(*pair).any() for pair in pairs)


def match_weights(reference: Trace, candidate: Trace, names: Names | None) -> list[Match]:
    """In the order of the reference's state."""
    return _Linker(reference, candidate).match(names)


class _Linker:
    def __init__(self, reference: Trace, candidate: Trace) -> None:
        self._traces = reference, candidate
        self._tensors = reference.state.tensors, candidate.state.tensors
        self._free = dict.fromkeys(self._tensors[0]), dict.fromkeys(self._tensors[1])
        self._links: list[Match] = []

    def match(self, names: Names | None) -> list[Match]:
        reference, candidate = self._tensors
        namesakes = {
            theirs: ours for ours, theirs in pair_by_name(reference, candidate, names).items()
        }
        relations = {
            name: relate(reference[name], candidate[other]) for name, other in namesakes.items()
        }
        theirs, ours = (trace.state.drifted for trace in self._traces)
        relations |= {n: Relation.DIFFERS for n, o in namesakes.items() if n in theirs or o in ours}
        # Where the names do not all line up, a shared one may be chance: "2.weight" after a
        # layer was removed. Values then get their say first.
        trusted = names is not None or len(namesakes) in (len(reference), len(candidate))
        for name, other in namesakes.items():
            if relations[name] is not Relation.DIFFERS:
                self._add(Arrangement((name,)), Arrangement((other,)), relations[name])
            elif trusted:
                self._add_unequal(name, other)
        self._by_value()
        for whole in (CANDIDATE, REFERENCE):
            self._fused(whole)
        for name, other in namesakes.items():
            if name in self._free[REFERENCE] and other in self._free[CANDIDATE]:
                self._add_unequal(name, other)
        left = [[self._tensors[side][n].shape for n in self._free[side]] for side in (0, 1)]
        if left[REFERENCE] == left[CANDIDATE] and not namesakes:
            for name, other in list(zip(*self._free, strict=True)):
                self._add_unequal(name, other)
        order = {name: index for index, name in enumerate(reference)}
        return sorted(self._links, key=lambda match: order[match.sides[REFERENCE].names[0]])

    def _add(
        self, ours: Arrangement, theirs: Arrangement, relation: Relation, suspect: bool = False
    ) -> None:
        self._links.append(Match((ours, theirs), relation, suspect))
        for free, assembly in zip(self._free, (ours, theirs), strict=True):
            for name in assembly.names:
                del free[name]

    def _add_unequal(self, name: str, other: str) -> None:
        ours, theirs = self._tensors[REFERENCE][name], self._tensors[CANDIDATE][other]
        turned = relate(ours, theirs.mT) if theirs.ndim > 1 else Relation.DIFFERS
        transposed = turned is not Relation.DIFFERS
        self._add(
            Arrangement((name,)), Arrangement((other,), transposed=transposed), turned, transposed
        )

    def _by_value(self) -> None:
        reference, candidate = self._tensors
        by_size: dict[int, list[str]] = {}
        for other in self._free[CANDIDATE]:
            by_size.setdefault(candidate[other].numel(), []).append(other)
        peaks = {other: sizes.peak(candidate[other]) for other in self._free[CANDIDATE]}
        for name in list(self._free[REFERENCE]):
            peak, matches = sizes.peak(reference[name]), []
            for other in by_size.get(reference[name].numel(), ()):
                if other in self._free[CANDIDATE] and _close(peak, peaks[other]):
                    for layout in _layouts((other,), candidate):
                        relation = relate(reference[name], layout.join(candidate.__getitem__))
                        if relation is not Relation.DIFFERS:
                            matches.append((layout, relation))
                            break
            if matches:
                self._add(
                    Arrangement((name,)),
                    *min(matches, key=lambda m: self._gradient_gap(name, m[0])),
                )

    def _gradient_gap(self, name: str, other: Arrangement) -> float:
        """Fresh norm layers all hold ones and zeros; their gradients tell which is which."""
        ours = self._traces[REFERENCE].results.get(Key(Kind.GRADIENT, name))
        theirs = self._traces[CANDIDATE].results.get(Key(Kind.GRADIENT, other.names[0]))
        if ours is None or theirs is None:
            return 0.0 if ours is theirs else float("inf")
        return sizes.norm(sizes.distance(ours.real, other.join(lambda _: theirs.real)))

    def _fused(self, whole: int) -> None:
        wholes, parts = self._tensors[whole], self._tensors[1 - whole]
        peaks = {
            name: sizes.peak(parts[name]) for name in self._free[1 - whole] if self._free[whole]
        }
        for name in list(self._free[whole]):
            target, peak = wholes[name], sizes.peak(wholes[name])
            alike = [n for n in self._free[1 - whole] if parts[n].ndim == target.ndim > 0]
            for group in _runs(alike, parts, target.numel()):
                if not _close(peak, max(peaks[part] for part in group)):
                    continue
                for layout in _layouts(group, parts):
                    sides = [Arrangement((name,)), layout][:: 1 if whole == REFERENCE else -1]
                    relation = relate(
                        *(s.join(t.__getitem__) for s, t in zip(sides, self._tensors, strict=True))
                    )
                    if relation is not Relation.DIFFERS:
                        self._add(sides[0], sides[1], relation)
                        break
                if name not in self._free[whole]:
                    break


def _runs(names: list[str], tensors: Mapping[str, Tensor], numel: int) -> Iterator[tuple[str, ...]]:
    """Neighbours that together hold `numel` elements, in every order."""
    for start in range(len(names)):
        for stop in range(start + 2, min(start + _MOST_FUSED, len(names)) + 1):
            if sum(tensors[name].numel() for name in names[start:stop]) == numel:
                yield from itertools.permutations(names[start:stop])


def _layouts(names: tuple[str, ...], tensors: Mapping[str, Tensor]) -> Iterator[Arrangement]:
    shapes = [list(tensors[name].shape) for name in names]
    for axis in range(min(len(shapes[0]), 2)) if len(names) > 1 else (0,):
        if len({(*shape[:axis], *shape[axis + 1 :]) for shape in shapes}) == 1:
            yield Arrangement(names, axis)
            if len(shapes[0]) > 1:
                yield Arrangement(names, axis, transposed=True)


def _close(first: float, second: float) -> bool:
    """A quick filter that lets every cast through."""
    return abs(first - second) <= 2 * BFLOAT16.roundoff * max(first, second)
