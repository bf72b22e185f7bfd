"""What the verdict needs from a quantised model, be it a torch module or a file."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from closecall.quantisation.grid import Grid, Quantised
from closecall.types.precision import Precision


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    """One quantised step. It may quantise its weight, its input, its output, or several."""

    name: str
    # The weight's name in the model's state. It is dequantised on demand, as all would not fit.
    weight_name: str | None = None
    weight: Callable[[], Quantised] | None = None
    # Over a matrix with a row for each token.
    inputs: Grid | None = None
    outputs: Grid | None = None
    # What it computes in, if that is coarser than its input and its output.
    precision: Precision | None = None


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a layer, in floats."""

    layer: Layer
    input: Tensor
    output: Tensor
    # The same step without quantisation, on any input and weight.
    in_floats: Callable[[Tensor, Tensor | None], Tensor]


# It is shown each call. What it returns replaces the output, in a run of the float form.
Visit = Callable[[Call], Tensor | None]


class QuantisedModel(Protocol):
    @property
    def layers(self) -> list[Layer]: ...

    def floats(self) -> Mapping[str, Tensor]:
        """The state that is not quantised, such as norms and biases."""

    def float_form(self, tensors: Mapping[str, Tensor]) -> AbstractContextManager[object]:
        """The same code without quantisation, as a side. `tensors` has at least every weight."""

    def run(
        self,
        visit: Visit,
        names: tuple[str, ...] | None,
        tensors: Mapping[str, Tensor] | None = None,
        loss: Callable[[Mapping[str, Tensor]], Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """The outputs, under the other side's `names`; with `tensors`, those of the float form.

        If the model can, it differentiates `loss`.
        """
