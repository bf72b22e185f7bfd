"""optimum-quanto: int2, int4, int8 and float8 weights, and static activations."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from closecall.quantisation.codes import Codes, integers, small_float
from closecall.quantisation.grid import PER_ROW, PER_TENSOR, Grid, Quantised
from closecall.quantisation.libraries.found import Found, comes_from, convolution, linear


def find(module: nn.Module) -> Iterator[Found]:
    layer: Any = module
    if not (comes_from(layer, "optimum.quanto") and hasattr(layer, "weight_qtype")):
        return
    quantises = layer.weight_qtype is not None
    # The hooks that quantise activations can be switched off one by one.
    inputs, outputs = (
        Grid(_codes(layer.activation_qtype), PER_TENSOR, scale=getattr(layer, f"{end}_scale"))
        if any(
            hook.__name__ == f"quantize_{end}"
            for hook in hooks.values()
            if hasattr(hook, "__self__")
        )
        else None
        for end, hooks in (("input", layer._forward_pre_hooks), ("output", layer._forward_hooks))
    )
    forward = linear if isinstance(layer, nn.Linear) else convolution
    yield Found(
        weight=functools.partial(_weight, layer) if quantises else None,
        inputs=inputs,
        outputs=outputs,
        forward=_layer_norm if isinstance(layer, nn.LayerNorm) else forward,
        floats=lambda: {"bias": layer.bias} | ({} if quantises else {"weight": layer.weight}),
    )


def _layer_norm(module: Any, input: Tensor) -> Tensor:
    return nn.LayerNorm.forward(module, input)


def _codes(qtype: Any) -> Codes:
    return small_float(qtype.dtype) if qtype.is_floating_point else integers(qtype.bits)


def _weight(layer: Any) -> Quantised:
    return read_tensor(layer.qweight)


def read_tensor(tensor: Any) -> Quantised:
    values, codes = tensor.dequantize().detach(), _codes(tensor.qtype)
    block = PER_TENSOR if tensor.axis is None else PER_ROW
    if not hasattr(tensor, "_group_size"):
        return Quantised(values, Grid(codes, block, scale=getattr(tensor, "_scale", None)))
    block = (1, tensor._group_size) if tensor._group_size else block
    if type(tensor).__name__ != "WeightQBitsTensor":
        # The packed kernels keep their scales in layouts of their own.
        return Quantised(values, Grid(codes, block, symmetric=False))
    scale = tensor._scale
    shift = tensor._shift if tensor._shift.is_floating_point() else tensor._shift * scale
    # Its codes are unsigned.
    offset = -shift.float() - codes.low * scale.float()
    return Quantised(values, Grid(codes, block, symmetric=False, scale=scale, offset=offset))
