"""The ops of torch.ao that stand between its quantised modules, and their float forms."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from closecall.backends.quantised.float_modules import dequantised
from closecall.backends.quantised.model import Call, Layer, Visit
from closecall.quantisation.libraries.torch_ao import static_grid

# By name, without the scale and the zero point that follow these arguments.
_FLOAT_FORMS: dict[str, tuple[int, Callable[..., Tensor]]] = {
    "quantize_per_tensor": (1, lambda input: input),
    "add": (2, torch.add),
    "add_relu": (2, lambda first, second: (first + second).relu()),
    "mul": (2, torch.mul),
    "matmul": (2, torch.matmul),
    "cat": (2, torch.cat),
    "hardswish": (1, functional.hardswish),
}


class QuantisedOps(TorchFunctionMode):
    """Shows each such op to `visit`. With `in_floats`, it also runs the float form in its place."""

    def __init__(self, visit: Visit | None, *, in_floats: bool, inside: Callable[[], bool]) -> None:
        """`inside` says whether a quantised module is running, whose ops are its own affair."""
        super().__init__()
        self._visit, self._in_floats, self._inside = visit, in_floats, inside
        self._layers = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if self._in_floats and name == "dequantize":
            return args[0]
        quantises = func is torch.quantize_per_tensor or str(func).startswith("quantized.")
        if not (quantises and name in _FLOAT_FORMS) or self._inside():
            return func(*args, **kwargs)
        count, float_form = _FLOAT_FORMS[name]
        given = (*args, *kwargs.values())
        if len(given) < count + 2:
            return func(*args, **kwargs)
        exact = float_form(*map(dequantised, given[:count]))
        returned = exact if self._in_floats else func(*args, **kwargs)
        if self._visit is None:
            return returned
        self._layers += 1
        grid = static_grid(float(given[count]), int(given[count + 1]), *given[count + 2 :])
        layer = Layer(name=f"quantised op {self._layers} ({name})", outputs=grid)
        # The operands are quantised already, so the step starts from their exact result.
        call = Call(layer, exact.detach(), dequantised(returned), lambda input, _: input)
        replaced = self._visit(call)
        return replaced if self._in_floats and replaced is not None else returned
