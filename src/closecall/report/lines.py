"""What a report says, as labelled lines that every format lays out in its own way."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import PurePath

from closecall.types.finding import Culprit, Damage, Finding, Fork, TensorFinding, Verdict
from closecall.types.wording import printable, size, tensor_title

# Keeps the answer on one screen. The JSON report holds every row.
TABLE_ROWS_SHOWN = 20


def cell(value: str | int | float | None) -> str:
    if value is None:
        return ""
    return size(value) if isinstance(value, float) else printable(str(value))


def clipped(name: str, length: int) -> str:
    """The end of a path says more than its start."""
    if len(name) <= length:
        return name
    end = name[1 - length :]
    return f"…{end.partition('.')[2] or end}"


def source_line(culprit: Culprit) -> str:
    source = culprit.source and short_path(culprit.source)
    return " at ".join(filter(None, (culprit.function, source)))


def labelled_lines(finding: Finding) -> list[tuple[str, str]]:
    return labelled_once(_lines(finding))


def labelled_once(labelled: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Label and text; the label is empty where a line continues the one above."""
    lines: list[tuple[str, str]] = []
    previous = None
    for label, text in labelled:
        lines.append((label if label != previous else "", printable(text)))
        previous = label
    return lines


def _lines(finding: Finding) -> Iterator[tuple[str, str]]:
    coverage = finding.coverage
    # Under a fault, what was left out matters less than the fault.
    at_top = finding.passed or finding.verdict is Verdict.INCONCLUSIVE
    left_out = [("Unchecked", gap.what) for gap in coverage.gaps]
    left_out += [("Skipped", what) for what in coverage.skipped]
    yield from left_out if at_top else ()
    if finding.damage:
        yield from (("Damage", text) for text in _damage(finding.damage))
    if finding.culprit:
        label = "First differs" if finding.verdict is Verdict.ROUNDING else "Starts in"
        yield from ((label, text) for text in place(finding.culprit) if text)
    if finding.cause:
        yield "Cause", finding.cause
    yield from _explanation(finding)
    if finding.worst:
        yield from _measurements(finding.worst, finding.verdict)
    if finding.fork:
        yield from (("Generation", text) for text in _fork(finding.fork))
    if finding.prediction:
        yield "Top pick", finding.prediction
    if finding.detection_limit:
        yield "Limit", f"a difference of {size(finding.detection_limit)} would have been seen"
    if coverage.checked:
        yield "Checked", "; ".join(coverage.checked)
    yield from () if at_top else left_out
    yield from (("Note", note) for note in finding.notes)
    yield from (("Try", step) for step in advice(finding))


def _damage(damage: Damage) -> Iterator[str]:
    yield f"{size(damage.error)} of {damage.output}; expected {size(damage.expected_error)}"
    if damage.kl is not None and damage.expected_kl is not None:
        text = f"KL divergence {size(damage.kl)}, expected {size(damage.expected_kl)}"
        if damage.top1 is not None:
            text += f"; top-1 agreement {damage.top1:.0%}, expected {damage.expected_top1:.0%}"
        yield text
    if damage.log_ratio is not None and damage.expected_log_ratio is not None:
        yield (
            f"log importance ratio of sampled tokens {size(damage.log_ratio)}, "
            f"expected {size(damage.expected_log_ratio)}"
        )


def _fork(fork: Fork) -> Iterator[str]:
    old, new = map(repr, fork.texts or fork.tokens)
    where = f"new token {fork.step}" + (f" of {fork.within}" if fork.within else "")
    yield f"{where} is {old} in the reference and {new} in the candidate"
    if fork.margin is not None and fork.noise is not None:
        kind = "a near-tie" if fork.near_tie else "no near-tie"
        yield f"{kind}: their margin is {size(fork.margin)}, and the noise {size(fork.noise)}"
    elif fork.margin is not None:
        yield f"their margin is {size(fork.margin)}"


def _explanation(finding: Finding) -> Iterator[tuple[str, str]]:
    if (explanation := finding.explained) is None:
        return
    quoted, statements = set[str](), finding.pictures.statements
    for computation in explanation.computations:
        label = computation.role.capitalize()
        if f"{computation.role}: {computation.expression}" not in (finding.cause or ""):
            yield label, computation.expression
        for source in (s for s in computation.sources if s in statements and s not in quoted):
            quoted.add(source)
            yield label, f"{PurePath(source).name}: {statements[source]}"
    if explanation.proof:
        yield "Proof", explanation.proof
    if explanation.next_fault:
        yield "Next fault", explanation.next_fault


def headline(finding: Finding) -> str:
    """What follows the verdict on the first line."""
    scope = finding.coverage.scope if finding.passed else ()
    return " ".join((finding.summary, *scope))


def advice(finding: Finding) -> list[str]:
    gaps = finding.coverage.gaps if finding.verdict is Verdict.INCONCLUSIVE else ()
    return list(dict.fromkeys((*(gap.advice for gap in gaps), *finding.advice)))


def place(culprit: Culprit) -> tuple[str, str]:
    counters = (("stage", culprit.stage), ("step", culprit.step), ("rank", culprit.rank))
    parts = [f"{word} {value}" for word, value in counters if value is not None]
    name = culprit.tensor or culprit.module
    if name or culprit.phase:
        parts.append(f"{name} ({culprit.phase})" if name and culprit.phase else name or "")
        parts[-1] = parts[-1] or f"the {culprit.phase} pass"
    if culprit.op:
        parts.append(culprit.op)
    return ", ".join(parts), source_line(culprit)


def short_path(source: str) -> str:
    _, packaged, inside = source.rpartition(f"site-packages{os.sep}")
    return inside if packaged else source.removeprefix(os.getcwd() + os.sep)


def _measurements(tensor: TensorFinding, verdict: Verdict) -> Iterator[tuple[str, str]]:
    name = tensor_title(tensor.name, tensor.kind)
    noise = max(tensor.reference_error or 0.0, tensor.candidate_error or 0.0)
    if verdict is Verdict.DIFFERENT and tensor.exact_difference:
        effect = f"{size(tensor.exact_difference)} of {name}"
        if 0 < noise < math.inf:
            effect += f"; rounding noise is {size(noise)}"
            if tensor.exact_difference < noise:
                effect += ", so allclose cannot see it"
        yield "Effect", effect
    elif tensor.difference is not None:
        effect = f"{size(tensor.difference)} of {name}"
        if tensor.exact_difference is not None:
            effect += f"; in exact arithmetic {size(tensor.exact_difference)}"
        yield "Effect", effect
    if tensor.detail:
        yield "Effect", f"{name}: {tensor.detail}"
    if tensor.difference is None and tensor.candidate_error is not None:
        yield "Error", f"{size(tensor.candidate_error)} of {name}, against exact arithmetic"
        return
    errors = (("reference", tensor.reference_error), ("candidate", tensor.candidate_error))
    known = [f"{role} {size(error)}" for role, error in errors if error is not None]
    if known:
        yield "Error", f"{', '.join(known)}, against exact arithmetic"
