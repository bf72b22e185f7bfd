"""The audit of one kernel: the op alone, on its real inputs, against float64."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from closecall.shadow import families, rules
from closecall.shadow.call import Call, widen
from closecall.types.precision import is_float, precision_of

# No rounding of a handful of terms costs this share of the result: it is 8 roundoffs of bfloat16.
_GROSS_ERROR = 1 / 32
# An op within this many roundoffs of its terms has only rounded, and needs no probe.
_SOUND_KERNEL = 4
# Sums of this many ones are exact in every float format.
_PROBE_TERMS = 64


class KernelCheck(NamedTuple):
    # RMS error in roundoffs of the terms summed, so a sum that merely cancels scores about 1.
    error: float = 0.0
    wrong: bool = False


def frozen(call: Call) -> Call:
    """The call with copies of what it writes to, so that it can be repeated."""
    written = call.written()
    return call.map(lambda t: t.clone() if any(t is other for other in written) else t)


def check_kernel(before: Call, returned: Any, outputs: list[Tensor]) -> list[KernelCheck]:
    generator = torch.Generator().manual_seed(0)
    size = max((precision_of(tensor.dtype).roundoff for tensor in outputs), default=0.0)

    def rounded_again(operand: Tensor) -> Tensor:
        if not is_float(operand):
            return widen(operand).clone()
        signs = torch.randint(2, operand.shape, generator=generator, device="cpu") * 2 - 1
        wide = widen(operand)
        return wide + wide * signs.to(wide.device) * size

    try:
        exacts, moved = (_in_float64(before, returned, way) for way in (_wide_copy, rounded_again))
    except RuntimeError:
        # Operands that were moved, even by a last place, can leave an op's domain.
        return [KernelCheck()] * len(outputs)
    checks = []
    for index, (real, exact, other) in enumerate(zip(outputs, exacts, moved, strict=False)):
        if (
            exact is None
            or other is None
            or not precision_of(real.dtype).rounds
            or not real.shape == exact.shape == other.shape
        ):
            checks.append(KernelCheck())
            continue
        error = _norm(widen(real) - exact, exact)
        terms = (
            _norm(other - exact, exact) + _norm(exact, exact) * precision_of(real.dtype).roundoff
        )
        score = error / terms if terms else float("inf") if error else 0.0
        checks.append(KernelCheck(score, score > _SOUND_KERNEL and _fails_probe(before, index)))
    return checks


def tf32_switch(call: Call) -> str | None:
    """The backend that lets this call use TF32, if one does."""
    backend = families.TF32_SWITCHES[call.plan.family]
    if not any(t.is_cuda and t.dtype is torch.float32 for t in call.tensors()):
        return None
    owner = operator.attrgetter(backend)(torch.backends)
    try:
        allowed = owner.allow_tf32
    except RuntimeError:
        # The program has used the newer switches, which cuDNN has for each kind of op.
        if backend == "cudnn":
            owner = owner.rnn if "rnn" in call.plan.family else owner.conv
        allowed = owner.fp32_precision == "tf32"
    return backend if allowed else None


def _fails_probe(before: Call, index: int) -> bool:
    """Lost digits vanish on inputs that leave nothing to round; a wrong kernel stays wrong."""
    if before.plan.pointwise:
        return _is_far_off(before, index)

    def thinned(chosen: Tensor) -> Call:
        return before.map(lambda operand: _few_ones(operand) if operand is chosen else operand)

    # Any operand may hold the terms of a long sum: the first of a product, the last of a scatter.
    floats = [operand for operand in before.operands() if is_float(operand)]
    return all(_is_far_off(thinned(chosen), index) for chosen in (*floats[:1], *floats[1:][-1:]))


def _is_far_off(before: Call, index: int) -> bool:
    probe = frozen(before)
    try:
        returned = probe.run()
        real, exact = (
            probe.outputs(returned)[index],
            _in_float64(before, returned, _wide_copy)[index],
        )
    except RuntimeError:
        return False
    if exact is None or exact.shape != real.shape:
        return False
    # Overflow is a loss of range, not other maths.
    error = _norm((widen(real) - exact).where(widen(real).isfinite(), 0), exact)
    return error > _GROSS_ERROR * _norm(exact, exact)


def _few_ones(like: Tensor) -> Tensor:
    flat = torch.zeros(like.numel(), dtype=like.dtype, device=like.device)
    flat[:: like.numel() // _PROBE_TERMS + 1] = 1
    return torch.empty_like(like).copy_(flat.view(like.shape))


def _wide_copy(operand: Tensor) -> Tensor:
    return widen(operand) if is_float(operand) else widen(operand).clone()


def _in_float64(
    call: Call, returned: Any, exact: Callable[[Tensor], Tensor]
) -> list[Tensor | None]:
    wide = call.widened(exact)
    return rules.aligned(call, returned, wide, rules.evaluate(wide, call))


def _norm(values: Tensor, exact: Tensor) -> float:
    kept = values.abs().where(exact.isfinite(), 0)
    return float(kept.nan_to_num(float("inf"), float("inf")).norm())
