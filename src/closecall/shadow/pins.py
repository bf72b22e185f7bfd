"""Finding the elements on which a float result jumped between the real run and the shadow."""

import torch
from torch import Tensor

from closecall.shadow import families, rules
from closecall.shadow.call import Call, widen
from closecall.shadow.perturbation import TIE_OFFSET, moved_by_value
from closecall.types.bits import blocks_of, same_bits
from closecall.types.precision import is_float, precision_of

# Less than the perturbation that is meant to settle the ties that this finds.
_TIE_WIDTH = TIE_OFFSET / 100
# A kernel rounds an operand a few times before it decides on it, as from grid to pixel.
_INNER_ROUNDINGS = 4


def crossed_kinks(before: Call, wide: Call) -> tuple[str, Tensor] | None:
    """The operand that has limits, and where its two values lie on different sides of one."""
    name, named_limits = families.KINKS[before.plan.family]
    real, exact = before[name], wide[name]
    if not is_float(real):
        return None
    limits = [
        (-before[limit[1:]] if limit.startswith("-") else before[limit])
        if isinstance(limit, str)
        else limit
        for limit in named_limits
    ]

    def sides(values: Tensor, limit: float) -> Tensor:
        return (values.double() - limit if limit else values).sign().float()

    blocks = blocks_of(real.to(exact.device), exact)
    if all(same_bits(*(sides(b, limit) for b in both)) for both in blocks for limit in limits):
        return None
    flipped = torch.zeros_like(exact, dtype=torch.bool)
    for limit in limits:
        flipped |= sides(real.to(exact.device), limit) != sides(exact, limit)
    return name, flipped & ~exact.isnan()


def wrapped(wide: Call, real: Tensor, exact: Tensor) -> Tensor:
    period = families.SAWTEETH[wide.plan.family]
    return (real - exact).abs() > abs(wide[period] if period else 1) / 2


class Bends:
    """For ops that decide inside: the op on either side of its exact operands, just beyond where
    the real ones lie. A smooth op is straight over so short a stretch."""

    def __init__(self, before: Call, wide: Call) -> None:
        def beside(direction: int) -> list[Tensor]:
            reals = iter(before.tensors())

            def move(exact: Tensor) -> Tensor:
                real = next(reals)
                # The multilabel margin loss keeps flags in a float tensor.
                if not is_float(real) or exact is wide["is_target"]:
                    return exact.clone()
                error = (widen(real) - exact).nan_to_num(0.0, 0.0, 0.0)
                size = exact.abs().nan_to_num(0.0, 0.0, 0.0)
                reach = (size + size.mean()) * _INNER_ROUNDINGS * precision_of(real.dtype).roundoff
                return exact + direction * (error + reach * error.sgn().where(error != 0, 1))

            return _outputs(wide.map(move), before)

        self._up, self._down = beside(1), beside(-1)

    def jumped(self, index: int, real: Tensor, exact: Tensor) -> Tensor:
        """Where the real result is off by about as much as the op bends."""
        bend = (self._up[index] + self._down[index] - 2 * exact).abs()
        error = (widen(real) - exact).abs()
        visible = error > _INNER_ROUNDINGS * precision_of(real.dtype).roundoff * exact.abs()
        return visible & (error > bend / 4) & (error < bend * 2)


def sign_of_real(call: Call, outputs: list[Tensor], exacts: list[Tensor | None]) -> Tensor | None:
    """A singular vector or eigenvector may have any sign. The factors that give the real one's."""
    index, _ = families.FREE_SIGNS[call.plan.family]
    exact = exacts[index]
    if exact is None or not exact.numel():
        return None
    overlap = (exact.conj() * widen(outputs[index])).sum(-2, keepdim=True)
    return overlap.sgn().where(overlap != 0, 1)


def sits_on_a_tie(call: Call, wide: Call) -> bool:
    """Whether moving the values that float64 had to round makes the result jump."""
    moves = {id(t): _tiny_move(t) for t in wide.tensors() if t.dtype is torch.float64}
    if not any(map(Tensor.any, moves.values())):
        return False

    def result(direction: int) -> list[Tensor]:
        def move(operand: Tensor) -> Tensor:
            found = moves.get(id(operand))
            return operand.clone() if found is None else operand.add(found, alpha=direction)

        return _outputs(wide.map(move), call)

    def alike(up: Tensor, down: Tensor) -> bool:
        close = up.shape == down.shape and is_float(up)
        return same_bits(up, down) or (close and torch.allclose(up, down, 1e-7, equal_nan=True))

    return not all(map(alike, result(1), result(-1)))


def _tiny_move(values: Tensor) -> Tensor:
    move = torch.empty_like(values)
    for part, block in blocks_of(move, values):
        rounded = block.float().double().sub_(block).sign_().abs_()
        torch.sub(moved_by_value(block, _TIE_WIDTH), block, out=part).mul_(rounded).nan_to_num_(0)
    return move


def _outputs(wide: Call, call: Call) -> list[Tensor]:
    return wide.outputs(rules.evaluate(wide, call))
