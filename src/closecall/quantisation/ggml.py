"""The quantised types of GGUF files, as grids. The gguf library does the unpacking."""

import dataclasses
from typing import NamedTuple

import gguf
from torch import Tensor

from closecall.quantisation.codes import NAMED, Codes, codebook, integers
from closecall.quantisation.grid import Grid, Quantised, per_element
from closecall.quantisation.soundness import Soundness, check_weight
from closecall.types.arrays import from_numpy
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
        try:
            return from_numpy(gguf.dequantize(self.data.numpy(), self._type()))
        except NotImplementedError as error:
            raise Error(f"The gguf library cannot unpack {self.kind}. Use another type.") from error

    def rows(self, chosen: Tensor) -> "Packed":
        return Packed(self.kind, self.data.flatten(0, -2)[chosen])

    def input_grid(self) -> Grid:
        """ggml rounds the activations that meet this weight to int8, in blocks of the same size."""
        return Grid(integers(8), (1, self._block()[0]))

    def check(self, original: Tensor, values: Tensor) -> Soundness:
        """Against `original`, a matrix. `values` is what `values()` gave."""
        if self.kind not in _LAYOUTS:
            error = float((values - original).norm() / original.norm())
            cause = f"there is no rule for what {self.kind} may do to a weight"
            return Soundness(Verdict.INCONCLUSIVE, cause, error, error, values)
        grid = self._grid()
        # The codes were chosen before the scale was rounded to float16.
        peaks = grid.blocks(original.float()).abs().amax((1, 3))
        blur = peaks * (4 * FLOAT16.roundoff) + grid.codes.high * _SUBNORMAL
        return check_weight(
            original, Quantised(values, grid, per_element(blur, grid.block, values))
        )

    def _grid(self) -> Grid:
        """Each group's own scale and offset: unpack it with its codes at either end."""
        layout = _LAYOUTS[self.kind]
        codes = layout.codes
        blocks, ends = self.data.reshape(-1, self._block()[1]).clone(), []
        for byte in layout.ends:
            blocks[:, layout.span] = byte
            ends.append(Packed(self.kind, blocks).values().flatten()[:: layout.group].double())
        scale = (ends[1] - ends[0]) / (codes.high - codes.low)
        offset = None if layout.symmetric else (ends[0] - codes.low * scale).float()
        grid = Grid(codes, (1, layout.group), layout.symmetric, self.kind == "MXFP4")
        return dataclasses.replace(grid, scale=scale.float(), offset=offset)

    def _type(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType[self.kind]

    def _block(self) -> tuple[int, int]:
        """Its values, and its bytes."""
        return gguf.GGML_QUANT_SIZES[self._type()]
