"""Convolution, pooling and sampling as ONNX defines them, on torch's float64 kernels."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_SAMPLING = {"linear": "bilinear", "cubic": "bicubic"}


class _Axis(NamedTuple):
    size: int
    stride: int
    dilation: int
    # From the window's first element to its last.
    span: int
    before: int
    after: int
    # The further padding that the last window of `ceil_mode` hangs over.
    overhang: int


def _axes(a: Mapping[str, Any], x: Tensor, kernel: Sequence[int]) -> list[_Axis]:
    rank, axes = len(kernel), []
    pads = a.get("pads", [0] * 2 * rank)
    for index, size in enumerate(x.shape[2:]):
        stride, dilation = (a.get(name, [1] * rank)[index] for name in ("strides", "dilations"))
        span = (kernel[index] - 1) * dilation + 1
        before, after = pads[index], pads[rank + index]
        if a["auto_pad"].startswith("SAME"):
            total = max((math.ceil(size / stride) - 1) * stride + span - size, 0)
            before = total // 2 if a["auto_pad"] == "SAME_UPPER" else total - total // 2
            after = total - before
        room = size + before + after - span
        last_start = math.ceil(room / stride) * stride
        hangs = a.get("ceil_mode") and last_start < size + before
        axes.append(
            _Axis(size, stride, dilation, span, before, after, last_start - room if hangs else 0)
        )
    return axes


def _padded(x: Tensor, axes: list[_Axis], value: float, overhang: float = 0.0) -> Tensor:
    x = F.pad(x, [pad for axis in axes[::-1] for pad in (axis.before, axis.after)], value=value)
    return F.pad(x, [pad for axis in axes[::-1] for pad in (0, axis.overhang)], value=overhang)


def _windows(x: Tensor, axes: list[_Axis]) -> Tensor:
    """Each window's elements, along a last axis."""
    for index, axis in enumerate(axes):
        x = x.unfold(2 + index, axis.span, axis.stride)[..., :: axis.dilation]
    return x.flatten(-len(axes))


def convolution(a: Mapping[str, Any], x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    axes = _axes(a, x, w.shape[2:])
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    none = [0] * len(axes)
    return torch.convolution(
        _padded(x, axes, 0.0), w, bias, strides, none, dilations, False, none, a["group"]
    )


def transposed_convolution(
    a: Mapping[str, Any], x: Tensor, w: Tensor, bias: Tensor | None = None
) -> Tensor:
    if "output_shape" in a or a["auto_pad"].startswith("SAME"):
        raise NotImplementedError
    axes = _axes(a, x, w.shape[2:])
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    none = [0] * len(axes)
    full = torch.convolution(x, w, None, strides, none, dilations, True, none, a["group"])
    ends = list(zip(axes, a.get("output_padding", none), strict=True))[::-1]
    cropped = F.pad(full, [pad for axis, more in ends for pad in (-axis.before, more - axis.after)])
    return cropped if bias is None else cropped + bias.reshape(-1, *[1] * len(axes))


def average_pool(a: Mapping[str, Any], x: Tensor) -> Tensor:
    axes = _axes(a, x, a["kernel_shape"])
    counted = _padded(torch.ones_like(x[:1, :1]), axes, float(a.get("count_include_pad", 0)))
    return _windows(_padded(x, axes, 0.0), axes).sum(-1) / _windows(counted, axes).sum(-1)


def max_pool(a: Mapping[str, Any], x: Tensor) -> tuple[Tensor, Tensor]:
    axes = _axes(a, x, a["kernel_shape"])
    values, chosen = _windows(_padded(x, axes, -math.inf, -math.inf), axes).max(-1, keepdim=True)
    positions = _windows(
        _padded(torch.arange(x.numel(), device=x.device).reshape(x.shape), axes, 0), axes
    )
    return values[..., 0], positions.gather(-1, chosen)[..., 0]


def grid_sample(a: Mapping[str, Any], x: Tensor, grid: Tensor) -> Tensor:
    mode = _SAMPLING.get(a["mode"], a["mode"])
    return F.grid_sample(x, grid, mode, a["padding_mode"], bool(a["align_corners"]))
