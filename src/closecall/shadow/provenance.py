"""A tensor that no watched op made: is it a constant, or the result of code out of sight?

A constant is its own exact value. A result of another thread, an extension or another runtime is
not, and taking it for one would promise a sharpness that the comparison does not have.

| The tensor | It is a constant |
|---|---|
| existed before the call | always |
| was made by `torch.tensor`, `from_numpy` or `torch.load` | until the program has read data out |
| appeared in any other way | never |
"""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor, UntypedStorage

from closecall.shadow import private
from closecall.types.precision import is_float

_FROM_PYTHON = "code outside torch"
_FROM_NOWHERE = "code in another thread or an extension"
# A typed list, such as the mean of each colour, is short and has few digits.
_LITERAL_ELEMENTS, _LITERAL_DIGITS = 64, 5

# Storages that were alive at some time outside a run, so that no later run can have made them.
_EXISTING: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def note_existing(tensors: Iterable[Tensor]) -> None:
    stored = (private.numbers_of(t) for t in tensors if private.has_numbers(t))
    _EXISTING.update(tensor.untyped_storage() for tensor in stored)


class Suspicion(IntEnum):
    """An extension can read its inputs unnoticed. What a whole run did can still give it away."""

    NONE = 0
    # An input is an array, or no op reads it: data may have left torch before the first op.
    INPUTS_READ = 1
    # No output follows from an input, so even a tensor that existed may be a runtime's buffer.
    OUTPUTS_UNEXPLAINED = 2


@dataclass(frozen=True)
class Prior:
    """What is known before a run."""

    # Copies of the NumPy arrays that the side holds or is given.
    arrays: Sequence[Tensor] = ()
    suspicion: Suspicion = Suspicion.NONE
    # Whether the run can be made again once a tensor of unknown age turns out to have existed.
    # If not, such a tensor is given the benefit of the doubt.
    repeatable: bool = False


class Provenance:
    def __init__(self, prior: Prior) -> None:
        # Whether a constant was accepted only because no data had been read out.
        self.took_on_trust = False
        # Whether it accepted any constant, and whether Python has taken a float from a tensor.
        self.has_constants = self.read_a_float = False
        self.data_was_read = prior.suspicion >= Suspicion.INPUTS_READ
        self._prior = prior
        self._from_python: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._declared: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._undated: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def declare_constant(self, tensor: Tensor) -> None:
        self._declared.add(tensor.untyped_storage())

    def made_from_python(self, tensor: Tensor) -> None:
        self._from_python.add(tensor.untyped_storage())

    def is_declared(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._declared

    def maker_of(self, tensor: Tensor, *, floats_left: bool) -> str | None:
        """What made a tensor that is read for the first time; None for a constant.

        `floats_left` says that floats have gone to NumPy or to a list, and may be coming back.
        """
        maker = self._maker_of(tensor, floats_left)
        self.has_constants |= maker is None
        return maker

    def learn_from_survivors(self) -> bool:
        """Call this after the run. Returns whether a second run might find more constants."""
        survivors = set(self._undated)
        _EXISTING.update(survivors)
        return bool(survivors)

    def _maker_of(self, tensor: Tensor, floats_left: bool) -> str | None:
        storage, prior = tensor.untyped_storage(), self._prior
        from_python = storage in self._from_python
        if prior.suspicion is Suspicion.OUTPUTS_UNEXPLAINED:
            return _FROM_PYTHON if from_python else _FROM_NOWHERE
        if storage in _EXISTING or not tensor.numel():
            return None
        if not from_python:
            # Torch makes a wrapped Python number, and autograd's zeros, without an op.
            is_number = not tensor.ndim and tensor.element_size() >= 8 and not tensor.requires_grad
            if not floats_left and (is_number or not prior.repeatable or _is_zero(tensor)):
                return None
            self._undated.add(storage)
            return None if self._is_known_array(tensor) else _FROM_NOWHERE
        if not floats_left and _has_no_rounding(tensor):
            return None
        if floats_left or self.data_was_read:
            return None if self._is_known_array(tensor) else _FROM_PYTHON
        self.took_on_trust = True
        return None

    def _is_known_array(self, tensor: Tensor) -> bool:
        alike = (array for array in self._prior.arrays if array.numel() == tensor.numel())
        return any(array.to(tensor).flatten().equal(tensor.flatten()) for array in alike)


def _is_zero(tensor: Tensor) -> bool:
    return not tensor.detach().ne(0).any()


def _has_no_rounding(tensor: Tensor) -> bool:
    """Indices, masks, single numbers and typed lists. Programs make these from lengths and ids."""
    if not is_float(tensor) or tensor.numel() == 1:
        return True
    if tensor.is_complex():
        return False
    values = tensor.detach().cpu().double()
    if values.equal(values.round()):
        return True
    # Every half-precision number has few digits.
    if tensor.numel() > _LITERAL_ELEMENTS or tensor.element_size() < 4:
        return False
    typed = [float(f"{value:.{_LITERAL_DIGITS}g}") for value in values.flatten().tolist()]
    return torch.tensor(typed, dtype=tensor.dtype, device="cpu").double().equal(values.flatten())
