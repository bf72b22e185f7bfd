"""What a library's file says about one quantised module."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from closecall.quantisation.grid import Grid, Quantised
from closecall.types.precision import Precision

# From the module, which by then holds a float `weight` and `bias`, and its input.
Forward = Callable[[Any, Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class Found:
    """`weight`, `inputs`, `outputs` and `precision` are as in `Layer`."""

    weight: Callable[[], Quantised] | None = None
    attribute: str = "weight"
    inputs: Grid | None = None
    outputs: Grid | None = None
    precision: Precision | None = None
    # Needed unless the module's own forward works with a float weight.
    forward: Forward | None = None
    # With `forward`: the float tensors that it reads besides the quantised weight.
    floats: Callable[[], Mapping[str, Tensor | None]] = dict


def linear(module: Any, input: Tensor) -> Tensor:
    return functional.linear(input, module.weight, module.bias)


def convolution(module: Any, input: Tensor) -> Tensor:
    kind = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}[module.weight.ndim]
    if not hasattr(module, "_reversed_padding_repeated_twice"):
        module._reversed_padding_repeated_twice = [p for p in module.padding[::-1] for _ in "lr"]
    output: Tensor = kind._conv_forward(module, input, module.weight, module.bias)
    return output


def embedding(module: Any, input: Tensor) -> Tensor:
    return functional.embedding(input, module.weight)


def comes_from(value: object, package: str) -> bool:
    """Whether its class, or a base of it, is that package's."""
    return any(f"{kind.__module__}.".startswith(f"{package}.") for kind in type(value).__mro__)
