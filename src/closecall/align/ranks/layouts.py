"""Plain tensors do not say whether they are shards or replicas. The other side's tensors tell."""

import math
from collections.abc import Iterator, Mapping

from torch import Tensor

from closecall.align.weights import Relation, relate
from closecall.measure import sizes
from closecall.types.bits import same_bits
from closecall.types.pieces import Piece, assemble
from closecall.types.ranks import Layout, holders_of, whole_state
from closecall.types.trace import Key, Kind, Trace

# By rank.
Parts = Mapping[int, Tensor]
Pieces = Mapping[int, Piece]

# Each block of a fused layer is sharded on its own: a gate and a value, or query, key and value.
_FUSED_BLOCKS = (1, 2, 3, 4)


def infer_layout(trace: Trace, other: Trace, name_pairs: Mapping[str, str]) -> Layout:
    """`name_pairs` maps the state names of `trace` to those of `other`."""
    return _Inference(trace, other, name_pairs).layout()


def is_equal(first: Tensor, second: Tensor) -> bool:
    """Up to a cast."""
    return relate(first, second) is not Relation.DIFFERS


class _Inference:
    def __init__(self, trace: Trace, other: Trace, name_pairs: Mapping[str, str]) -> None:
        self._ranks, self._other, self._name_pairs = trace.ranks, other, name_pairs
        self._other_tensors, self._taken = other.state.tensors, set(name_pairs.values())
        self._names = dict.fromkeys(name for rank in trace.ranks for name in rank.state.tensors)
        self._holders: dict[str, int] = {}
        self._pieces: dict[str | Key, Pieces] = {}
        self._own: set[str] = set()

    def layout(self) -> Layout:
        ranks = self._ranks
        for name in self._names:
            parts = {rank: ranks[rank].state.tensors[name] for rank in holders_of(ranks, name)}
            if len(parts) > 1 and not any(name in ranks[rank].pieces for rank in parts):
                self._place(name, parts)
        for name in ranks[0].inputs:
            self._place_input_gradient(Key(Kind.GRADIENT, name))
        layout = Layout(holders=self._holders, pieces=self._pieces, own=frozenset(self._own))
        for name in self._names:
            if name not in self._own:
                self._choose_holder(layout, name)
        return layout

    def _place(self, name: str, parts: Parts) -> None:
        paired = self._name_pairs.get(name)
        alike = _alike(parts)
        if paired and all(
            part.shape == self._other_tensors[paired].shape for part in parts.values()
        ):
            if name in self._ranks[min(parts)].state.parameters and self._are_terms(name, parts):
                self._pieces[name] = {
                    rank: Piece(tuple(parts), tuple(part.shape), (None,) * part.ndim, rank)
                    for rank, part in parts.items()
                }
            elif not alike and self._are_several(parts, paired):
                self._own.add(name)
        elif paired or not (alike and _alike(self._gradients(name))):
            if pieces := self._sharding(name, parts, paired):
                keys = name, Key(Kind.GRADIENT, name), Key(Kind.AFTER, name)
                self._pieces.update(dict.fromkeys(keys, pieces))
            elif self._are_several(parts, paired) or not (alike or self._is_known(parts)):
                self._own.add(name)

    def _are_terms(self, name: str, parts: Parts) -> bool:
        """A bias that is added before an all-reduce is divided up, or zero on all ranks but one."""
        expected, first = self._other_tensors[self._name_pairs[name]], parts[min(parts)]
        if not first.is_floating_point() or (_alike(parts) and is_equal(expected, first)):
            return False
        held = {rank: part for rank, part in parts.items() if part.any()}
        return bool(held) and _alike(held) and is_equal(expected, held[min(held)] * len(held))

    def _are_several(self, parts: Parts, paired: str | None) -> bool:
        """Experts and pipeline stages have one name for what are several tensors elsewhere."""
        taken = self._taken - {paired}
        equals = [self._equals(part) - taken for part in parts.values()]
        return all(equals) and len(set().union(*equals)) >= len(parts)

    def _is_known(self, parts: Parts) -> bool:
        return any(map(self._equals, parts.values()))

    def _equals(self, part: Tensor) -> set[str]:
        return {name for name, expected in self._other_tensors.items() if is_equal(expected, part)}

    def _sharding(self, name: str, parts: Parts, paired: str | None) -> Pieces | None:
        wholes = [paired] if paired else [n for n in self._other_tensors if n not in self._taken]
        ways = [(n, way) for n in wholes for way in _shardings(parts, self._other_tensors[n].shape)]

        def right(whole: str, way: Pieces) -> int:
            return sum(is_equal(way[r].take(self._other_tensors[whole]), parts[r]) for r in parts)

        scores = [right(*way) for way in ways]
        best = [way for way, score in zip(ways, scores, strict=True) if score == max(scores)]
        if not best or not (paired or max(scores)):
            return None
        # Fresh biases are all zero, and fit every way. Their gradients do not.
        return min(best, key=lambda way: self._gradient_gap(name, *way))[1]

    def _gradient_gap(self, name: str, whole: str, way: Pieces) -> float:
        expected, held = self._other.results.get(Key(Kind.GRADIENT, whole)), self._gradients(name)
        if expected is None or not held:
            return math.inf
        return sum(sizes.norm(sizes.distance(way[r].take(expected.real), held[r])) for r in held)

    def _gradients(self, name: str) -> Parts:
        results = (trace.results.get(Key(Kind.GRADIENT, name)) for trace in self._ranks)
        return {rank: result.real for rank, result in enumerate(results) if result}

    def _place_input_gradient(self, key: Key) -> None:
        """Where each rank cuts its own share from an input, each has the gradient of its share."""
        parts = self._gradients(key.name)
        if len(parts) == len(self._ranks) > 1 and key not in self._ranks[0].pieces:
            pieces = {r: Piece.term_of(part, r, len(parts)) for r, part in parts.items()}
            shares = assemble([(pieces[r], (part != 0).int()) for r, part in parts.items()])
            if all(part.any() for part in parts.values()) and not (shares > 1).any():
                self._pieces[key] = pieces

    def _choose_holder(self, layout: Layout, name: str) -> None:
        """The copy that is least like the other side's speaks for all."""
        firsts = [
            rank
            for rank in holders_of(self._ranks, name)
            if (piece := layout.piece(self._ranks, name, rank)) is None or rank == piece.group[0]
        ]
        copies = {rank: whole_state(self._ranks, layout, name, rank) for rank in firsts}
        if len(copies) < 2 or _alike(copies):
            return
        equals = (other for copy in copies.values() for other in sorted(self._equals(copy)))
        other = self._name_pairs.get(name) or next(equals, None)
        expected = copies[firsts[0]] if other is None else self._other_tensors[other]
        self._holders[name] = max(copies, key=lambda rank: relate(expected, copies[rank]).value)


def _alike(parts: Parts) -> bool:
    return all(same_bits(parts[min(parts)], part) for part in parts.values())


def _shardings(parts: Parts, shape: tuple[int, ...]) -> Iterator[Pieces]:
    """Every usual way in which the parts could make a whole of this shape, the plainest first."""
    ranks = list(parts)
    if any(part.ndim != len(shape) for part in parts.values()):
        return
    for size in (size for size in range(len(ranks), 1, -1) if len(ranks) % size == 0):
        copies = len(ranks) // size
        neighbours = [tuple(ranks[i * size : (i + 1) * size]) for i in range(copies)]
        strided = [tuple(ranks[i::copies]) for i in range(copies)]
        for groups in (neighbours, strided)[: min(copies, 2)]:
            for axis in range(len(shape)):
                for blocks in _FUSED_BLOCKS:
                    cuts = [_cut(parts, group, tuple(shape), axis, blocks) for group in groups]
                    if all(cuts):
                        yield {rank: piece for cut in cuts for rank, piece in cut.items()}


def _cut(
    parts: Parts, group: tuple[int, ...], shape: tuple[int, ...], axis: int, blocks: int
) -> Pieces:
    lengths = [parts[rank].shape[axis] for rank in group]
    across = {(*s[:axis], *s[axis + 1 :]) for s in (shape, *(parts[r].shape for r in group))}
    if len(across) > 1 or sum(lengths) != shape[axis] or any(n % blocks for n in lengths):
        return {}
    pieces, start = {}, 0
    for rank, length in zip(group, lengths, strict=True):
        firsts = (start + block * shape[axis] // blocks for block in range(blocks))
        held = tuple(at for first in firsts for at in range(first, first + length // blocks))
        positions = tuple(held if other == axis else None for other in range(len(shape)))
        pieces[rank], start = Piece(group, shape, positions), start + length // blocks
    return pieces
