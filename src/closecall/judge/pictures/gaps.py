"""How far apart two values are, from what their nodes kept of them."""

import math
from array import array
from collections.abc import Container, Sequence
from typing import NamedTuple

from closecall.measure.sizes import SENTINEL, ratio
from closecall.types.graph import Fingerprint, Node
from closecall.types.precision import FLOAT64

# Unrelated values are the root of 2 apart. Samples nearer than this show the same elements.
RELATED = 0.5
# Float64's own rounding, with room for a deep model to amplify it.
SAME = 1e-11
# A sample that shows this many times less than the sums prove has missed the elements that differ.
_MISSED = 2


class Gap(NamedTuple):
    size: float
    at_least: bool
    # Whether the two samples show the same elements.
    aligned: bool = False


class Run(NamedTuple):
    # With exact values, and with the real values that the plain run's decisions give.
    nodes: list[Node]
    reals: list[Node]
    # Whether code without a shadow lies upstream, so that the exact value is not exact.
    tainted: list[bool]
    cotangents: Container[int]

    def error(self, index: int) -> float | None:
        node = self.nodes[index]
        unrounded = (
            node.origin.stored or node.roundoff <= FLOAT64.roundoff or index in self.cotangents
        )
        if self.tainted[index] or (unrounded and not node.error):
            return None
        return node.relative_error


def least_gap(a: Fingerprint, b: Fingerprint) -> float:
    """A lower bound for the exact difference in any layout, by Cauchy and Schwarz."""
    norm = math.sqrt(b.energy)
    sums = max(abs(a.total - b.total), abs(a.magnitude - b.magnitude)) / math.sqrt(b.numel or 1)
    return ratio(max(abs(math.sqrt(a.energy) - norm), sums), norm)


def exact_gap(ours: Node, theirs: Node, *, twins: bool) -> Gap:
    """`twins` are known to stand for the same thing, however far apart they are."""
    least = least_gap(ours.fingerprint, theirs.fingerprint)
    sampled = sampled_gap(ours, theirs, exact=True)
    if sampled is None or (sampled > SAME and not _line_up(ours, theirs, sampled, least, twins)):
        return Gap(least, at_least=True)
    return Gap(max(sampled, least), least > max(_MISSED * sampled, SAME), aligned=True)


def observed_gap(ours: Node, theirs: Node, exact: Gap) -> Gap | None:
    """None where neither the samples, the errors nor the hashes tell anything."""
    errors = ours.relative_error, theirs.relative_error
    if math.inf in errors:
        return None if errors[0] == errors[1] else Gap(math.inf, at_least=False)
    sampled = sampled_gap(ours, theirs, exact=False) if exact.aligned else None
    # By the triangle inequality. Below the noise, a bound says nothing.
    least = exact.size - sum(errors) if exact.size > SAME else abs(errors[0] - errors[1])
    if least > max(_MISSED * (sampled or 0.0), min(errors), SAME):
        return Gap(least, at_least=True)
    if sampled:
        return Gap(sampled, at_least=False)
    # A sample can miss the few elements that differ. The hash cannot.
    return Gap(0.0, at_least=False) if ours.bits and ours.bits == theirs.bits else None


def sampled_gap(ours: Node, theirs: Node, *, exact: bool) -> float | None:
    """None where there are no samples, or they hold nothing but zeros and masks."""
    if not ours.sample or len(ours.sample) != len(theirs.sample):
        return None
    half = len(ours.sample) // 2
    part = slice(half, None) if exact else slice(half)
    mine: Sequence[float] = array("d", ours.sample[part]).tolist()
    its: Sequence[float] = array("d", theirs.sample[part]).tolist()
    if ours.fingerprint.extremes or theirs.fingerprint.extremes:
        kept = [pair for pair in zip(mine, its, strict=True) if not _both_extreme(*pair)]
        mine, its = [a for a, _ in kept], [b for _, b in kept]
    gap, norm = math.dist(mine, its), math.hypot(*its)
    if not math.isfinite(gap):
        return math.inf
    if norm:
        return gap / norm
    # The other side's sample is all zeros, so the unit is the size of its whole value.
    return ratio(gap / math.sqrt(len(its)), theirs.scale) if gap else None


def _both_extreme(first: float, second: float) -> bool:
    """Masks mean the same at any depth."""
    if math.isnan(first) or math.isnan(second):
        return math.isnan(first) and math.isnan(second)
    return max(first, second) <= -SENTINEL or first == second == math.inf


def _line_up(ours: Node, theirs: Node, sampled: float, least: float, twins: bool) -> bool:
    """Whether two samples that differ show the same elements. They are taken in memory order."""

    def steps(node: Node) -> list[tuple[int, int]]:
        return [pair for pair in zip(node.shape, node.strides, strict=False) if pair[0] > 1]

    if steps(ours) == steps(theirs):
        return twins or sampled < RELATED
    # Rows can be alike, so a small gap may still be that of other rows. A reshape moves none.
    return ours.shape != theirs.shape and least > SAME and sampled < RELATED
