"""Changing the real inputs and weights of a run, to learn what kind of error a side makes."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from closecall.shadow import private
from closecall.shadow.call import widen
from closecall.shadow.perturbation import moved_by_value
from closecall.shadow.storage import distinct, laid_over, whole
from closecall.types.precision import FLOAT32, precision_of
from closecall.types.trace import InputPerturbation

# A few last places of a half-precision value. Wider types get a floor that also redraws the
# rounding of any half-precision step hidden inside.
_LAST_PLACES = 8
_FLOOR = 2.0**-7
# Gradients are linear in it, so a large move does no harm.
_COTANGENT_JITTER = 2.0**-4


def perturb_inputs(
    perturbation: InputPerturbation, inputs: Iterable[Tensor], weights: Iterable[Tensor]
) -> None:
    """In place. Every change depends on the value alone, so both sides get the same."""
    inputs, weights = _floats(inputs), _floats(weights)
    if perturbation.wider:
        _widen_in_place([*inputs, *weights])
    if perturbation.integers:
        for tensor in (*inputs, *(weights if perturbation.weights else ())):
            _rewrite(tensor, _small_integers(widen(tensor.detach())))
    if perturbation.jitter is not None:
        for tensor in inputs or (weights if perturbation.weights else ()):
            values = widen(tensor.detach())
            size = max(_LAST_PLACES * precision_of(tensor.dtype).roundoff, _FLOOR)
            moved = moved_by_value(values, size, perturbation.jitter)
            _rewrite(tensor, moved.where(values != values.round(), values))


def jittered_cotangent(cotangent: Tensor, perturbation: InputPerturbation | None) -> Tensor:
    """Left alone, its rounding would be the same in every run, and look like other maths."""
    if perturbation is None or perturbation.jitter is None or cotangent.is_complex():
        return cotangent
    return moved_by_value(cotangent.double(), _COTANGENT_JITTER, perturbation.jitter).float()


def _floats(tensors: Iterable[Tensor]) -> list[Tensor]:
    unique = {id(tensor): tensor for tensor in tensors}.values()
    return [
        t
        for t in unique
        if private.has_storage(t) and t.is_floating_point() and precision_of(t.dtype).rounds
    ]


def _widen_in_place(tensors: list[Tensor]) -> None:
    """Whole storages, because `to` would make a strided tensor contiguous and so hide its bugs."""
    storages: dict[object, UntypedStorage] = {}
    for tensor in tensors:
        key, dtype = (tensor.untyped_storage(), tensor.dtype), _wider(tensor.dtype)
        if key not in storages:
            storages[key] = whole(*key).to(dtype).untyped_storage()
        tensor.data = laid_over(storages[key], tensor, dtype)


def _wider(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if precision_of(dtype).roundoff > FLOAT32.roundoff else torch.float64


def _small_integers(values: Tensor) -> Tensor:
    """1 or 2 times a power of two near the tensor's own size, which leaves activations in range.

    Signs and whole numbers are kept, so that variances stay positive and masks stay masks.
    """
    unit = values.nan_to_num(0.0, 0.0, 0.0).abs().mean().log2().floor().exp2()
    doubled = moved_by_value(values, 0.5).abs() > values.abs()
    return (values.sign() * (1 + doubled) * unit).where(values != values.round(), values)


def _rewrite(tensor: Tensor, values: Tensor) -> None:
    part = distinct(tensor)
    target, new = tensor.detach()[part], values[part].to(tensor.device, tensor.dtype)
    target.copy_(new.where(new.isfinite(), target))
