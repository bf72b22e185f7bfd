"""What each ONNX op means in float64. An op that is not listed here has no shadow.

onnx's reference evaluator serves only where it is known to keep float64 and to be quick: it takes
some ops through float32, and others element by element in Python.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from closecall.backends.onnx import quantised, windows
from closecall.backends.onnx.graph import Step
from closecall.backends.onnx.opsets import EARLIER
from closecall.backends.onnx.quantised import along
from closecall.backends.onnx.reference import by_reference
from closecall.shadow.call import widen
from closecall.types.arrays import to_numpy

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
    ReduceMean ReduceSum com.microsoft.FusedMatMul
""")
# Jump between floats.
STEPS = _names("Ceil Floor Hardmax Mod Round Shrink Sign ThresholdedRelu")
# Read no float's value, so the runtime's own result is exact.
SHAPES = _names("Shape Size ConstantOfShape Constant EyeLike")
# Their kernels work out coordinates in float32, and so round however simple the operands are.
INTERPOLATE = _names("GridSample Resize Upsample")
# Operands that set the result's shape, which the shadow must not round in another way.
SIZING_OPERANDS = {"Resize": (1, 2), "Upsample": (1,)}
# Such fractions are several places of float32 apart, so that only one can fit.
_LARGEST_DENOMINATOR = 1000

_BY_REFERENCE = (MOVES | SUMS | STEPS) | _names("""
    Abs Acos Acosh Add ArgMax ArgMin Asin Asinh Atan Atanh Celu Clip Cos Cosh Det Div Elu Equal Exp
    GlobalMaxPool Greater GreaterOrEqual HardSigmoid IsInf IsNaN LeakyRelu Less LessOrEqual Log
    LogSoftmax LpNormalization Max Mean Min Mul Neg NonZero PRelu Pow Range Reciprocal ReduceL1
    ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMin ReduceProd ReduceSumSquare Relu Resize
    RotaryEmbedding Selu Sin Sinh Softmax Softsign Sqrt Sub Sum Tan Tanh TopK
""")
_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def evaluate(
    step: Step, attributes: Attributes, operands: Sequence[Any], dtype: torch.dtype
) -> list[Any] | None:
    """`dtype` is that of the real result. None where the op has no float64 form."""
    try:
        if step.op in ("Cast", "CastLike"):
            results: Any = _cast(operands[0], dtype)
        elif step.op == "QuantizeLinear":
            results = quantised.quantize(attributes, dtype, *operands)
        elif step.op in EARLIER and step.opset < EARLIER[step.op][0]:
            results = EARLIER[step.op][1](attributes, *operands)
        elif step.op in _RULES:
            results = _RULES[step.op](attributes, *operands)
        elif step.op in _BY_REFERENCE:
            outputs = len(step.proto.output)
            results = by_reference(step.op, step.opset, attributes, operands, outputs)
        else:
            return None
    except MemoryError:
        raise
    except Exception:
        # A rule covers an op's common forms. Whatever it fails on is judged by its real values.
        return None
    results = results if isinstance(results, tuple) else (results,)
    return [result for name, result in zip(step.proto.output, results, strict=False) if name]


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.double() if dtype.is_floating_point and dtype.itemsize > 1 else x.to(dtype)


def _batch_norm(a: Attributes, x: Tensor, *operands: Tensor) -> Tensor:
    """The reference evaluator trains at opsets 9 to 13: https://github.com/onnx/onnx/pull/8442"""
    if a.get("training_mode"):
        raise NotImplementedError
    scale, bias, mean, variance = (along(t, 1, x) if t.ndim == 1 else t for t in operands)
    return (x - mean) * (variance + float(a["epsilon"])).rsqrt() * scale + bias


def _fused_matmul(a: Attributes, x: Tensor, y: Tensor) -> Tensor:
    if a.get("transBatchA") or a.get("transBatchB"):
        raise NotImplementedError
    product: Tensor = (x.mT if a.get("transA") else x) @ (y.mT if a.get("transB") else y)
    return product * float(a.get("alpha", 1.0))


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
        along(torch.arange(x.shape[axis], device=x.device), axis, index[..., 0]) for axis in batches
    )
    return x[(*leading, *index.unbind(-1))]


_RULES: dict[str, Callable[..., Any]] = {
    **quantised.RULES,
    "AveragePool": windows.average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": windows.convolution,
    "ConvTranspose": windows.transposed_convolution,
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
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Sigmoid": lambda a, x: x.sigmoid(),
    "Softplus": lambda a, x: x.logaddexp(x.new_zeros(())),
    "Swish": lambda a, x: x * (a["alpha"] * x).sigmoid(),
    "com.microsoft.BiasGelu": lambda a, x, bias: F.gelu(x + bias),
    "com.microsoft.FusedMatMul": _fused_matmul,
    "com.microsoft.Gelu": lambda a, x: F.gelu(x),
}


def meant_ratios(scales: Tensor) -> Tensor:
    """A file holds a scale such as 1.7 or 4/3 in float32, where the source has it in float64."""
    wide = widen(scales)
    if scales.dtype is not torch.float32 or not scales.isfinite().all():
        return wide
    ratios = [Fraction(x).limit_denominator(_LARGEST_DENOMINATOR) for x in scales.ravel().tolist()]
    meant = wide.new_tensor(list(map(float, ratios))).view_as(wide)
    return torch.where(meant.float() == scales, meant, wide)
