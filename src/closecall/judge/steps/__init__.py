"""The step-by-step test, for a candidate that has real intermediates and no float64 form.

The reference is run with the candidate's values put in place of its own. So each of its steps gets
the candidate's real input, no noise builds up, and the first step that fails is the place. If all
pass, the candidate's result is one that the reference's program gives with that much rounding.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from closecall.align.taps import TapMatch, match_taps, sample
from closecall.judge import summary
from closecall.judge.accuracy import IMPRECISE, WITHIN_NOISE
from closecall.judge.asks import Ask, Inquiry, Traces
from closecall.judge.damage import measure_damage, relative_error
from closecall.judge.evidence import Evidence
from closecall.judge.steps import wording
from closecall.judge.steps.measuring import Measured, Reference, fitting_half_precision, measure
from closecall.judge.steps.outputs import outputs_of
from closecall.judge.steps.plan import Layout
from closecall.measure import sizes
from closecall.types.bits import same_bits
from closecall.types.coverage import Coverage, Gap
from closecall.types.errors import Error, SideError
from closecall.types.finding import Finding, Verdict
from closecall.types.precision import Precision, is_float
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.steps import Forcing, Intermediates, Tap
from closecall.types.trace import Capability, Key, Kind, RunRequest, Side, Trace
from closecall.types.wording import size, some

# An output that is this far off has nothing to do with the reference's.
_UNRELATED = 0.7


def can_step(sides: tuple[Side, Side]) -> bool:
    return (
        Capability.FORCING in sides[REFERENCE].capabilities
        and Capability.INTERMEDIATES in sides[CANDIDATE].capabilities
    )


def judge_steps(
    sides: tuple[Side, Side], request: RunRequest, traces: Traces, declared: Precision | None
) -> Inquiry[Finding]:
    request = dataclasses.replace(request, backward=False)
    asking = dataclasses.replace(request, intermediates=traces[REFERENCE].state)
    tapped = yield Ask(sides[CANDIDATE], asking, "the candidate (intermediates)")
    given = tapped.intermediates or Intermediates()
    if not given.main_output_only and (mismatch := summary.unlike_results(traces)):
        return mismatch
    wanted = outputs_of(traces[REFERENCE])
    outputs = _paired(wanted, outputs_of(tapped), given.main_output_only)
    outputs |= _named_as_outputs(given.taps, {n: t for n, t in wanted.items() if n not in outputs})
    reference = Reference(sides[REFERENCE], request, given.substitutes)
    counts = frozenset(tap.values.numel() for tap in given.taps)
    survey = yield from reference.run(Forcing(sample=functools.partial(sample, counts)), "survey")
    layout = _layout(survey, given, outputs, declared)
    ends = {name: survey.results[Key(Kind.OUTPUT, name)].node for name in wanted}
    matches = match_taps(layout.taps, layout.nodes, layout.upstream(ends.values(), {}))
    if not matches and Capability.RERUNS not in sides[CANDIDATE].capabilities:
        _require_related(wanted, outputs)
    measured = yield from _without_false_matches(reference, layout, matches)
    fit = None
    if any(item.failed for item in measured):
        fit = yield from fitting_half_precision(reference, layout, measured)
    finding = wording.conclude(layout, measured, given, wanted, fit)
    if finding.passed:
        plain = outputs | _paired(wanted, outputs_of(traces[CANDIDATE]), given.main_output_only)
        finding = _unless_taps_changed_it(finding, outputs_of(survey), outputs, plain, measured)
    if finding.passed and given.controls:
        name = next(iter(outputs))
        forcing = Forcing(substitutes=given.controls, seed=0)
        control = outputs_of((yield from reference.run(forcing, "control")))[name]
        damage = measure_damage(name, wanted[name], outputs[name], control)
        finding = dataclasses.replace(finding, damage=damage)
    others = _other_outputs(layout, measured, wanted, ends)
    return finding.covering(others | _left_out(traces, wanted, outputs))


def sharpened(
    finding: Finding,
    sides: tuple[Side, Side],
    request: RunRequest,
    traces: Traces,
    declared: Precision | None,
) -> Inquiry[Finding]:
    """For a finding on a candidate whose shadow has holes, beyond which it saw only outputs."""
    if not (finding.verdict.safe or finding.verdict is Verdict.INCONCLUSIVE):
        return finding
    try:
        stepped = yield from judge_steps(sides, request, traces, declared)
    except SideError:
        return finding
    if stepped.verdict is Verdict.DIFFERENT:
        return stepped
    if not (stepped.passed and finding.verdict is Verdict.ROUNDING):
        return finding
    return finding.covering(Coverage(checked=stepped.coverage.checked))


def fit_of_outputs(
    side: Side, request: RunRequest, evidence: Evidence
) -> Inquiry[Precision | None]:
    """For a candidate with outputs only, which is one long step: see `fitting_half_precision`."""
    reference = Reference(side, dataclasses.replace(request, backward=False), {})
    survey = yield from reference.run(Forcing(), "survey")
    layout = _layout(survey, Intermediates(), outputs_of(evidence.plain[CANDIDATE]), None)
    # The judge took the dtypes at their word, so what the values show is left aside here too.
    own = evidence.sides[CANDIDATE].precision
    steps = [dataclasses.replace(step, precision=own) for step in layout.steps([])]
    measured = yield from measure(reference, layout, steps)
    if not any(item.failed for item in measured):
        return None
    return (yield from fitting_half_precision(reference, layout, measured))


def _layout(
    survey: Trace, given: Intermediates, outputs: dict[str, Tensor], declared: Precision | None
) -> Layout:
    ends = {
        name: (own, survey.results[Key(Kind.OUTPUT, name)].node) for name, own in outputs.items()
    }
    return Layout(survey.step_nodes, given.taps, ends, declared)


def _without_false_matches(
    reference: Reference, layout: Layout, matches: list[TapMatch]
) -> Inquiry[list[Measured]]:
    """A tap may be near a value that it does not stand for, as a product is before its bias.

    Then the steps that read it fail too, and pass without it. After a real fault they pass with it.
    """
    measured = yield from measure(reference, layout, layout.steps(matches))
    failed = [item.step for item in measured if item.failed]
    failed_taps = {step.match.tap for step in failed if step.match}
    sources = [source for step in failed for source in step.inputs]
    suspects = {match.tap for match in sources if match.tap in failed_taps or match.doubtful}
    suspects |= {step.match.tap for step in failed if step.match and step.match.doubtful}
    if not suspects:
        return measured
    kept = [match for match in matches if match.tap not in suspects]
    again = yield from measure(reference, layout, layout.steps(kept))
    if (first := next((item for item in again if item.failed), None)) is None:
        # A right tap fails too if it lies between two false ones. It is as near as the others.
        usual = WITHIN_NOISE * max((match.score for match in kept), default=0.0)
        restored = [m for m in matches if m.tap not in suspects or m.score <= usual]
        if len(kept) < len(restored) < len(matches):
            sharper = yield from measure(reference, layout, layout.steps(restored))
            return again if any(item.failed for item in sharper) else sharper
        return again
    # The fault is real. The shorter steps inside the one that still fails say where it starts.
    inside = set(first.step.nodes)
    shorter = [m for m in measured if m.failed and inside.intersection(m.step.nodes[-1:])]
    if len(shorter) > 1 and (start := shorter[0].step.match) and start.tap in suspects:
        # Unless the first of them is a false match too, as a product with a folded norm is.
        rest = [match for match in matches if match is not start]
        without = yield from measure(reference, layout, layout.steps(rest))
        if any(m.step.name == shorter[1].step.name and not m.failed for m in without):
            return without
    return [own for item in again for own in ((shorter or [item]) if item is first else [item])]


def _paired(
    wanted: dict[str, Tensor], given: dict[str, Tensor], main_only: bool
) -> dict[str, Tensor]:
    """Under the reference's names, and with its axes of length 1."""
    paired = {}
    for name, values in given.items():
        if main_only:
            fitting = [n for n, own in wanted.items() if _fits(values, own)]
            if not fitting:
                shapes = some(f"{own} {list(tensor.shape)}" for own, tensor in wanted.items())
                raise Error(
                    f"The candidate's result has shape {list(values.shape)}, which nothing that "
                    f"the reference returns has: {shapes}. Give both the same input, and pick the "
                    "reference's part with select=."
                )
            name = min(
                fitting, key=lambda own: relative_error(values.squeeze(), wanted[own].squeeze())
            )
            values = values.reshape_as(wanted[name])
        paired[name] = values
    return paired


def _fits(values: Tensor, output: Tensor) -> bool:
    return values.squeeze().shape == output.squeeze().shape


def _named_as_outputs(taps: Sequence[Tap], others: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tap.values.reshape_as(own)
        for name, own in others.items()
        for tap in taps
        if name in (tap.name, f"output.{tap.name}") and _fits(tap.values, own)
    }


def _other_outputs(
    layout: Layout, measured: list[Measured], wanted: dict[str, Tensor], ends: dict[str, int | None]
) -> Coverage:
    """A dump names one result. Its other tensors may hold the rest, rightly or wrongly."""
    matches = [item.step.match for item in measured if item.step.match]
    judged = {layout.nodes[match.node].owner for match in matches}
    leading = layout.upstream((node for _, node in layout.outputs.values()), {})
    used = [layout.taps[match.tap].values for match in matches]
    used += [values for values, _ in layout.outputs.values()]
    alone, gaps = [], []
    for name, end in ends.items():
        owner = None if end is None else layout.nodes[end].owner
        if name in layout.outputs or owner in judged:
            continue
        alone.append(name)
        alike = [
            tap.name
            for tap in (layout.taps if owner not in leading else ())
            if _fits(tap.values, wanted[name])
            and not any(same_bits(tap.values.flatten(), own.flatten()) for own in used)
        ]
        if alike:
            what = f"{some(alike)} has the shape of {name}, and matches no value of the reference"
            advice = f'if it stands for that output, name it "{name}"; if not, leave it out'
            gaps.append(Gap(what, advice))
    skipped = (f"{some(alone)}, which only the reference returns",) if alone else ()
    return Coverage(skipped=skipped, gaps=tuple(gaps))


def _require_related(wanted: dict[str, Tensor], outputs: dict[str, Tensor]) -> None:
    if all(
        _UNRELATED < relative_error(own, wanted[name]) < math.inf for name, own in outputs.items()
    ):
        raise Error(
            "Nothing in the candidate resembles a value of the reference, not even its result. "
            "Check that it was made from the same input and weights. If it was, add its first "
            "intermediates to it, such as the embeddings."
        )


def _unless_taps_changed_it(
    finding: Finding,
    survey: dict[str, Tensor],
    tapped: dict[str, Tensor],
    plain: dict[str, Tensor],
    measured: list[Measured],
) -> Finding:
    """A runtime fuses less when it must show its values. The user gets the run that shows none."""
    floors = {item.step.name: item.limit for item in measured if item.step.match is None}
    for name, values in tapped.items():
        change = relative_error(plain[name], values)
        if not change:
            continue
        limit = max(IMPRECISE * relative_error(values, survey[name]), floors[name])
        if not change <= limit:
            return wording.changed_by_taps(finding, name, change)
        what = f"the fusions that are off while values are read: they show only above {size(limit)}"
        finding = finding.covering(Coverage(skipped=(what,)))
    return finding


def _left_out(traces: Traces, wanted: dict[str, Tensor], outputs: dict[str, Tensor]) -> Coverage:
    def gaps() -> Iterator[Gap]:
        yield from traces[CANDIDATE].gaps
        if len(outputs) == len(wanted):
            yield from traces[REFERENCE].gaps
        for name in outputs:
            if is_float(wanted[name]) and not sizes.wide(wanted[name]).isfinite().any():
                yield Gap(f"{name} has no finite element", "give inputs that keep it finite")

    changed = [key.name for key in traces[REFERENCE].results if key.kind is Kind.AFTER]
    skipped = (f"what the call does to {some(changed)}",) if changed else ()
    return Coverage(skipped=skipped, gaps=tuple(gaps()))
