"""What each ONNX op means in float64. An op that is not listed here has no shadow.

onnx's reference evaluator serves only where it is known to keep float64 and to be quick: it takes
some ops through float32, and others element by element in Python.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from torch import Tensor

from closecall.backends.onnx import windows
from closecall.backends.onnx.graph import Step
from closecall.types.arrays import to_numpy, to_tensor

Attributes = Mapping[str, Any]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Copy values without arithmetic.
MOVES = _names("""
    Compress Concat ConcatFromSequence DepthToSpace Dropout Expand Flatten Gather GatherElements
    GatherND Pad Reshape ReverseSequence Slice SpaceToDepth Split SplitToSequence Squeeze Tile
    Transpose Trilu Unsqueeze Where
""")
# Add up many terms, so their error is set by the terms and not by a result that may cancel.
SUMS = _names("""
    Attention AveragePool BatchNormalization Conv ConvTranspose CumSum Einsum GRU Gemm
    GlobalAveragePool GroupNormalization InstanceNormalization LSTM LayerNormalization MatMul RNN
    ReduceMean ReduceSum
""")
# Jump between floats.
STEPS = _names("Ceil Floor Hardmax Mod Round Shrink Sign ThresholdedRelu")
# Read no float's value, so the runtime's own result is exact.
SHAPES = _names("Shape Size ConstantOfShape Constant EyeLike")
# Operands that set the result's shape, which the shadow must not round in another way.
SIZING_OPERANDS = {"Resize": (1, 2)}

_BY_REFERENCE = (MOVES | SUMS | STEPS) | _names("""
    Abs Acos Acosh Add ArgMax ArgMin Asin Asinh Atan Atanh Celu Clip Cos Cosh Det Div Elu Equal Exp
    GlobalMaxPool Greater GreaterOrEqual HardSigmoid IsInf IsNaN LeakyRelu Less LessOrEqual Log
    LogSoftmax LpNormalization Max Mean Min Mul Neg NonZero PRelu Pow Range Reciprocal ReduceL1
    ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMin ReduceProd ReduceSumSquare Relu Resize
    RotaryEmbedding Selu Sin Sinh Softmax Softsign Sqrt Sub Sum Tan Tanh TopK
""")
_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def evaluate(
    step: Step,
    opsets: dict[str, int],
    attributes: Attributes,
    operands: Sequence[Any],
    dtype: torch.dtype,
) -> list[Any] | None:
    """`dtype` is that of the real result. None where the op has no float64 form."""
    try:
        if step.op in ("Cast", "CastLike"):
            results: Any = _cast(operands[0], dtype)
        elif step.op == "QuantizeLinear":
            results = _quantize(attributes, dtype, *operands)
        elif step.op in _RULES:
            results = _RULES[step.op](attributes, *operands)
        elif step.op in _BY_REFERENCE:
            results = _by_reference(step, opsets, attributes, operands)
        else:
            return None
    except MemoryError:
        raise
    except Exception:
        # A rule covers an op's common forms. Whatever it fails on is judged by its real values.
        return None
    results = results if isinstance(results, tuple) else (results,)
    return [result for name, result in zip(step.proto.output, results, strict=False) if name]


def mapped(change: Callable[[Any], Any], item: Any) -> Any:
    """An operand may be a sequence, or left out."""
    if isinstance(item, list):
        return list(map(change, item))
    return None if item is None else change(item)


def _by_reference(
    step: Step, opsets: dict[str, int], attributes: Attributes, operands: Sequence[Any]
) -> tuple[Any, ...]:
    graph = onnx.helper.make_graph([step.proto], "node", [], [])
    op = ReferenceEvaluator(graph, opsets=opsets).rt_nodes_[0]
    for name, value in attributes.items():
        if isinstance(value, float):
            # It would hold them as float32, and pull the arithmetic on them down to that.
            setattr(op, name, value)
    with np.errstate(all="ignore"):
        results = op.run(*(mapped(to_numpy, operand) for operand in operands))
    return tuple(mapped(to_tensor, result) for result in results)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.double() if dtype.is_floating_point and dtype.itemsize > 1 else x.to(dtype)


def _along(values: Tensor, axis: int, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.ndim - axis % like.ndim - 1)) if like.ndim else values


def _quantize(
    a: Attributes, dtype: torch.dtype, x: Tensor, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    axis, limits = a.get("axis", 1), torch.iinfo(dtype)
    levels = (x / _along(scale, axis, x)).round() + (0 if zero is None else _along(zero, axis, x))
    return levels.clamp(limits.min, limits.max).to(dtype)


def _quantize_dynamically(a: Attributes, x: Tensor) -> tuple[Tensor, ...]:
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = (high - low) / torch.iinfo(torch.uint8).max
    zero = _quantize(a, torch.uint8, -low, scale)
    return _quantize(a, torch.uint8, x, scale, zero), scale, zero


def _dequantize(a: Attributes, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    axis = a.get("axis", 1)
    return (x.double() - (0 if zero is None else _along(zero, axis, x))) * _along(scale, axis, x)


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """NumPy keeps one running sum along any axis but the last, and loses digits by that."""

    def rule(a: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
        dims = a.get("axes") if axes is None else axes.reshape(-1).tolist()
        if not dims and a.get("noop_with_empty_axes"):
            return x
        return reduce(x, dims or None, keepdim=bool(a["keepdims"]))

    return rule


def _layer_norm(
    a: Attributes, x: Tensor, scale: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    dims = list(range(a["axis"] % x.ndim, x.ndim))
    mean = x.mean(dims, keepdim=True)
    inverse = ((x - mean).square().mean(dims, keepdim=True) + a["epsilon"]).rsqrt()
    return (x - mean) * inverse * scale + (0 if bias is None else bias), mean, inverse


def _rms_norm(a: Attributes, x: Tensor, scale: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[a["axis"] :], eps=a["epsilon"]) * scale


def _scatter_elements(a: Attributes, x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    axis, reduction = a["axis"], _REDUCTIONS[a.get("reduction", "none")]
    index = index.long() % x.shape[axis]
    if reduction:
        return x.scatter_reduce(axis, index, updates, reduction)
    return x.scatter(axis, index, updates)


def _scatter_nd(a: Attributes, x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    depth = index.shape[-1]
    positions = tuple(to_numpy(index).reshape(-1, depth).T)
    rows = torch.from_numpy(np.ravel_multi_index(positions, x.shape[:depth], mode="wrap"))
    table = x.reshape(math.prod(x.shape[:depth]), -1)
    updates = updates.reshape(len(rows), table.shape[1])
    scattered = _scatter_elements(
        {**a, "axis": 0}, table, rows[:, None].expand_as(updates), updates
    )
    return scattered.reshape(x.shape)


def _gather_nd(a: Attributes, x: Tensor, index: Tensor) -> Tensor:
    batches = range(a.get("batch_dims", 0))
    leading = (
        _along(torch.arange(x.shape[axis], device=x.device), axis, index[..., 0])
        for axis in batches
    )
    return x[(*leading, *index.unbind(-1))]


_RULES: dict[str, Callable[..., Any]] = {
    "AveragePool": windows.average_pool,
    "Conv": windows.convolution,
    "ConvTranspose": windows.transposed_convolution,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "Erf": lambda a, x: x.erf(),
    "GatherElements": lambda a, x, index: x.gather(a["axis"], index.long() % x.shape[a["axis"]]),
    "GatherND": _gather_nd,
    "Gelu": lambda a, x: F.gelu(x, approximate=a["approximate"]),
    "GridSample": windows.grid_sample,
    "GroupNormalization": lambda a, x, w, b: F.group_norm(x, a["num_groups"], w, b, a["epsilon"]),
    "HardSwish": lambda a, x: F.hardswish(x),
    "LayerNormalization": _layer_norm,
    "MatMul": lambda a, x, y: x @ y,
    "MaxPool": windows.max_pool,
    "Mish": lambda a, x: F.mish(x),
    "RMSNormalization": _rms_norm,
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Sigmoid": lambda a, x: x.sigmoid(),
    "Softplus": lambda a, x: x.logaddexp(x.new_zeros(())),
    "Swish": lambda a, x: x * (a["alpha"] * x).sigmoid(),
}
