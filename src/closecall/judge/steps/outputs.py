"""For a candidate that shows only some results: the reference's whole program is one step."""

from collections.abc import Mapping

from torch import Tensor

from closecall.judge.asks import Inquiry
from closecall.judge.steps.measuring import Measured, Reference, measure
from closecall.judge.steps.plan import Layout
from closecall.types.steps import Forcing, Rounding
from closecall.types.trace import Kind, RunRequest, Side, Trace

_FORWARD = RunRequest(backward=False)


def measure_outputs(
    side: Side, outputs: Mapping[str, Tensor], rounding: Rounding
) -> Inquiry[list[Measured]]:
    """`outputs` are the candidate's, under the names that `side`, the reference, gives its own."""
    layout = Layout((), (), {name: (own, None) for name, own in outputs.items()}, rounding.least)
    return (yield from measure(Reference(side, _FORWARD, {}, rounding), layout, layout.steps([])))


def control_outputs(side: Side, rounding: Rounding) -> Inquiry[dict[str, Tensor]]:
    """What that much rounding makes of the reference's results."""
    # With a seed of 0, a float32 control would only repeat a plain run.
    forcing = Forcing(seed=1, rounding=rounding)
    return outputs_of((yield from Reference(side, _FORWARD, {}).run(forcing, "control")))


def outputs_of(trace: Trace) -> dict[str, Tensor]:
    return {k.name: own.real.cpu() for k, own in trace.results.items() if k.kind is Kind.OUTPUT}
