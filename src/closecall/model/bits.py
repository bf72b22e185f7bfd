"""Bit-for-bit equality of tensors, and the size of block in which large ones are read."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# Float64 temporaries of this many elements stay in one core's cache.
CACHED_ELEMENTS = 2**16
# An accelerator wants few, large launches instead.
_LAUNCHED_ELEMENTS = 2**24


def block_length(tensor: Tensor) -> int:
    """How many elements to work on at a time, in place of full-size temporaries."""
    import torch

    return CACHED_ELEMENTS * torch.get_num_threads() if tensor.is_cpu else _LAUNCHED_ELEMENTS


def as_bits(tensor: Tensor) -> Tensor:
    """As integers, NaN equals itself and zero does not equal minus zero."""
    import torch

    values = tensor.detach().resolve_conj().resolve_neg()
    real = torch.view_as_real(values) if values.is_complex() else values
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return real.view(integers[real.element_size()])


def same_bits(first: Tensor, second: Tensor) -> bool:
    import torch

    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    ours, theirs = as_bits(first), as_bits(second).to(first.device)
    plain = (type(t) is torch.Tensor and t.is_contiguous() for t in (ours, theirs))
    if ours.is_cpu and all(plain):
        # `torch.equal` does not use vector instructions on a CPU.
        mine, its = (tensor.numpy(force=True).ravel() for tensor in (ours, theirs))
        step = 8 * CACHED_ELEMENTS
        return all(
            (mine[i : i + step] == its[i : i + step]).all() for i in range(0, len(mine), step)
        )
    return ours.equal(theirs)
