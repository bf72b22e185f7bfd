"""From the stories of single tensors to a finding that fits one screen."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from closecall.judge.weights.story import Story
from closecall.types.coverage import Coverage
from closecall.types.finding import Culprit, Finding, Table, TensorFinding, Verdict, worst_verdict
from closecall.types.wording import NAMES_SHOWN, count

# Up to this many tensors each get a row, so that a small accident is told in full.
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

Group = list[tuple[TensorFinding, Story]]


class Entry(NamedTuple):
    finding: TensorFinding
    story: Story | None


def summarise(entries: list[Entry], shared: str | None, notes: list[str]) -> Finding:
    verdict = worst_verdict(entry.finding.verdict for entry in entries)
    told = [(entry.finding, entry.story) for entry in entries if entry.story]
    worst = [(tensor, story) for tensor, story in told if story.verdict is verdict]
    groups: dict[tuple[Verdict, str], Group] = defaultdict(list)
    for tensor, story in sorted(told, key=lambda item: -item[1].verdict.severity):
        groups[story.verdict, story.kind].append((tensor, story))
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
    first = _by_size([item for item in told if is_damage(item[1])] or worst)[0][0][0]
    largest = max((tensor for tensor, _ in worst), key=lambda tensor: tensor.difference or 0.0)
    return replace(
        finding,
        culprit=Culprit(
            phase="state", tensor=first.name, module=first.name.rpartition(".")[0] or None
        ),
        cause=" ".join(filter(None, (_cause(bands), shared))),
        worst=replace(largest, detail=None) if largest.difference else None,
        bits_lost=max((story.bits_lost or 0.0 for _, story in worst), default=0.0) or None,
        detection_limit=max(story.limit or 0.0 for _, story in worst) if verdict.safe else None,
        advice=tuple(dict.fromkeys(story.advice for _, story in worst if story.advice))[
            :NAMES_SHOWN
        ],
        tables=finding.tables if len(told) > 1 else (),
    )


def _by_size(group: Group) -> list[Group]:
    """The tensors whose difference stands out, and then the rest, each in their own order."""
    if group[0][1].verdict.safe:
        return [group]
    # No difference is measured for a tensor that is missing, NaN or of another shape.
    sizes = [1.0 if story.difference is None else story.difference for _, story in group]
    floor = min(max(sizes), 1.0) / _STANDS_OUT
    large = [item for item, size in zip(group, sizes, strict=True) if size >= floor]
    small = [item for item, size in zip(group, sizes, strict=True) if size < floor]
    return [large, small] if large and small else [group]


def is_damage(story: Story) -> bool:
    return story.verdict in (Verdict.DIFFERENT, Verdict.IMPRECISE)


def _shared_words(group: Group) -> str:
    story = group[0][1]
    return str(story) if all(other.rest == story.rest for _, other in group) else story.kind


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
        story = group[0][1]
        if singly and not story.verdict.safe:
            rows += [(1, tensor.name, str(story)) for tensor, story in group]
        elif len(group) == 1 or _shared_words(group) == str(story):
            rows.append((len(group), _first_of(group), str(story)))
        else:
            tensor, story = max(group, key=lambda item: item[1].difference or 0.0)
            rows.append((len(group), f"{tensor.name}, ...", f"{story} (the others no more)"))
    columns = ("tensors", "name", "what happened")
    return (Table(title="Tensors", columns=columns, rows=tuple(rows)),) if rows else ()


def _first_of(group: Group) -> str:
    return group[0][0].name + (", ..." if len(group) > 1 else "")
