"""Bit-for-bit equality of tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def as_bits(tensor: Tensor) -> Tensor:
    """As integers, NaN equals itself and zero does not equal minus zero."""
    import torch

    values = tensor.detach().resolve_conj().resolve_neg()
    real = torch.view_as_real(values) if values.is_complex() else values
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return real.view(integers[real.element_size()])


def same_bits(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return as_bits(first).equal(as_bits(second).to(first.device))
