"""One finding from the three parts of the verdict on a quantised model."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping

from torch import Tensor

from closecall.backends.quantised.damage import layer_errors
from closecall.backends.quantised.layers import Checked, unvouched
from closecall.judge.accuracy import WITHIN_NOISE
from closecall.judge.damage import relative_error
from closecall.measure import sizes
from closecall.quantisation.soundness import summary_of
from closecall.types.bits import same_bits
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Culprit, Damage, Finding, Table, TensorFinding, Verdict
from closecall.types.pictures import LayerError
from closecall.types.roles import CANDIDATE, ROLES
from closecall.types.wording import count, dtype_name, some

Results = tuple[Mapping[str, Tensor], Mapping[str, Tensor]]

# Where nothing is lost to a grid, half-precision arithmetic may still leave this much.
_FLOOR = 0.01


def concluded(
    code: Finding,
    checked: list[Checked],
    baseline: list[Checked],
    damage: Damage | None,
    table: Table,
    results: Results,
    side: int,
) -> Finding:
    """`code` compares the float forms. `baseline` has the other side's quantised layers."""
    faults = [item for item in checked if not item.verdict.safe]
    # A reference is not held to a good grid, only to doing what its own weights say.
    faults += [item for item in baseline if item.verdict is Verdict.DIFFERENT]
    faults = [item for item in faults if side == CANDIDATE or item.verdict is Verdict.DIFFERENT]
    # Scales do not cancel if the neighbour that should undo them is broken, so that goes first.
    fault = max(faults, key=lambda item: (item.verdict.severity, not item.scales), default=None)
    if fault and (code.passed or fault.verdict.severity > code.verdict.severity):
        finding = _of_fault(fault, faults)
    elif not code.verdict.safe:
        note = "this fault is there without quantisation too, and its effect is measured there"
        finding = dataclasses.replace(code, notes=(note, *code.notes))
    else:
        finding = _of_pass(code, checked, results)
    called = (item for item in checked if item.format and item.steps)
    errors = (LayerError(item.layer.name, item.format, *layer_errors(item)) for item in called)
    finding = dataclasses.replace(
        finding,
        damage=damage,
        tables=(table,) * bool(table.rows),
        tensors=finding.tensors or (*_outputs(results, finding.verdict), *_layers(checked)),
        coverage=Coverage(),
        pictures=dataclasses.replace(finding.pictures, quantised_layers=tuple(errors)),
    )
    return finding.covering(_coverage(code, checked, baseline, damage, ROLES[side]))


def _of_fault(fault: Checked, faults: list[Checked]) -> Finding:
    layer, wasteful = fault.layer, fault.verdict is Verdict.IMPRECISE
    culprit = Culprit(phase="forward", module=layer.name or None)
    if fault.in_weight:
        culprit = Culprit(phase="state", module=layer.name or None, tensor=layer.weight_name)
    advice = "check how this layer's codes, scales and zero points are made, packed and read"
    if wasteful:
        advice = "give this layer finer groups or a calibrated range, or keep it in floats"
    others = [item.layer.name for item in faults if item is not fault]
    return Finding(
        verdict=fault.verdict,
        summary=summary_of(fault.verdict),
        culprit=culprit,
        cause=fault.cause,
        notes=(f"other layers fail too: {some(others)}",) * bool(others),
        advice=(advice,),
    )


def _of_pass(code: Finding, checked: list[Checked], results: Results) -> Finding:
    reference, candidate = results
    equal = all(
        name in candidate and same_bits(t, candidate[name]) for name, t in reference.items()
    )
    if equal and all(item.shared or not item.layer.weight for item in checked):
        return Finding(verdict=code.verdict, summary=code.summary, notes=code.notes)
    main = [item for item in checked if item.layer.weight and item.steps] or checked
    formats = Counter(item.format for item in main if item.format)
    commonest = max(formats, key=formats.__getitem__, default="single numbers")
    return Finding(
        verdict=Verdict.ROUNDING,
        summary=f"As accurate as its format leads one to expect: {commonest}.",
        detection_limit=code.detection_limit,
        notes=tuple(note for note in code.notes if "one tensor only" not in note),
    )


def _outputs(results: Results, verdict: Verdict) -> Iterator[TensorFinding]:
    reference, candidate = results
    for name in (name for name in reference if name in candidate):
        own = candidate[name]
        yield TensorFinding(
            name=name,
            kind="output",
            verdict=Verdict.IDENTICAL if same_bits(reference[name], own) else verdict,
            shape=tuple(own.shape),
            dtype=dtype_name(own.dtype),
            difference=relative_error(own, reference[name]),
        )


def _layers(checked: list[Checked]) -> Iterator[TensorFinding]:
    for item in (item for item in checked if item.layer.weight_name):
        yield TensorFinding(
            name=item.layer.weight_name or "",
            kind="state",
            verdict=Verdict.IDENTICAL if item.shared and item.verdict.safe else item.verdict,
            dtype=item.format,
            difference=item.weight_error,
            detail=None if item.verdict.safe else item.cause,
        )


def _coverage(
    code: Finding, checked: list[Checked], baseline: list[Checked], damage: Damage | None, role: str
) -> Coverage:
    weights = [item for item in checked if item.layer.weight]
    kinds = {
        "calibrated": sum(item.calibrated for item in weights),
        "smoothed": sum(item.scales is not None for item in weights),
    }
    of_them = ", ".join(f"{number:,} {kind}" for kind, number in kinds.items() if number)
    gaps = list(code.coverage.gaps)
    if lost := [item.layer.name for item in weights if item.original_name is None]:
        what = f"the other side has no weight that {some(lost)} could be a quantisation of"
        gaps.append(Gap(what, "pair renamed modules with names="))
    if unseen := [item.layer.name for item in weights if item.calibrated and not item.steps]:
        what = f"the weights of {some(unseen)} are off their nearest codes, and no call tested them"
        gaps.append(Gap(what, "give inputs that reach these layers"))
    if odd := unvouched(checked):
        what = f"the weights of {some(odd)} are off their nearest codes, to no gain"
        advice = (
            "check that they were quantised from this version of the reference; "
            "after a calibrated method, give inputs like those that it saw"
        )
        gaps.append(Gap(what, advice))
    if damage and not baseline and not _is_explained(damage, checked):
        what = "the output is far worse than the errors of its layers explain"
        gaps.append(Gap(what, "look for quantised ops outside the layers, or try longer inputs"))
    return Coverage(
        checked=(
            f"{count(len(weights), 'quantised weight')}{f' ({of_them})' if of_them else ''}",
            f"{count(sum(bool(item.steps) for item in checked), 'layer')} on their own real inputs",
            f"the rest of the code with the original weights: {code.verdict}",
        ),
        scope=(f"Forward only: the {role} is quantised.",),
        gaps=tuple(gaps),
    )


def _is_explained(damage: Damage, checked: list[Checked]) -> bool:
    """A control is one draw of the noise, and a static range may be wider than the best one."""
    ratios = [sizes.ratio(*layer_errors(item)) for item in checked if item.steps]
    widest = max((ratio for ratio in ratios if ratio < math.inf), default=1.0)
    return damage.error <= WITHIN_NOISE * max(widest, 1.0) * max(damage.expected_error, _FLOOR)
