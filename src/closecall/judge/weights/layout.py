"""The right values in the wrong places: transposed, reshaped, permuted, cut or padded."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from torch import Tensor

from closecall.align.weights.arrangement import axis_orders
from closecall.align.weights.relation import is_constant, same_values
from closecall.judge.weights.blocks import MIXER, Array, bits
from closecall.judge.weights.explanation import Explanation, axis_name
from closecall.judge.weights.pair import Pair
from closecall.types.precision import EQUAL_IN_FLOAT64
from closecall.types.wording import some

_CHECK_LAYOUT = "Check which layout each side expects: nn.Linear stores [out, in]."


def _orders(tensor: Tensor) -> Iterator[tuple[int, ...]]:
    return islice(axis_orders(tensor.shape), 1, None)


def transposed(reference: Tensor, candidate: Tensor) -> Explanation | None:
    if reference.numel() != candidate.numel():
        return None
    for order in _orders(reference):
        if same_values(reference.permute(order), candidate):
            rest = f", axes in the order {list(order)}" if len(order) > 2 else ""
            return Explanation("transposed", rest, advice=_CHECK_LAYOUT, rearranged=True)
    return None


def other_shape(reference: Tensor, candidate: Tensor) -> Explanation | None:
    shapes = f" from {list(reference.shape)} to {list(candidate.shape)}"
    if reference.numel() == candidate.numel():
        if explanation := transposed(reference, candidate):
            return explanation
        if same_values(reference.reshape(candidate.shape), candidate):
            flipped = reference.dim() == 2 and reference.shape == candidate.shape[::-1]
            if flipped and 1 not in reference.shape:
                advice = "Use .T or .permute() to swap axes: .reshape() keeps the elements' order."
                return Explanation(
                    "reshaped where a transpose would fit", f",{shapes}", advice=advice
                )
            return Explanation("reshaped", shapes, rearranged=True)
    if reference.dim() != candidate.dim() or 0 in (reference.numel(), candidate.numel()):
        return None
    common = [min(sizes) for sizes in zip(reference.shape, candidate.shape, strict=True)]
    for end, box in (
        ("first", tuple(slice(size) for size in common)),
        ("last", tuple(slice(-size, None) for size in common)),
    ):
        if same_values(reference[box], candidate[box]):
            grown = list(reference.shape) == common
            kind = "padded" if grown else "cut" if list(candidate.shape) == common else "resized"
            return Explanation(kind, f"{shapes}; the {end} {common} are intact")
    return None


def permuted(pair: Pair) -> Explanation | None:
    # Moving elements changes their sum of squares only by the order of summation.
    slack = EQUAL_IN_FLOAT64 * pair.before.energy
    if not abs(pair.before.energy - pair.after.energy) <= slack or is_constant(pair.reference):
        return None
    old, new = pair.reference, pair.candidate
    if explanation := transposed(old, new):
        return explanation
    flipped = [axis for axis in range(2, old.dim()) if old.shape[axis] > 1]
    if len(flipped) > 1 and all(
        same_values(bits(one).flip(flipped).view(one.dtype), other)
        for one, other in zip(old.split(1), new.split(1), strict=True)
    ):
        return Explanation(
            "flipped", f" along axes {flipped}, as between convolution and correlation"
        )
    for axis in pair.axes:
        if (order := _order_of_slices(pair, axis)) is not None:
            return Explanation(f"{axis_name(axis, old.dim())} permuted", f": {_describe(order)}")
    sums = np.zeros(2, np.uint64)
    for block in pair.blocks():
        sums += _mixed(np.stack(block)).sum(1)
    if sums[0] != sums[1]:
        return None
    for one, other in ((old, new), (new, old)):
        if any(same_values(one.permute(order).reshape(old.shape), other) for order in _orders(old)):
            advice = "Look for raw memory read with the wrong strides, or a missing .contiguous()."
            return Explanation("transposed in memory, under the same shape", advice=advice)
    return Explanation("elements permuted")


def _mixed(values: Array) -> Array:
    mixed: Array = np.ascontiguousarray(values).view(np.uint64)
    for _ in range(2):
        mixed = (mixed ^ (mixed >> np.uint64(32))) * MIXER
    mixed ^= mixed >> np.uint64(32)
    return mixed


def _order_of_slices(pair: Pair, axis: int) -> Array | None:
    """For each slice of the candidate, the slice of the reference that it equals."""
    hashes: tuple[list[Array], list[Array]] = ([], [])
    for block in pair.rows(axis):
        weights = np.arange(1, 2 * block[0].shape[1], 2, dtype=np.uint64)
        for found, rows in zip(hashes, block, strict=True):
            found.append((_mixed(rows) * weights).sum(1))
    old, new = map(np.concatenate, hashes)
    # Equal slices that stayed in place must not be counted as moved.
    moved = np.flatnonzero(old != new)
    sources, targets = (moved[np.argsort(side[moved], kind="stable")] for side in (old, new))
    if not len(moved) or not np.array_equal(old[sources], new[targets]):
        return None
    order = np.arange(len(old))
    order[targets] = sources
    return order


def _describe(order: Array) -> str:
    length, places = len(order), np.arange(len(order))
    moved = np.flatnonzero(order != places)
    if len(moved) == 2:
        return f"{moved[0]} and {moved[1]} swapped"
    if np.array_equal(order, places[::-1]):
        return "reversed"
    block = int(np.gcd.reduce([length, *(np.flatnonzero(np.diff(order) != 1) + 1)]))
    # Fused weights have a few parts: three in attention and a GRU, four in an LSTM.
    if block > 1 and length // block <= 4:
        turns = (order[::block] // block).tolist()
        return f"{len(turns)} blocks of {block}, in the order {turns}"
    if np.array_equal(order, np.roll(places, -order[0])):
        return f"rolled by {min(length - order[0], -order[0], key=abs)}"
    for group in (size for size in range(4, min(length, 1024) + 1, 2) if length % size == 0):
        for shape in ((2, group // 2), (group // 2, 2)):
            if np.array_equal(order, places.reshape(-1, *shape).swapaxes(1, 2).ravel()):
                return f"interleaved in groups of {group}, as between two rotary layouts"
    if block > 1:
        return f"blocks of {block}, in the order {some(map(str, order[::block] // block))}"
    return f"{len(moved):,} of {length:,} moved"
