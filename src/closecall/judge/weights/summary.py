"""From the explanations of single tensors to a finding that fits one screen."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from closecall.judge.weights.explanation import Explanation
from closecall.types.coverage import Coverage
from closecall.types.finding import Culprit, Finding, Table, TensorFinding, Verdict, worst_verdict
from closecall.types.wording import NAMES_SHOWN, count

# Up to this many tensors each get a row, so that a small accident is shown in full.
_LISTED_SINGLY = 8

# Tensors that were changed alike, as by training, differ from each other by less than this factor.
_STANDS_OUT = 4

_SUMMARIES = {
    Verdict.IDENTICAL: "Every compared bit is equal.",
    Verdict.ROUNDING: "The values are the same, but for rounding in a cast.",
    Verdict.INCONCLUSIVE: "The stored values cannot decide for {}.",
    Verdict.IMPRECISE: "More was lost than the dtype explains in {}.",
    Verdict.DIFFERENT: "The two sides differ in {}.",
}

Group = list[tuple[TensorFinding, Explanation]]


class Entry(NamedTuple):
    finding: TensorFinding
    explanation: Explanation | None


def summarise(entries: list[Entry], shared: str | None, notes: list[str]) -> Finding:
    verdict = worst_verdict(entry.finding.verdict for entry in entries)
    explained = [(entry.finding, entry.explanation) for entry in entries if entry.explanation]
    worst = [
        (tensor, explanation) for tensor, explanation in explained if explanation.verdict is verdict
    ]
    groups: dict[tuple[Verdict, str], Group] = defaultdict(list)
    for tensor, explanation in sorted(explained, key=lambda item: -item[1].verdict.severity):
        groups[explanation.verdict, explanation.kind].append((tensor, explanation))
    bands = [band for group in groups.values() for band in _by_size(group)]
    tally = f"{len(worst):,} of {count(len(entries), 'tensor')}"
    finding = Finding(
        verdict=verdict,
        summary=_SUMMARIES[verdict].format(tally if len(entries) > 1 else "the only tensor"),
        coverage=Coverage(checked=(count(len(entries), "tensor"),)),
        notes=tuple(notes),
        tensors=tuple(entry.finding for entry in entries),
        tables=_tables(bands),
    )
    if verdict is Verdict.IDENTICAL:
        return finding
    # An undecided tensor is not known to be damaged, so a damaged one goes before it.
    first = _by_size([item for item in explained if is_damage(item[1])] or worst)[0][0][0]
    largest = max((tensor for tensor, _ in worst), key=lambda tensor: tensor.difference or 0.0)
    return replace(
        finding,
        culprit=Culprit(
            phase="state", tensor=first.name, module=first.name.rpartition(".")[0] or None
        ),
        cause=" ".join(filter(None, (_cause(bands), shared))),
        worst=replace(largest, detail=None) if largest.difference else None,
        bits_lost=max((explanation.bits_lost or 0.0 for _, explanation in worst), default=0.0)
        or None,
        detection_limit=max(explanation.limit or 0.0 for _, explanation in worst)
        if verdict.safe
        else None,
        advice=tuple(
            dict.fromkeys(explanation.advice for _, explanation in worst if explanation.advice)
        )[:NAMES_SHOWN],
        tables=finding.tables if len(explained) > 1 else (),
    )


def _by_size(group: Group) -> list[Group]:
    """The tensors whose difference stands out, and then the rest, each in their own order."""
    if group[0][1].verdict.safe:
        return [group]
    # No difference is measured for a tensor that is missing, NaN or of another shape.
    sizes = [
        1.0 if explanation.difference is None else explanation.difference
        for _, explanation in group
    ]
    floor = min(max(sizes), 1.0) / _STANDS_OUT
    large = [item for item, size in zip(group, sizes, strict=True) if size >= floor]
    small = [item for item, size in zip(group, sizes, strict=True) if size < floor]
    return [large, small] if large and small else [group]


def is_damage(explanation: Explanation) -> bool:
    return explanation.verdict in (Verdict.DIFFERENT, Verdict.IMPRECISE)


def _shared_words(group: Group) -> str:
    explanation = group[0][1]
    return (
        str(explanation)
        if all(other.rest == explanation.rest for _, other in group)
        else explanation.kind
    )


def _cause(groups: list[Group]) -> str:
    parts = [
        f"{group[0][0].name if len(group) == 1 else count(len(group), 'tensor')}: "
        + (_shared_words(group) if len(groups) <= NAMES_SHOWN else group[0][1].kind)
        for group in groups[:_LISTED_SINGLY]
    ]
    if hidden := sum(map(len, groups[_LISTED_SINGLY:])):
        parts.append(f"{hidden:,} more in other ways")
    return "; ".join(parts) + "."


def _tables(groups: list[Group]) -> tuple[Table, ...]:
    rows: list[tuple[str | int, ...]] = []
    singly = sum(len(group) for group in groups if not group[0][1].verdict.safe) <= _LISTED_SINGLY
    for group in groups:
        explanation = group[0][1]
        if singly and not explanation.verdict.safe:
            rows += [(1, tensor.name, str(explanation)) for tensor, explanation in group]
        elif len(group) == 1 or _shared_words(group) == str(explanation):
            rows.append((len(group), _first_of(group), str(explanation)))
        else:
            tensor, explanation = max(group, key=lambda item: item[1].difference or 0.0)
            sizes = {other.difference for _, other in group}
            remark = "the largest of these" if len(sizes) > 1 else "the others alike"
            rows.append((len(group), f"{tensor.name}, ...", f"{explanation} ({remark})"))
    columns = ("tensors", "name", "what happened")
    return (Table(title="Tensors", columns=columns, rows=tuple(rows)),) if rows else ()


def _first_of(group: Group) -> str:
    return group[0][0].name + (", ..." if len(group) > 1 else "")
