"""Ops whose meaning has changed between opsets, in their earlier meaning.

onnx's reference evaluator gives most of these their latest meaning at every opset.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from closecall.backends.onnx.reference import by_reference

Attributes = Mapping[str, Any]
Rule = Callable[..., Any]


def _over_trailing_axes(function: Callable[[Tensor], Tensor]) -> Rule:
    """Before opset 13, `axis` and all later axes count as one."""
    return lambda a, x: function(x.flatten(a["axis"])).reshape(x.shape)


def _hardmax(x: Tensor) -> Tensor:
    return torch.zeros_like(x).scatter(-1, x.argmax(-1, keepdim=True), 1.0)


def _upsample(a: Attributes, x: Tensor, scales: Tensor | None = None) -> Any:
    scales = x.new_tensor(a["scales"]) if scales is None else scales
    attributes = {
        "mode": a["mode"].replace("bilinear", "linear"),
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "ceil" if (scales < 1).any() else "floor",
    }
    return by_reference("Resize", 13, attributes, [x, None, scales], 1)


def _group_norm(a: Attributes, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Before opset 21, the scale and the bias are per group."""
    scale, bias = (t.repeat_interleave(x.shape[1] // len(t)) for t in (scale, bias))
    return torch.group_norm(x, a["num_groups"], scale, bias, a["epsilon"])


# Op -> the first opset in which it has its latest meaning, and its rule before that.
EARLIER: dict[str, tuple[float, Rule]] = {
    "GroupNormalization": (21, _group_norm),
    "Hardmax": (13, _over_trailing_axes(_hardmax)),
    "LogSoftmax": (13, _over_trailing_axes(lambda x: x.log_softmax(-1))),
    "Resize": (11, _upsample),
    "Softmax": (13, _over_trailing_axes(lambda x: x.softmax(-1))),
    "Upsample": (float("inf"), _upsample),
}
