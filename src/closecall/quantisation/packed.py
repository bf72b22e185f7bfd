"""From the codes, scales and zero points that files hold to a quantised weight."""

import torch
from torch import Tensor

from closecall.quantisation.codes import Codes
from closecall.quantisation.grid import Block, Grid, Quantised, as_matrix, per_element


def unpacked(words: Tensor, bits: int) -> Tensor:
    """The unsigned numbers in each integer of the last axis, the lowest bits first."""
    shifts = torch.arange(0, 8 * words.element_size(), bits, dtype=words.dtype, device=words.device)
    numbers: Tensor = (words[..., None] >> shifts) & (2**bits - 1)
    return numbers.flatten(-2).float()


def from_codes(
    codes: Codes, block: Block, held: Tensor, scale: Tensor, zero: Tensor, dtype: torch.dtype
) -> Quantised:
    """`(held - zero) * scale`, with a scale and a zero for each block or for each element."""
    matrix = as_matrix(held)
    scale, zero = (as_matrix(t) if t.shape == held.shape else t.float() for t in (scale, zero))
    if scale.shape != zero.shape:
        scale, zero = (per_element(t, block, matrix).expand_as(matrix) for t in (scale, zero))
    values = (matrix - per_element(zero, block, matrix)) * per_element(scale, block, matrix)
    offset = -zero * scale if zero.any() else None
    grid = Grid(codes, block, offset is None, scale=scale, offset=offset)
    return Quantised(values.view(held.shape).to(dtype), grid)
