"""What the verdict needs from a quantised model, be it a torch module or a file."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from closecall.quantisation.grid import Grid, Quantised
from closecall.types.coverage import Gap
from closecall.types.precision import Precision
from closecall.types.trace import Kind, Trace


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
Loss = Callable[[Mapping[str, Tensor]], Tensor]


class QuantisedModel(Protocol):
    """Outputs are returned under the other side's `names`, and `tensors` has every weight."""

    @property
    def layers(self) -> list[Layer]: ...

    @property
    def gaps(self) -> list[Gap]:
        """What its layers leave unchecked. It is complete after `run`."""

    @property
    def unread(self) -> Gap | None:
        """Set if some of its quantisation cannot be taken out, so that it has no float form."""

    @property
    def stored_format(self) -> object:
        """For a file, which can be judged as it is: equal for two files of one format."""

    def floats(self) -> Mapping[str, Tensor]:
        """The state that is not quantised, such as norms and biases."""

    def keeps_norm(self, prefix: str) -> bool:
        """Whether the reference's BatchNorm of this name may still be there, and not folded."""

    def float_form(self, tensors: Mapping[str, Tensor]) -> AbstractContextManager[object]:
        """The same code without quantisation, as a side."""

    def run(self, visit: Visit, names: tuple[str, ...] | None) -> dict[str, Tensor]:
        """The model as the user gave it."""

    def run_in_floats(
        self,
        visit: Visit,
        names: tuple[str, ...],
        tensors: Mapping[str, Tensor],
        loss: Loss | None = None,
    ) -> dict[str, Tensor]:
        """The float form. If it can, it differentiates `loss`."""


def outputs_of(trace: Trace) -> dict[str, Tensor]:
    return {key.name: found.real for key, found in trace.results.items() if key.kind is Kind.OUTPUT}
