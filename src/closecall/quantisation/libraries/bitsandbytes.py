"""bitsandbytes: NF4 and FP4 in blocks, and LLM.int8()."""

import copy
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from closecall.quantisation.codes import codebook, integers
from closecall.quantisation.grid import PER_ROW, Grid, Quantised
from closecall.quantisation.libraries.found import Found, comes_from, embedding, linear
from closecall.types.precision import BFLOAT16, precision_of


def find(module: nn.Module) -> Iterator[Found]:
    layer: Any = module
    if not (
        comes_from(layer, "bitsandbytes")
        and comes_from(getattr(layer, "weight", None), "bitsandbytes")
    ):
        return
    if layer.weight.is_floating_point() and getattr(layer.weight, "quant_state", None) is None:
        # It is quantised when it is moved to its device.
        return
    is_linear, four_bits = isinstance(layer, nn.Linear), hasattr(layer.weight, "quant_state")
    compute = getattr(layer, "compute_dtype", None) if four_bits else "float16"
    if getattr(layer, "support_avx512bf16_for_cpu", False) and layer.weight.is_cpu:
        # The kernel for such a processor has no other dtype, whatever was asked for.
        compute = "bfloat16"
    yield Found(
        weight=functools.partial(_four_bits if four_bits else _eight_bits, layer),
        inputs=Grid(integers(8), PER_ROW) if is_linear and not four_bits else None,
        precision=precision_of(compute) if compute else None,
        forward=linear if is_linear else embedding,
        floats=lambda: {"bias": getattr(layer, "bias", None)},
    )


def _library() -> Any:
    return importlib.import_module("bitsandbytes.functional")


def _four_bits(layer: Any) -> Quantised:
    return read_four_bits(layer.weight.data, layer.weight.quant_state)


def read_four_bits(packed: Tensor, state: Any) -> Quantised:
    library = _library()
    if getattr(state, "packing_format_for_cpu", False):
        # The first call on a CPU with AVX-512 repacks the weight in place, with bfloat16 scales.
        scales = state.absmax.T.flatten().float()
        unpack = library._convert_weight_packed_for_cpu_inverse
        packed, state = unpack(packed.clone(), copy.copy(state))
        blur = _blur_of_scales(state) + scales * BFLOAT16.roundoff
        # The library's inverse quantises the scales anew, or leaves them transposed.
        state.absmax, state.nested = scales, False
    else:
        scales, blur = state.absmax, _blur_of_scales(state)
        if state.nested:
            scales = library.dequantize_blockwise(state.absmax, state.state2) + state.offset
    values = library.dequantize_4bit(packed, state).view(state.shape)

    def spread(per_block: Tensor) -> Tensor:
        """Blocks run over the flattened weight, across its rows."""
        flat = per_block.float().repeat_interleave(state.blocksize)
        return flat[: values.numel()].view(values.shape)

    codes = codebook(state.quant_type, state.code.tolist())
    grid = Grid(codes, (1, state.blocksize), scale=spread(scales))
    return Quantised(values, grid, spread(blur) if isinstance(blur, Tensor) else blur)


def _blur_of_scales(state: Any) -> Tensor | float:
    """The codes were chosen for the exact scales, which may then be rounded to a codebook too."""
    if not state.nested:
        return 0.0
    inner = state.state2
    gaps = functional.pad(inner.code.diff(), (1, 1))
    widest = torch.maximum(gaps[1:], gaps[:-1])[state.absmax.long()]
    peaks: Tensor = inner.absmax.repeat_interleave(inner.blocksize)[: len(widest)]
    return widest * peaks


def _eight_bits(layer: Any) -> Quantised:
    peaks = layer.weight.SCB if layer.weight.SCB is not None else layer.state.SCB
    return read_eight_bits(layer.weight.data, peaks)


def read_eight_bits(codes: Tensor, peaks: Tensor) -> Quantised:
    values = _library().int8_vectorwise_dequant(codes, peaks)
    # The weight went through float16 on its way to int8.
    blur = values.abs() * 3 * precision_of("float16").roundoff
    return Quantised(values, Grid(integers(8), PER_ROW, scale=peaks / 127), blur)
