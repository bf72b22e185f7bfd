"""From measured steps to a finding."""

import collections
import dataclasses
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from closecall.align.taps import usable
from closecall.judge.damage import relative_error
from closecall.judge.rulings import TOO_BLUNT
from closecall.judge.steps.measuring import Measured
from closecall.judge.steps.plan import Layout, Step
from closecall.judge.summary import SUMMARIES, WORTH_WIDENING
from closecall.measure import sizes
from closecall.types.bits import same_bits
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Culprit, Finding, Table, TensorFinding, Verdict
from closecall.types.precision import Precision
from closecall.types.steps import Intermediates, StoredWeight, Tap
from closecall.types.wording import count, dtype_name, size, some

# A near-tie falls the other way in few rows. A fault in more than this share is no near-tie.
_FLIPPED_ROWS = 0.1
# A module path, up to its first index.
_BLOCK = re.compile(r".*?\b[0-9]+\b")


def conclude(
    layout: Layout,
    measured: Sequence[Measured],
    given: Intermediates,
    wanted: Mapping[str, Tensor],
    fit: Precision | None,
) -> Finding:
    failed = [item for item in measured if item.failed]
    flipped = [item for item in failed if _may_have_flipped(layout, item)]
    faults = [item for item in failed if item not in flipped]
    unsound = [weight for weight in given.weights if not weight.verdict.safe]
    verdict = Verdict.DIFFERENT if faults else Verdict.ROUNDING
    outputs = [
        _output(name, wanted[name], own, verdict) for name, (own, _) in layout.outputs.items()
    ]
    finding = Finding(
        verdict=verdict,
        summary=SUMMARIES[verdict],
        worst=max(outputs, key=lambda output: output.difference or 0.0),
        tensors=(*outputs, *map(_weight, unsound), *(_step(item) for item in measured)),
        tables=tuple(_tables(layout, measured, faults, given.weights)),
    )
    if faults:
        finding = _blamed(finding, layout, measured, faults)
        finding = undeclared(finding, fit) if fit else finding
    else:
        finding = dataclasses.replace(finding, detection_limit=max(m.limit for m in measured))
    if unsound:
        worst = max(unsound, key=lambda weight: weight.verdict.severity)
        if worst.verdict.severity >= finding.verdict.severity:
            finding = _blamed_weight(finding, worst, len(unsound))
    return finding.covering(_coverage(layout, measured, flipped, given.weights))


def undeclared(finding: Finding, fit: Precision) -> Finding:
    """The gap is what a format would leave that the candidate was not known to compute in."""
    advice = (
        f'if the candidate computes in {fit}, or stores its weights so, pass precision="{fit}"',
        'if it should not, look for that setting; precision="float32" makes this gap a fault',
    )
    if finding.verdict is Verdict.IMPRECISE:
        return dataclasses.replace(finding, advice=(advice[0], *finding.advice))
    tensors = tuple(
        own if own.verdict.safe else dataclasses.replace(own, verdict=Verdict.INCONCLUSIVE)
        for own in finding.tensors
    )
    return dataclasses.replace(
        finding,
        verdict=Verdict.INCONCLUSIVE,
        summary=f"The gap fits {fit} rounding, which nothing declares.",
        cause=None,
        advice=advice,
        worst=next(
            (own for own in tensors if finding.worst and own.name == finding.worst.name), None
        ),
        tensors=tensors,
        tolerated=False,
    )


def changed_by_taps(finding: Finding, name: str, change: float) -> Finding:
    return dataclasses.replace(
        finding,
        verdict=Verdict.DIFFERENT,
        summary=SUMMARIES[Verdict.DIFFERENT],
        culprit=Culprit(phase="forward", tensor=name),
        cause=f"its steps are right while they are read, but a plain run is {size(change)} off",
        advice=("switch off the runtime's fusions one by one",),
        detection_limit=None,
        in_runtime=True,
    )


def _blamed(
    finding: Finding, layout: Layout, measured: Sequence[Measured], faults: list[Measured]
) -> Finding:
    first = faults[0]
    step, sources = first.step, [layout.taps[match.tap].name for match in first.step.inputs]
    given = f"its own {some(sources)}" if sources else "the same input"
    if first.exact.shape != step.values.shape:
        cause = f"{step.name} has shape {list(step.values.shape)}, not {list(first.exact.shape)}"
    elif first.error == math.inf:
        cause = f"from {given}, the candidate's {step.name} has NaN or infinity"
    else:
        cause = (
            f"from {given}, the candidate's {step.name} is {size(first.error)} off; "
            f"{step.precision} allows {size(first.limit)}"
        )
        cause += ", and less in the worst rows" if first.error <= first.limit else ""
    notes = [f"{len(faults):,} of {count(len(measured), 'step')} fail"] * (len(faults) > 1)
    matched = {item.step.match.tap for item in measured if item.step.match}
    own = layout.between(step.match.tap if step.match else len(layout.taps) - 1, matched)
    if reads := dict.fromkeys(name for index in own for name in layout.taps[index].reads):
        notes.append(f"in this step the candidate reads {some(reads)}")
    if first.error > sizes.FAR_OFF and (unmatched := len(layout.taps) - len(matched)):
        step = _start_of(layout, step, unmatched, every_op=len(own) > 1)
    advice = "compare this step's weights and settings with the reference's"
    return dataclasses.replace(
        finding, culprit=_place(layout, step), cause=cause, notes=tuple(notes), advice=(advice,)
    )


def _start_of(layout: Layout, step: Step, unmatched: int, *, every_op: bool) -> Step:
    """After a gross fault nothing matches, so its step runs on. The fault is where matches end.

    That is the first product if the runtime shows every op, and the first block if it shows a
    value of each block. With fewer values than that, the fault may be anywhere in the step.
    """
    nodes = [layout.nodes[index] for index in step.nodes]
    working = [n for n, node in enumerate(nodes) if node.weights or node.multiplies]
    if not working:
        return step
    end = working[0] + 1
    if not every_op:
        blocks = [_BLOCK.match(nodes[n].place.module or "") for n in working]
        names = [block and block[0] for block in blocks]
        if unmatched < len(set(names)) - 1:
            return step
        later = (n for n, name in zip(working, names, strict=True) if name != names[0])
        end = next(later, len(nodes))
    return dataclasses.replace(step, nodes=step.nodes[:end])


def _blamed_weight(finding: Finding, weight: StoredWeight, number: int) -> Finding:
    name = weight.originals[0]
    return dataclasses.replace(
        finding,
        verdict=weight.verdict,
        summary=f"A weight is no sound {weight.format} form of the reference's.",
        culprit=Culprit(phase="state", module=name.rpartition(".")[0] or None, tensor=name),
        cause=f"{weight.name}: {weight.cause}",
        notes=(f"{number:,} weights are unsound",) * (number > 1),
        advice=("convert and quantise the file again",),
        detection_limit=None,
    )


def _place(layout: Layout, step: Step) -> Culprit:
    nodes = [layout.nodes[index] for index in step.nodes]
    working = [node for node in nodes if not node.moves] or nodes
    if not working:
        return Culprit(phase="forward", tensor=step.name)
    # A residual sum belongs to the block, and would hide the one part that does the work.
    weighted = [node for node in working if node.weights or node.multiplies] or working
    paths = [(node.place.module or "").split(".") for node in weighted]
    module = ".".join(os.path.commonprefix(paths)) or None  # noqa: RUF071
    last = weighted[-1]
    if len({node.place.function for node in working}) > 1 and len(weighted) > 1:
        return Culprit(phase="forward", module=module, tensor=None if module else step.name)
    return Culprit(
        phase="forward",
        module=module,
        op=last.site.op if len(working) == 1 else None,
        function=last.place.function,
        source=last.place.source,
    )


def _may_have_flipped(layout: Layout, item: Measured) -> bool:
    if not any(layout.nodes[index].jumps for index in item.step.nodes):
        return False
    if item.exact.shape != item.step.values.shape:
        return False
    # A continuous op in float32 is too near exact for that, unless the result is the choice itself.
    if item.exact.is_floating_point() and item.limit < WORTH_WIDENING:
        return False
    width = sizes.row_length(item.exact) if item.exact.is_floating_point() else 1
    errors, noise = (part.reshape(-1, width).norm(dim=1) for part in (item.gap, item.noise))
    allowed = noise.clamp(min=noise.median()) * sizes.ratio(item.limit, _noise(item))
    off = int((errors > allowed.nan_to_num(0.0)).sum())
    return 0 < off <= _FLIPPED_ROWS * len(errors) and bool(errors.isfinite().all())


def _noise(item: Measured) -> float:
    return sizes.relative(item.noise, item.exact)


def _coverage(
    layout: Layout,
    measured: Sequence[Measured],
    flipped: list[Measured],
    weights: Sequence[StoredWeight],
) -> Coverage:
    real = [item for item in measured if item.step.nodes]
    formats = collections.Counter(str(item.step.precision) for item in real)
    told = ", ".join(f"{number:,} in {name}" for name, number in formats.most_common())
    checked = [f"{count(len(real), 'step')} on the candidate's own inputs ({told})"]
    checked += [count(len(weights), "quantised weight")] if weights else []
    matched = {item.step.match.tap for item in measured if item.step.match}
    offered = [
        index
        for index, tap in enumerate(layout.taps)
        if index in matched or (usable(tap) and not _is_copy(tap, layout.taps))
    ]
    alone = [layout.taps[index].name for index in offered if index not in matched]
    bluntest = max(measured, key=lambda item: item.limit)
    scope, skipped, gaps = [], [], []
    if bluntest.limit > WORTH_WIDENING:
        scope.append(f"A bug below {size(bluntest.limit)} could hide in the bluntest step.")
    if 2 * len(alone) > len(offered):
        scope.append(f"Only {len(matched):,} of {count(len(offered), 'intermediate')} were used.")
    if alone:
        skipped.append(f"{some(alone)}: the reference has no such value, or it is a repeat")
    more = "give more intermediates, so that the steps are shorter"
    if layout.taps and not matched:
        gaps.append(Gap("no intermediate matches a value of the reference", more))
    if blunt := [item.step.name for item in measured if item.limit > TOO_BLUNT]:
        gaps.append(Gap(f"{some(blunt)}: mostly rounding noise, which would hide a bug", more))
    if flipped:
        what = f"{some(item.step.name for item in flipped)}: a few rows differ, after a choice "
        advice = "add the scores behind that choice to the intermediates, or try another input"
        gaps.append(Gap(what + "that a near-tie could have flipped", advice))
    return Coverage(
        checked=tuple(checked), scope=tuple(scope), skipped=tuple(skipped), gaps=tuple(gaps)
    )


def _is_copy(tap: Tap, taps: Sequence[Tap]) -> bool:
    return any(same_bits(tap.values, taps[index].values) for index in tap.inputs)


def _output(name: str, exact: Tensor, values: Tensor, verdict: Verdict) -> TensorFinding:
    return TensorFinding(
        name=name,
        kind="output",
        verdict=verdict,
        shape=tuple(values.shape),
        dtype=dtype_name(values.dtype),
        difference=relative_error(values, exact),
    )


def _step(item: Measured) -> TensorFinding:
    return TensorFinding(
        name=item.step.name,
        kind="step",
        verdict=Verdict.DIFFERENT if item.failed else Verdict.ROUNDING,
        shape=tuple(item.step.values.shape),
        dtype=str(item.step.precision),
        difference=item.error,
        detail=f"limit {size(item.limit)}",
    )


def _weight(weight: StoredWeight) -> TensorFinding:
    return TensorFinding(
        name=weight.name, kind="state", verdict=weight.verdict, detail=weight.cause
    )


def _tables(
    layout: Layout,
    measured: Sequence[Measured],
    faults: list[Measured],
    weights: Sequence[StoredWeight],
) -> Iterator[Table]:
    shown = faults or sorted((m for m in measured if m.step.nodes), key=lambda m: -m.limit)
    rows = tuple(
        (m.step.name, _place(layout, m.step).module, str(m.step.precision), m.error, m.limit)
        for m in shown
    )
    title = "Steps that fail, in order" if faults else "Steps, the bluntest first"
    if len(rows) > 1:
        columns = ("step", "module", "precision", "error", "limit")
        yield Table(title=title, columns=columns, rows=rows)
    if weights and not faults:
        ranked = sorted(weights, key=lambda weight: -weight.error)
        yield Table(
            title="Quantised weights, by their error",
            columns=("weight", "format", "error", "expected"),
            rows=tuple((w.name, w.format, w.error, w.expected) for w in ranked),
        )
