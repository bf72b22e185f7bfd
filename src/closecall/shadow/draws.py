"""Random ops. The shadow takes the real run's draws and never advances a generator."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from closecall.shadow import families
from closecall.shadow.call import Call, widen
from closecall.types.precision import is_float

# Family -> how to draw its standard variates, and its value in terms of them.
_SCALED: dict[str, tuple[Callable[..., Tensor], Callable[[Call, Tensor], Any]]] = {
    "normal": (Tensor.normal_, lambda call, z: call["mean"] + call["std"] * z),
    "cauchy": (Tensor.cauchy_, lambda call, z: call["median"] + call["sigma"] * z),
    "exponential": (Tensor.exponential_, lambda call, z: z / call["lambd"]),
    "uniform": (Tensor.uniform_, lambda call, z: call["from"] + (call["to"] - call["from"]) * z),
}


def draws(call: Call) -> bool:
    """Attention, dropout and recurrent kernels are tagged as random even with dropout off."""
    if not call.plan.seeded:
        return False
    switched_off = call["train"] is False or call["training"] is False
    return not (switched_off or call["dropout_p"] == 0 or call["dropout"] == 0)


@contextlib.contextmanager
def stream_kept(call: Call) -> Iterator[None]:
    get, put = _generator_state(call)
    state = get()
    try:
        yield
    finally:
        put(state)


class Draw:
    """Made before the real op runs, so that its draws can be repeated."""

    def __init__(self, call: Call, choose: Callable[[Tensor, Tensor], None]) -> None:
        self._call, self._choose = call, choose
        family, has_odds = call.plan.family, any(map(is_float, call.operands()))
        self._picks = family in families.DISCRETE_DRAWS and has_odds and not call.written()
        self._before = _generator_state(call)[0]() if family in _SCALED or self._picks else None

    def exact(self, wide: Call, returned: Any) -> list[Tensor | None] | None:
        """The exact value of each output, or None where the draws cannot be told from the maths."""
        call, family = self._call, self._call.plan.family
        outputs = call.outputs(returned)
        if family in _SCALED:
            return [self._scaled(wide, outputs[0])]
        if family in ("native_dropout", "_fused_dropout"):
            kept = call["p"] if family == "_fused_dropout" else 1 - call["p"]
            return [wide.args[0] * widen(outputs[1]) * (1 / kept if kept else 0.0), None]
        if family == "rrelu_with_noise":
            slopes = widen(call["noise"])
            return [wide["self"] * slopes, slopes]
        if self._picks:
            self._choose(outputs[0], self._picked(wide))
        if family in families.DISCRETE_DRAWS or not any(map(is_float, call.operands())):
            return [widen(output) for output in outputs]
        return None

    def _picked(self, wide: Call) -> Tensor:
        """The same draws against the exact odds: a pick can be a near-tie too."""
        call = self._call
        odds = {
            name: wide[name].to(value.device, value.dtype)
            for name, value in call.named.items()
            if isinstance(value, Tensor) and is_float(value)
        }
        with stream_kept(call):
            _generator_state(call)[1](self._before)
            return widen(call.replace(**odds).run())

    def _scaled(self, wide: Call, real: Tensor) -> Tensor:
        call, family = self._call, self._call.plan.family
        fill, value = _SCALED[family]
        blank = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=real.device)
        with stream_kept(call):
            _generator_state(call)[1](self._before)
            standard = fill(blank, generator=call["generator"])
        exact: Tensor = value(wide, widen(standard))
        if family != "uniform" or real.is_complex():
            return exact
        # A draw that rounds up to the upper limit becomes the lower one.
        wrapped = (exact - widen(real)).abs() > (call["to"] - call["from"]) / 2
        return widen(real).where(wrapped, exact)


def _generator_state(call: Call) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    if isinstance(generator := call["generator"], torch.Generator):
        return generator.get_state, generator.set_state
    first = next(iter(call.tensors()), None)
    device = first.device if first is not None else call["device"] or torch.device("cpu")
    if device.type == "cpu":
        return torch.get_rng_state, torch.set_rng_state
    backend = torch.get_device_module(device)
    return (
        functools.partial(backend.get_rng_state, device),
        functools.partial(backend.set_rng_state, device=device),
    )
