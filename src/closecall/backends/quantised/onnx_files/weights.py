"""The quantised weights of an ONNX file, with a row for each output channel."""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from onnx import NodeProto
from torch import Tensor

from closecall.backends.quantised.onnx_files.index import Index, attributes, operand
from closecall.quantisation.codes import NAMED, Codes, integers
from closecall.quantisation.grid import PER_TENSOR, Grid, Quantised
from closecall.quantisation.packed import from_codes, unpacked


class Weight(NamedTuple):
    # Its name in the float file that it came from.
    name: str
    read: Callable[[], Quantised]
    # The graph has it the other way round, with a row for each input channel.
    transposed: bool
    # What kind of grid it has, which is known without reading it.
    format: tuple[object, ...]


def codes_of(dtype: str) -> tuple[Codes, int]:
    """And what must be taken from a stored number to give its code."""
    if (found := re.fullmatch(r"(u?)int(\d+)", dtype)) is None:
        return NAMED[dtype.replace("float4_e2m1fn", "float4_e2m1")], 0
    codes = integers(int(found[2]))
    return codes, int(-codes.low) if found[1] else 0


def activation_grid(index: Index, quantiser: NodeProto) -> Grid | None:
    """None unless it has one scale for the whole tensor."""
    if quantiser.op_type == "DynamicQuantizeLinear":
        return DYNAMIC
    scale, zero = operand(quantiser, 1), operand(quantiser, 2)
    if not index.all_stored((scale, zero)) or (step := index.tensor(scale)).numel() != 1:
        return None
    if not zero and attributes(quantiser).get("output_dtype"):
        return None
    codes, shift = codes_of(index.dtype(zero) if zero else "uint8")
    offset = (shift - (index.tensor(zero) if zero else 0)) * step
    return Grid(codes, PER_TENSOR, codes.spacing is not None, scale=step, offset=offset)


DYNAMIC = Grid(integers(8), PER_TENSOR, symmetric=False)


def linear_weight(
    index: Index, names: tuple[str, str, str], axis: int, block: int = 0, *, transposed: bool
) -> Weight:
    """From the names of codes, scale and zero point. Floats for codes are quantised as they run."""
    held, scale, zero = names
    in_floats = index.dtype(held) in ("float32", "float16", "bfloat16")
    dtype = (index.dtype(zero) if zero else "uint8") if in_floats else index.dtype(held)

    def read() -> Quantised:
        (codes, shift), stored = codes_of(dtype), index.tensor(held)

        def spread(values: Tensor) -> Tensor:
            if block:
                return values.repeat_interleave(block, axis).narrow(axis, 0, stored.shape[axis])
            shape = [-1 if at == axis % stored.ndim else 1 for at in range(stored.ndim)]
            return values.reshape(shape)

        step = spread(index.tensor(scale))
        point = spread(index.tensor(zero)) if zero else torch.zeros_like(step)
        if in_floats:
            stored = codes.nearest((stored / step + point - shift).clamp(codes.low, codes.high))
            stored += shift
        extent = [1 if length > 1 else 0 for length in step.shape]
        if block:
            extent[axis] = block
        parts = stored - shift, step, point - shift
        if transposed:
            parts, extent = (parts[0].T.contiguous(), parts[1].T, parts[2].T), extent[::-1]
        kind = (extent[0], max(extent[1:], default=0)) if stored.ndim > 1 else (0, extent[0])
        return from_codes(codes, kind, *parts, getattr(torch, index.dtype(scale)))

    per_tensor = all(length == 1 for length in index.stored[scale].dims)
    return Weight(_float_name(held), read, transposed, (dtype, per_tensor, block))


def n_bits_weight(index: Index, node: NodeProto) -> Weight:
    """MatMulNBits packs each block of a row into bytes, the lowest bits first."""
    settings, (_, held, scale), zero = attributes(node), node.input[:3], operand(node, 3)
    rows, columns, block = settings["N"], settings["K"], settings["block_size"]
    bits = settings.get("bits", 4)

    def read() -> Quantised:
        codes, step = integers(bits), index.tensor(scale).reshape(rows, -1)
        stored = unpacked(index.tensor(held).to(torch.uint8).reshape(rows, -1), bits)[:, :columns]
        point = index.tensor(zero).reshape(rows, -1) if zero else torch.full_like(step, -codes.low)
        if zero and index.dtype(zero) == "uint8":
            point = unpacked(point.to(torch.uint8), bits)[:, : step.shape[1]]
        dtype = getattr(torch, index.dtype(scale))
        return from_codes(codes, (1, block), stored + codes.low, step, point + codes.low, dtype)

    return Weight(_float_name(held), read, True, (bits, block, bool(zero)))


def _float_name(name: str) -> str:
    """ONNX Runtime's quantisers add these endings. With another, the values find the original."""
    return re.sub(r"(_quantized|(_DQ)?_Q\d)$", "", name)
