"""Products of 8-bit floats with scales: the exact product of the values that they stand for."""

from typing import Any

import torch
from torch import Tensor

from closecall.shadow.call import Call
from closecall.shadow.rules.dense import grouped_product
from closecall.shadow.rules.table import InLayoutOf, rule

# The edge of a block that shares a float32 scale.
_BLOCK = 128
# The `ScalingType`s of one scale for the tensor and one for each row.
_PLAIN_RECIPES = ([0], [1])


def _scales(wide: Call, real: Call) -> list[Tensor]:
    """Raises for scales that are swizzled, padded or nested, or that apply to the result."""
    if wide["scale_result"] is not None or wide["contraction_dim"]:
        raise NotImplementedError
    scales = []
    for side in "ab":
        scale, given, recipe = wide[f"scale_{side}"], real[f"scale_{side}"], wide[f"recipe_{side}"]
        if recipe is not None:
            scale, given = scale[0], given[0]
        if given.element_size() == 1 or recipe not in (None, *_PLAIN_RECIPES):
            raise NotImplementedError
        scales.append(scale)
    return scales


def _scaled(matrix: Tensor, scale: Tensor) -> Tensor:
    for axis, length in enumerate(matrix.shape) if scale.numel() > 1 else ():
        if scale.size(axis) not in (1, length):
            if scale.size(axis) != -(-length // _BLOCK):
                raise NotImplementedError
            scale = scale.repeat_interleave(_BLOCK, axis).narrow(axis, 0, length)
    return matrix * scale


@rule("_scaled_mm", "_scaled_mm_v2")
def _scaled_product(wide: Call, real: Call) -> Any:
    left, right = _scales(wide, real)
    result = _scaled(wide["self"], left) @ _scaled(wide["mat2"], right)
    if wide["bias"] is not None:
        result += wide["bias"]
    dtype = real["out"].dtype if wide.plan.written else real["out_dtype"] or real["self"].dtype
    if dtype.itemsize == 1:
        # The kernel saturates, where a cast might give NaN.
        result.clamp_(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return wide["out"].resize_(result.shape).copy_(result) if wide.plan.written else result


@rule("_scaled_grouped_mm", "_scaled_grouped_mm_v2")
def _scaled_grouped_product(wide: Call, real: Call) -> Any:
    """There is a scale for each row on the left and each column on the right, in each group."""
    left, right, (rows, columns) = wide["self"], wide["mat2"], _scales(wide, real)
    if left.ndim == right.ndim == 2:
        product = grouped_product(wide, left, right)
        return product * rows.view(len(product), -1, 1) * columns.view(len(product), 1, -1)
    return InLayoutOf(grouped_product(wide, left * rows[..., None], right * columns[..., None, :]))
