"""Two stored values, in a form that both have and that the judge can read."""

import dataclasses
import math

import torch
from torch import Tensor

from closecall.measure import sizes
from closecall.recordings.records import SKETCH_BANDS, SKETCH_WIDTH, Numbers, Value


def is_whole(first: Value, second: Value) -> bool:
    return first.whole is not None and second.whole is not None


def holds_floats(value: Value) -> bool:
    dtype: torch.dtype = getattr(torch, value.dtype)
    return dtype.is_floating_point or dtype.is_complex


def same_bits(first: Value, second: Value) -> bool:
    alike = first.dtype == second.dtype or not (holds_floats(first) or holds_floats(second))
    return alike and (first.shape, first.digest) == (second.shape, second.digest)


def unlike_shapes(first: Value, second: Value) -> str:
    return f"shape {list(first.shape)} in the reference and {list(second.shape)} in the candidate"


def side_by_side(first: Value, second: Value) -> tuple[Numbers, Numbers]:
    """Whole if both are, and otherwise as sketches. Other shapes stay other shapes."""
    if first.whole is not None and second.whole is not None:
        return first.whole, second.whole
    if first.shape != second.shape or first.sketch is None or second.sketch is None:
        return Numbers(torch.zeros(1, device="cpu")), Numbers(torch.zeros(2, device="cpu"))
    if not (holds_floats(first) or holds_floats(second)):
        old, new = (list(bytes.fromhex(value.digest)) for value in (first, second))
        return Numbers(torch.tensor(old, device="cpu")), Numbers(torch.tensor(new, device="cpu"))
    length = max(len(first.sketch.real), len(second.sketch.real))
    reference, candidate = (padded(sketch, length) for sketch in (first.sketch, second.sketch))
    if same_bits(first, second):
        # The sums of a sketch round otherwise on another processor.
        candidate = Numbers(
            reference.real, reference.real if candidate.exact is None else candidate.exact
        )
    return reference, candidate


def padded(sketch: Numbers, length: int) -> Numbers:
    def pad(part: Tensor) -> Tensor:
        return torch.nn.functional.pad(part, (0, length - len(part)))

    return Numbers(pad(sketch.real), None if sketch.exact is None else pad(sketch.exact))


def exact_of(numbers: Numbers) -> Tensor:
    return numbers.real if numbers.exact is None else numbers.exact


def relative_gap(first: Value, second: Value) -> float:
    """Between the exact values."""
    reference, candidate = map(exact_of, side_by_side(first, second))
    if reference.shape != candidate.shape:
        return math.inf
    return sizes.relative(sizes.distance(reference, candidate), reference)


def reshaped(value: Value, shape: tuple[int, ...]) -> Value:
    """Digests and sketches go by reading order, so they stay as they are."""
    whole = value.whole
    if whole is not None and value.shape != shape:
        whole = Numbers(
            whole.real.reshape(shape), None if whole.exact is None else whole.exact.reshape(shape)
        )
    return dataclasses.replace(value, shape=shape, whole=whole)


def without_exact(value: Value) -> Value:
    """As a run that starts from the real values would hold it."""
    whole, sketch = (numbers and Numbers(numbers.real) for numbers in (value.whole, value.sketch))
    return dataclasses.replace(value, whole=whole, sketch=sketch)


def real_gap(first: Value, second: Value) -> float:
    return relative_gap(without_exact(first), without_exact(second))


def zeros_like(value: Value) -> Value:
    def zeros(numbers: Numbers | None) -> Numbers | None:
        return numbers and Numbers(torch.zeros_like(numbers.real))

    forms = [numbers.real for numbers in (value.whole, value.sketch) if numbers]
    digest = "0" * len(value.digest) if sizes.wide(forms[0]).any() else value.digest
    return Value(value.shape, value.dtype, digest, zeros(value.whole), zeros(value.sketch))


def has_specials(value: Value) -> bool:
    """Whether a sketch has counted NaN, infinity or the lowest number."""
    last_band = slice((SKETCH_BANDS - 1) * SKETCH_WIDTH, None)
    return value.sketch is not None and bool(value.sketch.real[last_band].any())
