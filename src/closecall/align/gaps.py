"""How far apart two intermediate values are, from the sums and samples that their nodes keep."""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from closecall.measure.sizes import SENTINEL, ratio
from closecall.types.graph import Fingerprint, Node
from closecall.types.precision import EQUAL_IN_FLOAT64

# Unrelated values are the root of 2 apart. Samples nearer than this show the same elements.
RELATED = 0.5
# A sample that shows this many times less than the sums prove has missed the elements that differ.
_MISSED = 2


class Distance(NamedTuple):
    """The RMS of a difference, relative to the second value's."""

    size: float
    # The size is only a lower bound.
    at_least: bool
    # Whether the two samples show the same elements.
    aligned: bool = False


def least_gap(a: Fingerprint, b: Fingerprint) -> float:
    """A lower bound for the exact difference in any layout, by Cauchy and Schwarz."""
    norm = math.sqrt(b.energy)
    sums = max(abs(a.total - b.total), abs(a.magnitude - b.magnitude)) / math.sqrt(b.numel or 1)
    return ratio(max(abs(math.sqrt(a.energy) - norm), sums), norm)


def exact_distance(own: Node, other: Node, *, paired: bool) -> Distance:
    """`paired` values are known to stand for the same thing, however far apart they are."""
    least = least_gap(own.fingerprint, other.fingerprint)
    sampled = sampled_gap(own, other, exact=True)
    if sampled is None or (
        sampled > EQUAL_IN_FLOAT64 and not _line_up(own, other, sampled, least, paired)
    ):
        return Distance(least, at_least=True)
    missed = least > max(_MISSED * sampled, EQUAL_IN_FLOAT64)
    return Distance(max(sampled, least), missed, aligned=True)


def observed_distance(own: Node, other: Node, exact: Distance) -> Distance | None:
    """Between the real values. None where the samples, errors and hashes tell nothing."""
    errors = own.relative_error, other.relative_error
    if math.inf in errors:
        return None if errors[0] == errors[1] else Distance(math.inf, at_least=False)
    sampled = sampled_gap(own, other, exact=False) if exact.aligned else None
    # By the triangle inequality. Below the noise, a bound says nothing.
    differs = exact.size > EQUAL_IN_FLOAT64
    least = exact.size - sum(errors) if differs else abs(errors[0] - errors[1])
    if least > max(_MISSED * (sampled or 0.0), min(errors), EQUAL_IN_FLOAT64):
        return Distance(least, at_least=True)
    if sampled:
        return Distance(sampled, at_least=False)
    # A sample can miss the few elements that differ. The hash cannot.
    return Distance(0.0, at_least=False) if own.bits and own.bits == other.bits else None


def sampled_gap(own: Node, other: Node, *, exact: bool) -> float | None:
    """None where there are no samples, or they hold nothing but zeros and masks."""
    if not own.sample or len(own.sample) != len(other.sample):
        return None
    half = len(own.sample) // 2
    part = slice(half, None) if exact else slice(half)
    first: Sequence[float] = array("d", own.sample[part]).tolist()
    second: Sequence[float] = array("d", other.sample[part]).tolist()
    if own.fingerprint.extremes or other.fingerprint.extremes:
        kept = [pair for pair in zip(first, second, strict=True) if not _both_extreme(*pair)]
        first, second = [a for a, _ in kept], [b for _, b in kept]
    gap, norm = math.dist(first, second), math.hypot(*second)
    if not math.isfinite(gap):
        return math.inf
    if norm:
        return gap / norm
    # The other side's sample is all zeros, so the unit is the size of its whole value.
    return ratio(gap / math.sqrt(len(second)), other.scale) if gap else None


def same_layout(own: Node, other: Node) -> bool:
    """Samples are taken in memory order, so only then do they surely show the same elements."""

    def steps(node: Node) -> list[tuple[int, int]]:
        return [pair for pair in zip(node.shape, node.strides, strict=False) if pair[0] > 1]

    return steps(own) == steps(other)


def _both_extreme(first: float, second: float) -> bool:
    """Masks mean the same at any depth."""
    if math.isnan(first) or math.isnan(second):
        return math.isnan(first) and math.isnan(second)
    return max(first, second) <= -SENTINEL or first == second == math.inf


def _line_up(own: Node, other: Node, sampled: float, least: float, paired: bool) -> bool:
    """Whether two samples that differ show the same elements."""
    if same_layout(own, other):
        return paired or sampled < RELATED
    # Rows can be alike, so a small gap may still be that of other rows. A reshape moves none.
    return own.shape != other.shape and least > EQUAL_IN_FLOAT64 and sampled < RELATED
