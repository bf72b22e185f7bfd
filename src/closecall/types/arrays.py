"""Between NumPy arrays and tensors, in every dtype that both have."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from closecall.types.bits import as_bits
from closecall.types.errors import Error
from closecall.types.wording import dtype_name


def from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    """Shares memory where it can."""
    if not array.dtype.isnative or any(step < 0 or step % array.itemsize for step in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    dtype = vars(torch).get(array.dtype.name)
    if not isinstance(dtype, torch.dtype):
        raise Error(f"torch has no dtype {array.dtype.name}. Convert those values to another.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        if array.dtype.kind == "c" or array.dtype.isbuiltin == 1:
            return torch.from_numpy(np.require(array, requirements="A"))
        # ml_dtypes adds bfloat16 and the float8s to NumPy, under torch's names.
        return torch.from_numpy(np.require(array, None, "A").view(f"i{array.itemsize}")).view(dtype)


def to_numpy(tensor: Tensor) -> np.ndarray[Any, Any]:
    """Shares memory where it can. bfloat16 and the float8s need ml_dtypes to be imported."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    dtype = np.dtype(dtype_name(tensor.dtype))
    if dtype.isbuiltin == 1:
        return tensor.numpy()
    return as_bits(tensor).numpy().view(dtype)


def to_tensor(array: Any) -> Tensor:
    """A copy, so that the tensor has a storage of its own."""
    return from_numpy(np.array(array, order="C"))
