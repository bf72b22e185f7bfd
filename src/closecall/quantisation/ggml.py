"""The quantised types of GGUF files, as grids. The gguf library does the unpacking."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from closecall.quantisation.codes import NAMED, Codes, codebook, integers
from closecall.quantisation.grid import Grid, Quantised, per_element
from closecall.quantisation.soundness import Soundness, check_weight
from closecall.types.bits import CACHED_ELEMENTS
from closecall.types.errors import Error
from closecall.types.finding import Verdict
from closecall.types.precision import FLOAT16

# The smallest step of a float16 scale, which is what a block of tiny values gets.
_SUBNORMAL = 2.0**-24


class _Layout(NamedTuple):
    codes: Codes
    # So many values share a scale.
    group: int
    symmetric: bool
    # The bytes of a block that hold codes, and what they are when all codes are lowest or highest.
    span: slice
    ends: tuple[int, int] = (0x00, 0xFF)


_IQ4 = codebook("iq4", gguf.quants.IQ4_NL.kvalues)
_LAYOUTS = {
    "Q8_0": _Layout(integers(8), 32, True, slice(2, None), (0x80, 0x7F)),
    "Q5_0": _Layout(integers(5), 32, True, slice(2, None)),
    "Q5_1": _Layout(integers(5), 32, False, slice(4, None)),
    "Q4_0": _Layout(integers(4), 32, True, slice(2, None)),
    "Q4_1": _Layout(integers(4), 32, False, slice(4, None)),
    "Q6_K": _Layout(integers(6), 16, True, slice(192)),
    "Q5_K": _Layout(integers(5), 32, False, slice(16, None)),
    "Q4_K": _Layout(integers(4), 32, False, slice(16, None)),
    "Q3_K": _Layout(integers(3), 16, True, slice(96)),
    "Q2_K": _Layout(integers(2), 16, False, slice(16, 80)),
    "IQ4_NL": _Layout(_IQ4, 32, True, slice(2, None)),
    "IQ4_XS": _Layout(_IQ4, 32, True, slice(8, None)),
    "MXFP4": _Layout(NAMED["float4_e2m1"], 32, True, slice(1, None), (0xFF, 0x77)),
}


class Packed(NamedTuple):
    """A quantised tensor as the file has it: `data` is bytes, with a row for each row of values."""

    kind: str
    data: Tensor

    def values(self) -> Tensor:
        length, size = self._block()
        blocks = self.data.reshape(-1, size)
        values = torch.empty(len(blocks), length, dtype=torch.float32, device="cpu")
        for part, unpacked in self._unpacked(blocks):
            values[part] = unpacked
        return values.view(*self.data.shape[:-1], -1)

    def rows(self, chosen: Tensor | slice) -> "Packed":
        return Packed(self.kind, self.data.flatten(0, -2)[chosen])

    def input_grid(self) -> Grid:
        """ggml rounds the activations that meet this weight to int8, in blocks of the same size."""
        return Grid(integers(8), (1, self._block()[0]))

    def check(self, original: Tensor, values: Tensor) -> Soundness:
        """Against `original`, a matrix. `values` is what `values()` gave."""
        if self.kind not in _LAYOUTS:
            error = float((values - original).norm() / original.norm())
            cause = f"there is no rule for what {self.kind} may do to a weight"
            return Soundness(Verdict.INCONCLUSIVE, cause, error, error, error, values)
        grid = self._grid()
        # The codes were chosen before the scale was rounded to float16.
        assert grid.scale is not None
        peaks = grid.scale.abs() * max(grid.codes.high, -grid.codes.low)
        peaks += 0 if grid.offset is None else grid.offset.abs()
        blur = peaks * (4 * FLOAT16.roundoff) + grid.codes.high * _SUBNORMAL
        return check_weight(
            original, Quantised(values, grid, per_element(blur, grid.block, values))
        )

    def _grid(self) -> Grid:
        """Each group's own scale and offset: unpack it with its codes at either end."""
        layout = _LAYOUTS[self.kind]
        codes = layout.codes
        blocks = self.data.reshape(-1, self._block()[1]).clone()

        def end(byte: int) -> Tensor:
            blocks[:, layout.span] = byte
            firsts = (values[:, :: layout.group].double() for _, values in self._unpacked(blocks))
            return torch.cat([*firsts]).flatten()

        low = end(layout.ends[0])
        if layout.symmetric:
            scale, offset = low / codes.low, None
        else:
            scale = (end(layout.ends[1]) - low) / (codes.high - codes.low)
            offset = (low - codes.low * scale).float()
        grid = Grid(codes, (1, layout.group), layout.symmetric, self.kind == "MXFP4")
        return dataclasses.replace(grid, scale=scale.float(), offset=offset)

    def _unpacked(self, blocks: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """A piece at a time, as one long row: the library is slow on many short ones."""
        length = self._block()[0]
        number = 2 * CACHED_ELEMENTS // length
        for part in (slice(start, start + number) for start in range(0, len(blocks), number)):
            try:
                values = gguf.dequantize(blocks[part].numpy().reshape(1, -1), self._type())
            except NotImplementedError as error:
                message = f"The gguf library cannot unpack {self.kind}. Use another type."
                raise Error(message) from error
            yield part, torch.from_numpy(values).view(-1, length)

    def _type(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType[self.kind]

    def _block(self) -> tuple[int, int]:
        """Its values, and its bytes."""
        return gguf.GGML_QUANT_SIZES[self._type()]
