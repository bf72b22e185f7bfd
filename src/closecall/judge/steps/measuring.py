"""Each step's real result, against what the reference makes of the same real input in float64."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from closecall.judge.accuracy import IMPRECISE, RMS_OF_ROUNDING, WITHIN_NOISE
from closecall.judge.asks import Ask, Inquiry
from closecall.judge.steps.plan import Layout, Step
from closecall.measure import sizes
from closecall.types.precision import BFLOAT16, FLOAT16, Precision, is_float
from closecall.types.steps import Forcing, Rounding, Substitute
from closecall.types.trace import Key, Kind, RunRequest, Side, Trace

# One control's error in fewer elements than this can be small by luck. Then more are run.
_FEW_ELEMENTS, _MORE_CONTROLS = 1024, 4
# A control rounds everything. Half precision in part of a step, such as its weights, leaves at
# least the first share of the control's error, and usually the second.
_PART_OF_THE_NOISE, _USUAL_SHARE = 1 / 8, 1 / 2
# Rounding has no pattern. A factor or a shift that explains this share of an error is no rounding.
_PATTERN = 0.5


@dataclass(frozen=True, eq=False)
class Measured:
    step: Step
    exact: Tensor
    noise: Tensor
    # Relative to the step's result: its error, and the smallest one that would have been seen.
    error: float
    limit: float
    # The error over what is allowed, overall or in the worst row, column or element.
    excess: float

    @property
    def failed(self) -> bool:
        return not self.excess <= 1

    @property
    def gap(self) -> Tensor:
        return _gap(self.exact, self.step.values)


@dataclass(frozen=True)
class Reference:
    """The side whose program is cut into steps."""

    side: Side
    request: RunRequest
    substitutes: Mapping[str, Substitute]
    rounding: Rounding = dataclasses.field(default_factory=Rounding)

    def run(self, forcing: Forcing, purpose: str) -> Inquiry[Trace]:
        forcing = dataclasses.replace(forcing, substitutes=forcing.substitutes or self.substitutes)
        request = dataclasses.replace(self.request, forcing=forcing)
        return (yield Ask(self.side, request, f"the reference ({purpose})"))

    def results(
        self, layout: Layout, steps: Sequence[Step], seed: int | None
    ) -> Inquiry[list[Tensor | None]]:
        """In float64, or with a seed those of a control. None where a flip led past the step."""
        sites = [step.match and layout.nodes[step.match.node].site for step in steps]
        forcing = Forcing(
            float64=seed is None,
            forced={site: step.values for site, step in zip(sites, steps, strict=True) if site},
            seed=seed,
            precisions={} if seed is None else layout.precisions(steps),
            rounding=self.rounding,
        )
        trace = yield from self.run(forcing, "step by step" if seed is None else "control")
        return [
            trace.unforced.get(site) if site else trace.results[Key(Kind.OUTPUT, step.name)].real
            for site, step in zip(sites, steps, strict=True)
        ]


def measure(reference: Reference, layout: Layout, steps: Sequence[Step]) -> Inquiry[list[Measured]]:
    exacts = yield from reference.results(layout, steps, None)
    if lost := [step for step, exact in zip(steps, exacts, strict=True) if exact is None]:
        kept = [step.match for step in steps if step.match and step not in lost]
        return (yield from measure(reference, layout, layout.steps(kept)))
    known = [exact.cpu() for exact in exacts if exact is not None]
    return (yield from _against_controls(reference, layout, steps, known))


def fitting_half_precision(
    reference: Reference, layout: Layout, measured: Sequence[Measured]
) -> Inquiry[Precision | None]:
    """A format that nothing has stated, and whose rounding looks like the steps' errors."""

    def ops(step: Step) -> tuple[str, ...]:
        nodes = (layout.nodes[index] for index in step.nodes)
        return tuple(node.site.op for node in nodes if not node.moves)

    failed = [item for item in measured if item.failed]
    passing = {ops(item.step) for item in measured if not item.failed}
    for item in failed:
        step = item.step
        # Kernels hide half precision in their products, and do so in every layer alike.
        if step.stated or ops(step) in passing or _has_pattern(item):
            return None
        if not any(layout.nodes[index].multiplies for index in step.nodes):
            return None
    misfits = {}
    for precision in (FLOAT16, BFLOAT16):
        steps = [
            dataclasses.replace(item.step, precision=precision) if item.failed else item.step
            for item in measured
        ]
        exacts = [item.exact for item in measured]
        again = yield from _against_controls(reference, layout, steps, exacts)
        again = [new for new, old in zip(again, measured, strict=True) if old.failed]
        shares = [WITHIN_NOISE * sizes.ratio(item.error, item.limit) for item in again]
        if not any(item.failed for item in again) and min(shares) > _PART_OF_THE_NOISE:
            misfits[precision] = abs(math.log(max(shares) / _USUAL_SHARE))
    return min(misfits, key=misfits.__getitem__, default=None)


def _against_controls(
    reference: Reference, layout: Layout, steps: Sequence[Step], exacts: Sequence[Tensor]
) -> Inquiry[list[Measured]]:
    found: list[Measured | None] = [None] * len(steps)
    for seed in range(1 + _MORE_CONTROLS):
        controls = yield from reference.results(layout, steps, seed)
        for index, (step, exact, control) in enumerate(zip(steps, exacts, controls, strict=True)):
            if (earlier := found[index]) is None or _may_be_unlucky(earlier):
                found[index] = _measured(step, exact, control, earlier)
        if not any(item and _may_be_unlucky(item) for item in found):
            break
    return [item for item in found if item]


def _may_be_unlucky(item: Measured) -> bool:
    return item.failed and item.exact.numel() < _FEW_ELEMENTS and item.excess < _FEW_ELEMENTS


def _measured(
    step: Step, exact: Tensor, control: Tensor | None, earlier: Measured | None
) -> Measured:
    if exact.shape != step.values.shape:
        return Measured(step, exact, exact, math.inf, 0.0, math.inf)
    gap = _gap(exact, step.values)
    noise = earlier.noise if earlier else torch.zeros_like(gap)
    if is_float(exact):
        floor = sizes.finite(sizes.wide(exact)).abs() * (step.precision.roundoff * RMS_OF_ROUNDING)
        noise = torch.maximum(noise, floor.masked_fill_(_is_mask(sizes.wide(exact)), 0))
        if control is not None and control.shape == exact.shape:
            noise = torch.maximum(noise, sizes.finite(_gap(exact, control.cpu())))
    # Sound float32 kernels differ widely in how they add up, and in their exp and tanh.
    line = WITHIN_NOISE if step.precision.is_half else IMPRECISE
    excess = sizes.excess(gap, noise, exact) / line
    limit = line * sizes.relative(noise, exact)
    return Measured(step, exact, noise, sizes.relative(gap, exact), limit, excess)


def _gap(exact: Tensor, real: Tensor) -> Tensor:
    gap = sizes.distance(exact, real)
    if exact.is_floating_point() and gap.numel() and float(exact.min()) <= -sizes.SENTINEL:
        # Runtimes also mask with -1e4. In the reference, that might be an activation.
        gap.masked_fill_(_is_mask(exact) & (real <= -sizes.SENTINEL), 0)
    return gap


def _is_mask(values: Tensor) -> Tensor:
    """Minus infinity, or the lowest number of a dtype."""
    return values <= torch.finfo(torch.float16).min


def _has_pattern(item: Measured) -> bool:
    if item.excess == math.inf or not item.exact.is_floating_point():
        return True
    if item.exact.numel() < sizes.STEADY_FROM:
        return False
    exact = sizes.finite(sizes.wide(item.exact))
    error = sizes.finite(sizes.wide(item.step.values) - exact)
    shares = (
        sizes.ratio(float((error * pattern).sum()), sizes.norm(error) * sizes.norm(pattern)) ** 2
        for pattern in (exact, torch.ones_like(exact))
    )
    return max(shares) > _PATTERN
