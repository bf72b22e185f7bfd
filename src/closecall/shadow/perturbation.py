"""Deliberate noise in the shadow. It never touches the program's own random stream."""

import torch
from torch import Tensor

from closecall.shadow import families
from closecall.shadow.call import Call
from closecall.types.precision import FLOAT32, FLOAT64, is_float, precision_of
from closecall.types.trace import Perturbation

# Far above float64's own rounding, which settles exact ties at random, and far below float32's.
TIE_OFFSET = 1e-11
# A float32 constant is seldom one rounding away from its formula; a whole last place allows more.
CONSTANT_PRECISION = 2 * FLOAT32.roundoff
# An odd 64-bit multiplier that spreads neighbouring bit patterns apart.
_MIX = 0x2545F4914F6CDD1D
_MIX_STEP = 0x1B873593CC9E2


def moved_by_value(values: Tensor, size: float, seed: int = 0) -> Tensor:
    """A relative move that depends on the value alone: both sides get the same, and ties stay."""
    if values.dtype is not torch.float64:
        return values
    words = values.abs().view(torch.int64)
    return values * (
        1 + ((words ^ (words >> 29)) * (_MIX + seed * _MIX_STEP)).double() * (size / 2**63)
    )


def moved_off_ties(values: Tensor) -> Tensor:
    if values.is_complex():
        return values
    # Whole numbers are labels and masks, which must stay what they are.
    return torch.where(values == values.round(), values, moved_by_value(values, TIE_OFFSET))


class Perturber:
    def __init__(self, perturbation: Perturbation) -> None:
        self.perturbation = perturbation
        self._generators: dict[torch.device, torch.Generator] = {}
        signs = self._signs(torch.empty(len(perturbation.scalars), device="cpu")).tolist()
        self._scalars = {
            scalar: scalar * (1 + sign * CONSTANT_PRECISION)
            for scalar, sign in zip(sorted(perturbation.scalars), signs, strict=True)
        }

    def constant(self, exact: Tensor, dtype: torch.dtype) -> Tensor:
        """Half a last place either way. A constant is known to float32 precision at best."""
        size = max(precision_of(dtype).roundoff, CONSTANT_PRECISION)
        if exact.is_complex():
            return exact * (1 + size * self._signs(exact))
        half_place = torch.exp2(exact.abs().log2().floor()) * size
        rounded = (exact != exact.round()) | (half_place >= 0.5)
        return exact + (half_place * self._signs(exact)).where(rounded & exact.isfinite(), 0)

    def scalar(self, number: float) -> float:
        return float(self._scalars.get(number, number))

    def scalars(self, wide: Call) -> Call:
        scalars = {
            name: self._scalars[value]
            for name, value in wide.named.items()
            if isinstance(value, float) and value in self._scalars
        }
        return wide.replace(**scalars) if scalars else wide

    def operands(self, wide: Call, dtype: torch.dtype, live: bool) -> Call:
        """What an op does inside is out of reach; a stable one is exact for nearby operands."""
        size = 0.0
        if self.perturbation.rounding and wide.plan.family in families.SUMS:
            size = self.perturbation.rounding * precision_of(self._dtype(dtype, live)).roundoff / 2
        elif self.perturbation.float64 and not wide.plan.pointwise:
            size = 2 * FLOAT64.roundoff
        if not size:
            return wide
        written = wide.written()

        def jitter(operand: Tensor) -> Tensor:
            keep = not is_float(operand) or any(operand is tensor for tensor in written)
            return operand if keep else self._scaled(operand, size)

        return wide.map(jitter)

    def result(self, exact: Tensor, dtype: torch.dtype, live: bool) -> Tensor:
        dtype = self._dtype(dtype, live)
        if self.perturbation.float64 or (
            self.perturbation.rounding and precision_of(dtype).roundoff == FLOAT64.roundoff
        ):
            return self._scaled(exact, 2 * FLOAT64.roundoff * (self.perturbation.rounding or 1))
        strength = self.perturbation.rounding or (self.perturbation.tables and not live)
        if not strength or exact.is_complex() != dtype.is_complex:
            return exact
        # Scaling the true rounding step leaves masks, counts and zeros exact, as they really are.
        step = (exact.to(dtype).to(exact.dtype) - exact).nan_to_num(0.0, 0.0, 0.0)
        return exact + step * self._normal(exact) * strength

    def unshadowed(self, exact: Tensor, relative_error: float) -> Tensor:
        finite = exact.nan_to_num(0.0, 0.0, 0.0).abs()
        size = (finite + finite.flatten().median()) if finite.numel() else finite
        return exact + size * relative_error * self._normal(exact)

    def _dtype(self, dtype: torch.dtype, live: bool) -> torch.dtype:
        # Position tables and masks are not expected to follow a model into a narrower dtype.
        if live and self.perturbation.as_if and self.perturbation.as_if[0] == precision_of(dtype):
            stand_in: torch.dtype = getattr(torch, self.perturbation.as_if[1].name)
            return stand_in
        return dtype

    def _scaled(self, exact: Tensor, size: float) -> Tensor:
        return (exact * self._normal(exact)).mul_(size).nan_to_num_(0.0, 0.0, 0.0).add_(exact)

    def _signs(self, like: Tensor) -> Tensor:
        return self._normal(like).sign()

    def _normal(self, like: Tensor) -> Tensor:
        if like.device not in self._generators:
            self._generators[like.device] = torch.Generator(like.device).manual_seed(
                self.perturbation.seed
            )
        generator = self._generators[like.device]
        draw = torch.randn(like.shape, generator=generator, device=like.device, dtype=torch.float32)
        return draw.double()
