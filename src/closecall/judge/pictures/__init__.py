"""The measurements that a report draws. They are taken after the verdict, and never change it."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import TypeVar

from torch import Tensor

from closecall.judge.evidence import Evidence
from closecall.judge.pictures.curve import Plotter, Reference, Run
from closecall.judge.pictures.maps import error_map
from closecall.measure.sizes import FAR_OFF
from closecall.types.finding import Finding, TensorFinding, Verdict
from closecall.types.pictures import Curve, ErrorMap, Pictures, Point
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Key, Kind, Trace

T = TypeVar("T")
Along = tuple[Curve | None, tuple[Point, ...]]


def illustrated(finding: Finding, evidence: Evidence) -> Finding:
    """The finding of a comparison, with its pictures."""
    return _with(finding, lambda: _along(finding, evidence), lambda: _map(finding, evidence))


def illustrated_audit(finding: Finding, trace: Trace) -> Finding:
    def along() -> Along:
        results = {
            result.node: tensor
            for tensor in finding.tensors
            if (result := trace.results[Key(Kind(tensor.kind), tensor.name)]).node is not None
        }
        run = Run(trace.nodes, trace.nodes, [False] * len(trace.nodes), set(trace.cotangents))
        plotter = Plotter(finding, run, results)
        return plotter.curve(replayed=False), plotter.modules()

    def worst() -> ErrorMap | None:
        if (tensor := _worth_a_map(finding)) is None:
            return None
        result = trace.results[Key(Kind(tensor.kind), tensor.name)]
        if result.exact is None:
            return None
        return error_map(tensor, "error", result.exact, result.real)

    return _with(finding, along, worst)


def illustrated_state(
    finding: Finding, reference: Mapping[str, Tensor], candidate: Mapping[str, Tensor]
) -> Finding:
    """Both sides go by the reference's names. A mere cast is not worth reading a tensor again."""

    def damage() -> ErrorMap | None:
        name = finding.culprit and finding.culprit.tensor
        if finding.verdict.safe or not name or name not in reference or name not in candidate:
            return None
        tensor = next(tensor for tensor in finding.tensors if tensor.name == name)
        return error_map(tensor, "observed difference", reference[name], candidate[name])

    return _with(finding, lambda: (None, ()), damage)


def _with(
    finding: Finding, along: Callable[[], Along], worst: Callable[[], ErrorMap | None]
) -> Finding:
    failures = []

    def attempt(what: str, measure: Callable[[], T]) -> T | None:
        try:
            return measure()
        except Exception as error:  # A verdict that was reached is worth more than its picture.
            failures.append(f"{what} could not be measured ({type(error).__name__}: {error})")
            return None

    curve, modules = attempt("The curve along the model", along) or (None, ())
    drawn = attempt("The map of the worst tensor", worst)
    pictures = Pictures(curve=curve, modules=modules, error_map=drawn, failures=tuple(failures))
    return dataclasses.replace(finding, pictures=pictures)


def _along(finding: Finding, evidence: Evidence) -> Along:
    reference, candidate = (
        Run(
            runs.nodes,
            runs.pinned.nodes if runs.aligned else runs.nodes,
            runs.unshadowed,
            set(runs.exact.cotangents),
        )
        for runs in evidence.sides
    )
    measured = {(tensor.kind, tensor.name): tensor for tensor in finding.tensors}
    results: dict[int, TensorFinding] = {}
    for pair in evidence.pairing.pairs:
        made = pair.nodes(CANDIDATE, evidence.sides[CANDIDATE].exact)
        results |= dict.fromkeys(made, measured[pair.kind, pair.name])
    renamed = {match.name: match.sides[CANDIDATE].names[0] for match in evidence.pairing.matches}
    plotter = Plotter(
        finding, candidate, results, Reference(reference, evidence.alignment), renamed
    )
    return plotter.curve(replayed=any(runs.replayed for runs in evidence.sides)), plotter.modules()


def _worth_a_map(finding: Finding) -> TensorFinding | None:
    """The worst tensor. A single number, such as a loss, gives way to the worst of its verdict."""
    worst = finding.worst
    if worst is None or math.prod(worst.shape or ()) > 1:
        return worst
    shaped = [
        tensor
        for tensor in finding.tensors
        if tensor.verdict is worst.verdict
        and tensor.kind in (Kind.OUTPUT, Kind.GRADIENT)
        and math.prod(tensor.shape or ()) > 1
    ]

    def badness(tensor: TensorFinding) -> tuple[bool, float]:
        exact = tensor.verdict is Verdict.DIFFERENT and tensor.exact_difference
        meaningful = (tensor.reference_error or 0.0) < FAR_OFF
        return meaningful, exact or tensor.difference or tensor.candidate_error or 0.0

    return max(shaped, key=badness, default=worst)


def _map(finding: Finding, evidence: Evidence) -> ErrorMap | None:
    if (worst := _worth_a_map(finding)) is None:
        return None
    pair = next(p for p in evidence.pairing.pairs if (p.kind, p.name) == (worst.kind, worst.name))
    reals = [pair.real(side, evidence.plain[side]) for side in (REFERENCE, CANDIDATE)]
    dtypes = reals[REFERENCE].dtype, reals[CANDIDATE].dtype
    # Other maths shows best without the rounding noise, which may be larger.
    if worst.verdict is Verdict.DIFFERENT and worst.exact_difference:
        reference, candidate = (pair.exact(runs.side, runs.exact) for runs in evidence.sides)
        return error_map(worst, "exact difference", reference, candidate, dtypes)
    return error_map(worst, "observed difference", reals[REFERENCE], reals[CANDIDATE], dtypes)
