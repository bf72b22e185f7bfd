"""Convolutions in float64.

Torch's CPU kernel lays out all patches of an image at once, far beyond the cache. Matrix products
over a few patches at a time are up to twice as fast.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from closecall.shadow.call import Call
from closecall.shadow.rules.table import rule
from closecall.types.bits import CACHED_ELEMENTS, block_length

# With fewer rows than this, a matrix product runs below full speed.
_LEAST_PATCHES = 256


@rule("_nnpack_spatial_convolution", "mkldnn_convolution")
def _of_a_library(wide: Call, real: Call) -> Any:
    settings = wide["stride"], wide["padding"], wide["dilation"] or [1]
    return torch.convolution(
        wide.args[0], wide["weight"], wide["bias"], *settings, False, [0], wide["groups"] or 1
    )


@rule("convolution")
def _convolution(wide: Call, real: Call) -> Any:
    if not _gains(wide, real):
        return wide.run()
    patches, kernels = _patches(wide), wide["weight"].permute(0, 2, 3, 1).flatten(1).T
    result = patches.new_empty(*patches.shape[:3], kernels.shape[1])
    for rows, own in _blocks(patches, result):
        torch.mm(rows, kernels, out=own)
    return (result if wide["bias"] is None else result.add_(wide["bias"])).permute(0, 3, 1, 2)


@rule("convolution_backward")
def _convolution_backward(wide: Call, real: Call) -> Any:
    for_input, for_weight, for_bias = wide["output_mask"]
    if not (for_weight and _gains(wide, real)):
        return wide.run()
    of_input, _, of_bias = wide.replace(output_mask=[for_input, False, for_bias]).run()
    patches, upstream = _patches(wide), wide["grad_output"].permute(0, 2, 3, 1).contiguous()
    of_weight = patches.new_zeros(upstream.shape[3], *patches.shape[3:])
    for rows, own in _blocks(patches, upstream):
        of_weight.flatten(1).addmm_(own.T, rows)
    return of_input, of_weight.permute(0, 3, 1, 2), of_bias


def _gains(wide: Call, real: Call) -> bool:
    """The usual kind on images, where it is large. A float64 program keeps its own kernel."""
    images, weight = real["input"], real["weight"]
    usual = weight.ndim == images.ndim == 4 and wide["groups"] == 1 and not wide["transposed"]
    return bool(
        usual
        and images.is_cpu
        and images.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and weight.shape[2:].numel() > 1
        and images.numel() * weight.shape[2:].numel() > CACHED_ELEMENTS
    )


def _patches(wide: Call) -> Tensor:
    """A view whose axes are the image, the output's row and column, and a patch's three."""
    strides, (above, beside), dilations = (
        [*wide[name], *wide[name]][:2] for name in ("stride", "padding", "dilation")
    )
    patches = F.pad(wide["input"].permute(0, 2, 3, 1), (0, 0, beside, beside, above, above))
    patches = patches.contiguous()
    for axis, stride, dilation in zip((1, 2), strides, dilations, strict=True):
        reach = (wide["weight"].shape[axis + 1] - 1) * dilation + 1
        patches = patches.unfold(axis, reach, stride)[..., ::dilation]
    return patches.permute(0, 1, 2, 4, 5, 3)


def _blocks(patches: Tensor, pixels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Some patches, one to a row, and a view of the pixels that they give."""
    height, width, terms = *patches.shape[1:3], patches.shape[3:].numel()
    rows = -(-max(block_length(patches) // terms, _LEAST_PATCHES) // width)
    parts = (
        whole.split(rows // height)
        if rows >= height
        else [part for image in whole for part in image.split(rows)]
        for whole in (patches, pixels)
    )
    for own, given in zip(*parts, strict=True):
        yield own.reshape(-1, terms), given.view(-1, pixels.shape[3])
