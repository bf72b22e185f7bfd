"""Random ops. The shadow takes the real run's draws and never advances a generator."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from closecall.shadow import families
from closecall.shadow.call import Call, is_float, tensors_in, widen


def draws(call: Call) -> bool:
    """Attention, dropout and recurrent kernels are tagged as random even with dropout off."""
    if not call.plan.seeded:
        return False
    switched_off = call["train"] is False or call["training"] is False
    return not (switched_off or call["dropout_p"] == 0 or call["dropout"] == 0)


class Draw:
    """Made before the real op runs, so that its draws can be repeated."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._get, self._set = _generator_state(call)
        self._before = self._get() if call.plan.family in ("normal", "uniform") else None

    def exact(self, wide: Call, returned: Any) -> list[Tensor | None] | None:
        """The exact value of each output, or None where the draws cannot be told from the maths."""
        call, family = self._call, self._call.plan.family
        outputs = call.outputs(returned)
        if family == "normal":
            return [wide["mean"] + wide["std"] * self._again(outputs[0], Tensor.normal_)]
        if family == "uniform":
            low, high = wide["from"], wide["to"]
            return [low + (high - low) * self._again(outputs[0], Tensor.uniform_)]
        if family == "native_dropout":
            scale = 1 / (1 - call["p"]) if call["p"] < 1 else 0.0
            return [wide["input"] * widen(outputs[1]) * scale, None]
        if family == "rrelu_with_noise":
            slopes = widen(call["noise"])
            return [wide["self"] * slopes, slopes]
        if family in families.DISCRETE_DRAWS or not any(map(is_float, call.operands())):
            return [widen(output) for output in outputs]
        return None

    def _again(self, like: Tensor, fill: Callable[..., Tensor]) -> Tensor:
        """The standard variates behind a scaled draw."""
        after = self._get()
        self._set(self._before)
        try:
            blank = torch.empty_strided(
                like.shape, like.stride(), dtype=like.dtype, device=like.device
            )
            return widen(fill(blank, generator=self._call["generator"]))
        finally:
            self._set(after)


def _generator_state(call: Call) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    if generator := call["generator"]:
        return generator.get_state, generator.set_state
    first = next(tensors_in(call.args), None)
    device = first.device if first is not None else call["device"] or torch.device("cpu")
    if device.type == "cpu":
        return torch.get_rng_state, torch.set_rng_state
    backend = torch.get_device_module(device)
    return (
        functools.partial(backend.get_rng_state, device),
        functools.partial(backend.set_rng_state, device=device),
    )
