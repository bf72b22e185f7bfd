"""The gradients and changes of weights that the two sides hold in other layouts.

Small tensors were kept whole, and a reshape leaves a sketch as it is. Of any other tensor, only
sums can be compared. They show a wrong size, but not values in the wrong places.
"""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from closecall.align.weights import Arrangement, Match
from closecall.recordings.capture.sketch import summarise
from closecall.recordings.judging import values
from closecall.recordings.records import Numbers, Value
from closecall.types.graph import Node
from closecall.types.precision import EQUAL_IN_FLOAT64
from closecall.types.roles import REFERENCE

# Among parts of one distribution, the wrong one leaves a hundredth of the gap unexplained.
_EXPLAINED = 1e-6


class Part(NamedTuple):
    value: Value
    # None for a gradient that is missing, and so zero.
    node: Node | None


class Joined(NamedTuple):
    values: tuple[Value, Value]
    # Whether every element has a say in them.
    complete: bool
    # For each side, the positions of the parts that may be at fault.
    suspects: tuple[list[int], list[int]]


def join(match: Match, sides: Sequence[Sequence[Part]]) -> Joined | None:
    """None where not even the sums are known, as for a tensor that is sharded over ranks."""
    everything = list(range(len(sides[0]))), list(range(len(sides[1])))
    parts = [part for side in sides for part in side]
    if match.layout_known and all(part.value.whole for part in parts):
        reference, candidate = map(_whole, match.sides, sides)
        return Joined(
            (reference, candidate), True, _differing(match, reference, candidate) or everything
        )
    permuted = any(side.layout and side.layout.is_permuted for side in match.sides)
    if match.layout_known and match.is_single and not permuted:
        reference, candidate = (part.value for part in parts)
        reshaped = values.reshaped(candidate, reference.shape)
        return Joined((reference, reshaped), True, everything)
    if not all(node is None or has_sums(value, node) for value, node in parts):
        return None
    shape = min(sides, key=len)[0].value.shape
    reference, candidate = (_summed(side, shape) for side in sides)
    scaled = _scaled(sides[0], sides[1]), _scaled(sides[1], sides[0])
    return Joined(
        (reference, candidate), False, (scaled[0] or everything[0], scaled[1] or everything[1])
    )


def has_sums(value: Value, node: Node) -> bool:
    return node.fingerprint.numel == math.prod(value.shape)


def _whole(arrangement: Arrangement, parts: Sequence[Part]) -> Value:
    kept = {
        n: p.value.whole for n, p in zip(arrangement.names, parts, strict=True) if p.value.whole
    }
    exact = arrangement.join(lambda name: values.exact_of(kept[name]))
    rounded = any(numbers.exact is not None for numbers in kept.values())
    real = arrangement.join(lambda name: kept[name].real)
    return summarise(real, exact if rounded else None, whole=True)


def _differing(
    match: Match, reference: Value, candidate: Value
) -> tuple[list[int], list[int]] | None:
    first, second = map(values.exact_of, values.side_by_side(reference, candidate))
    if first.shape != second.shape:
        return None
    gap = first.double().sub(second).abs()
    found = [[s.names.index(name) for name in s.sharing_in(gap)] for s in match.sides]
    return found[REFERENCE], found[1 - REFERENCE]


def _sums(parts: Sequence[Part]) -> tuple[float, float, float]:
    known = [part.node.fingerprint for part in parts if part.node]
    total, magnitude, energy = (math.fsum(each[at] for each in known) for at in (1, 2, 3))
    return total, magnitude, energy


def _summed(parts: Sequence[Part], shape: tuple[int, ...]) -> Value:
    """Three averages, which have the size of an element and carry an element's rounding error."""
    (total, magnitude, energy), numel = _sums(parts), max(math.prod(shape), 1)
    nodes = [part.node for part in parts if part.node]
    # The total may cancel, so it is given on top of the magnitude.
    averages = [magnitude / numel, (magnitude + total) / numel, math.sqrt(energy / numel)]
    exact = torch.tensor(averages, dtype=torch.float64, device="cpu")
    error = math.sqrt(sum(node.error**2 * node.fingerprint.numel for node in nodes) / numel)
    digest = hashlib.sha256(str(sum(node.bits for node in nodes) % 2**64).encode()).hexdigest()
    first = parts[0].value
    return dataclasses.replace(
        first, shape=shape, digest=digest, whole=None, sketch=Numbers(exact + error, exact)
    )


def _scaled(parts: Sequence[Part], other: Sequence[Part]) -> list[int]:
    """The part that some factor would put right: in magnitude and in energy at once."""
    (_, magnitude, energy), (_, wanted_magnitude, wanted_energy) = _sums(parts), _sums(other)
    if math.isclose(energy, wanted_energy, rel_tol=EQUAL_IN_FLOAT64):
        return []
    misses = {}
    for at, (_, node) in enumerate(parts):
        if node and (own := node.fingerprint).magnitude:
            factor = 1 + (wanted_magnitude - magnitude) / own.magnitude
            misses[at] = abs(energy + (factor**2 - 1) * own.energy - wanted_energy)
    return [at for at, miss in misses.items() if miss <= _EXPLAINED * abs(wanted_energy - energy)]
