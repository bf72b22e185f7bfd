"""The float64 meaning of MXNet's operators.

Some of them keep a setting or a constant in float32 even on float64 arrays. That would pass for
other maths, so an operator is either known to be exact, or has a rule here, or is not trusted.
"""

import math
from typing import Any

import mxnet as mx
import numpy as np

from closecall.backends.mxnet.graph import GraphNode, Rule

_LAYERS = {"Activation", "Convolution", "Deconvolution", "FullyConnected", "Pooling"}
_REDUCTIONS = {"batch_dot", "dot", "log_softmax", "max", "mean", "min", "norm", "softmax", "sum"}
_POINTWISE = {
    *("abs", "cos", "exp", "expm1", "log", "log1p", "negative", "reciprocal", "relu"),
    *("rsqrt", "sigmoid", "sin", "softsign", "sqrt", "square", "tanh", "add_n"),
    *(f"{kind}_{op}" for kind in ("elemwise", "broadcast") for op in ("add", "sub", "mul", "div")),
    *(f"_{op}_scalar" for op in ("plus", "minus", "rminus", "mul", "div", "rdiv", "power")),
    *("_maximum_scalar", "_minimum_scalar", "broadcast_maximum", "broadcast_minimum"),
}
_MOVES = {
    *("BlockGrad", "Concat", "Flatten", "Reshape", "SliceChannel", "SwapAxis", "_copy"),
    *("broadcast_axis", "broadcast_like", "broadcast_to", "expand_dims", "ones_like", "pick"),
    *("repeat", "reshape_like", "reverse", "slice", "slice_axis", "slice_like", "squeeze"),
    *("stack", "take", "tile", "transpose", "where", "zeros_like"),
}
_EXACT = _LAYERS | _REDUCTIONS | _POINTWISE | _MOVES


def has_float64_form(node: GraphNode) -> bool:
    settings = node.settings
    if node.op == "LeakyReLU":
        return settings.get("act_type", "leaky") in ("leaky", "prelu", "elu", "gelu")
    if node.op in ("Cast", "amp_cast"):
        return True
    # Either would bring float32 values in.
    if settings.get("output_mean_var") or (settings.get("dtype") and node.op != "Embedding"):
        return False
    return node.op is None or node.op in _EXACT or node.op in RULES


def _along(vector: Any, x: Any, axis: int) -> Any:
    return vector.reshape([-1 if i == axis % x.ndim else 1 for i in range(x.ndim)])


def _layer_norm(x: Any, gamma: Any, beta: Any, axis: int = -1, eps: float = 1e-5, **_: Any) -> Any:
    centred = x - x.mean(axis, keepdims=True)
    variance = centred.square().mean(axis, keepdims=True)
    return centred / (variance + eps).sqrt() * _along(gamma, x, axis) + _along(beta, x, axis)


def _batch_norm(
    x: Any, *statistics: Any, axis: int = 1, eps: float = 1e-3, fix_gamma: bool = True, **_: Any
) -> Any:
    gamma, beta, mean, variance = (_along(vector, x, axis) for vector in statistics)
    # With fix_gamma, gamma counts as 1 and its gradient is 0.
    scale = gamma * 0 + 1 if _true(fix_gamma) else gamma
    return (x - mean) / (variance + eps).sqrt() * scale + beta


def _leaky_relu(x: Any, *gamma: Any, act_type: str = "leaky", slope: float = 0.25, **_: Any) -> Any:
    if act_type == "prelu":
        return mx.nd.where(x > 0, x, x * _along(gamma[0], x, 1))
    if act_type == "gelu":
        return x * (1 + _erf(x / math.sqrt(2))) / 2
    below = mx.nd.expm1(mx.nd.minimum(x, 0)) if act_type == "elu" else x
    return mx.nd.where(x > 0, x, below * slope)


def _erf(x: Any) -> Any:
    """MXNet's own derivative has a float32 constant in it. The second term is 0, with this one."""
    fixed = mx.nd.stop_gradient(x)
    return mx.nd.erf(fixed) + (x - fixed) * (-fixed.square()).exp() * (2 / math.sqrt(math.pi))


def _clip(x: Any, a_min: float, a_max: float) -> Any:
    return mx.nd.minimum(mx.nd.maximum(x, float(a_min)), float(a_max))


def _cast(x: Any, dtype: str) -> Any:
    return x.astype("float64" if "float" in dtype else dtype)


def _embedding(indices: Any, weight: Any, input_dim: int, output_dim: int, **_: Any) -> Any:
    return mx.nd.Embedding(indices, weight, input_dim, output_dim, dtype=np.float64)


def _true(setting: object) -> bool:
    return str(setting).lower() in ("true", "1")


RULES: dict[str, Rule] = {
    "BatchNorm": _batch_norm,
    "Cast": _cast,
    "Dropout": lambda x, **_: x,
    "Embedding": _embedding,
    "LayerNorm": _layer_norm,
    "LeakyReLU": _leaky_relu,
    "amp_cast": _cast,
    "clip": _clip,
    "erf": _erf,
}
