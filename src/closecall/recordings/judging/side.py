"""A recording as a side. It has one run, and from that it can tell how rounding moves a result."""

import dataclasses
import math
from functools import cached_property

import torch
from torch import Tensor

from closecall.align.values import vanishes
from closecall.measure import sizes
from closecall.types.graph import Node, Origin
from closecall.types.trace import Capability, Result, RunRequest, Trace

_ADDING = ("add", "add_", "sub", "sub_", "rsub")
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot")


class RecordedSide:
    capabilities = Capability.GRADIENTS | Capability.EXACT_VALUES

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def run(self, request: RunRequest) -> Trace:
        """Asked to round again, it moves each result by its measured error. Any other request
        gets the recorded run, so it shows nothing new."""
        trace, perturbation = self._trace, request.perturbation
        if perturbation is None or not perturbation.rounding:
            return trace
        strength = perturbation.rounding
        if perturbation.as_if:
            strength *= perturbation.as_if[1].roundoff / perturbation.as_if[0].roundoff
        results = dict(trace.results)
        for key, result in results.items():
            if result.exact is not None and not result.exact.is_complex():
                moved = result.exact + strength * self.noise(result)
                results[key] = dataclasses.replace(result, exact=moved)
        return dataclasses.replace(trace, results=results)

    def noise(self, result: Result) -> Tensor:
        """Per element: the measured error, and at least one rounding."""
        exact = result.real if result.exact is None else result.exact
        noise = sizes.finite(sizes.distance(exact, result.real))
        if result.exact is None:
            return noise
        noise = torch.maximum(
            noise, sizes.finite(sizes.wide(exact)).abs() * self._trace.precision.roundoff
        )
        if result.node is not None and exact.numel() < sizes.STEADY_FROM:
            noise = noise.clamp(min=self._typical[result.node])
        return noise

    @cached_property
    def _typical(self) -> list[float]:
        """The error of a few numbers can be small by luck. That of their operands cannot."""
        nodes, errors = self._trace.nodes, list[float]()
        for node in nodes:
            error = node.error
            if node.roundoff and node.fingerprint.numel < sizes.STEADY_FROM:
                operands = [(nodes[p], errors[p]) for p in node.parents if nodes[p].roundoff]
                error = max((error, *_passed_on(node, operands)))
            errors.append(error if math.isfinite(error) else 0.0)
        return errors


def _passed_on(node: Node, operands: list[tuple[Node, float]]) -> list[float]:
    family = node.op.removeprefix("aten.")
    if family in _ADDING or node.origin is not Origin.COMPUTED:
        return [error for _, error in operands]
    errors = [max(error, operand.scale * node.roundoff) for operand, error in operands]
    if family in ("sum", "mean") and len(operands) == 1:
        terms = max(operands[0][0].fingerprint.numel / max(node.fingerprint.numel, 1), 1)
        return [errors[0] * terms ** (0.5 if family == "sum" else -0.5)]
    if family in _PRODUCTS and len(operands) > 1 and operands[-2][0].shape:
        (left, _), (right, _) = operands[-2:]
        return [(errors[-2] * right.scale + errors[-1] * left.scale) * left.shape[-1] ** 0.5]
    # Whether another op magnifies is unknown, so a small operand's luck must not be passed on.
    return [
        node.scale * min(error / operand.scale, 1.0)
        for (operand, _), error in zip(operands, errors, strict=True)
        if operand.scale and not vanishes(operand)
    ]
