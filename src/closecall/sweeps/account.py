"""What a sweep says: the conditions, what they rest on, and the grid as a picture."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from closecall.report.lines import place
from closecall.report.sweep import COLUMNS, ROWS, Picture, Sheet
from closecall.sweeps.conditions.axes import Spot, grid_size
from closecall.sweeps.conditions.outcomes import LABELS, Outcome, Remarks, worst_label
from closecall.sweeps.conditions.rules import listing
from closecall.sweeps.conditions.search import Survey
from closecall.sweeps.grid import Grid
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Table, Verdict
from closecall.types.wording import count

# Cells and rates that are listed in the text. The JSON report has them all.
_LISTED = 6


class Account:
    def __init__(
        self, grid: Grid, outcomes: Mapping[Spot, Outcome], survey: Survey, remarks: Remarks
    ) -> None:
        self._grid, self._outcomes, self._survey = grid, outcomes, survey
        self._axes = grid.axes[:-1] if grid.seeded else grid.axes
        self.complete = len(outcomes) == grid_size(grid.axes)
        self._counts = Counter(outcome.label for outcome in outcomes.values())
        self.conditions = {
            label: self._condition(label) for label in reversed(LABELS) if label in survey.rules
        }
        self.example = max(outcomes.items(), key=lambda pair: LABELS.index(pair[1].label))
        self.rates = list(self._rates())
        own = (note for outcome in outcomes.values() for note in outcome.notes)
        self.notes = tuple(dict.fromkeys((*remarks.notes, *own, *self._legends())))
        self.coverage = Coverage(skipped=tuple(remarks.skipped), gaps=tuple(self._gaps()))
        for outcome in outcomes.values():
            self.coverage |= Coverage(scope=outcome.scope, skipped=outcome.skipped)

    def sheet(self, verdict: Verdict) -> Sheet:
        whole = grid_size(self._grid.axes)
        summary = f"{count(len(self._outcomes), 'cell')} of {whole:,} ran."
        coverage = self.coverage
        if coverage.gaps:
            summary += " They show no fault, but the others could."
        elif len(self._counts) == 1:
            summary += f" All alike: {self.example[1].label}."
        if all(outcome.passed for outcome in self._outcomes.values()):
            summary = " ".join((summary, *map(self._scope, coverage.scope)))
        lines = [
            *(("Unchecked", gap.what) for gap in coverage.gaps),
            *_few("Skipped", coverage.skipped),
            *self._lines(),
            *(("Note", note) for note in self.notes),
            *(("Try", gap.advice) for gap in coverage.gaps),
        ]
        picture = self.picture() if len(self.conditions) > 1 else None
        return Sheet(verdict, summary, tuple(lines), picture)

    def table(self) -> Table:
        """Every cell that ran, the worst first."""
        ranked = sorted(self._outcomes.items(), key=lambda pair: -LABELS.index(pair[1].label))
        rows = tuple(
            (
                self._where(spot),
                outcome.label,
                place(outcome.culprit)[0] if outcome.culprit else None,
                outcome.summary.partition("\n")[0],
            )
            for spot, outcome in ranked
        )
        return Table(title="Cells", columns=("point", "verdict", "place", "summary"), rows=rows)

    def _gaps(self) -> Iterator[Gap]:
        """Once a fault is found, the cells that did not run cannot change the verdict."""
        if not self.complete and all(outcome.passed for outcome in self._outcomes.values()):
            whole = grid_size(self._grid.axes)
            yield Gap(
                f"{count(whole - len(self._outcomes), 'cell')} did not run",
                f"give fewer values, or run every cell with max_cells={whole} (--max-cells)",
            )

    def _scope(self, sentence: str) -> str:
        cells = sum(sentence in outcome.scope for outcome in self._outcomes.values())
        return sentence if cells == len(self._outcomes) else f"In {cells:,} of them: {sentence}"

    def _points(self, label: str) -> list[Spot]:
        return sorted(point for point, seen in self._survey.outcomes.items() if seen == label)

    def _condition(self, label: str) -> str | None:
        if rule := self._survey.rules[label]:
            return rule.text(self._axes)
        return listing(self._axes, self._points(label)) if self.complete else None

    def _rates(self) -> Iterator[tuple[Spot, str, int, int]]:
        """For each point whose outcome depends on the seed: its worst, and for how many seeds."""
        seeds = len(self._grid.axes[-1])
        for point, label in sorted(self._survey.outcomes.items()) if self._grid.seeded else ():
            hits = sum(self._outcomes[(*point, at)].label == label for at in range(seeds))
            if hits < seeds:
                yield point, label, hits, seeds

    def _legends(self) -> Iterator[str]:
        for axis in self._axes:
            if axis.nameless and self._matters(axis.name):
                ids = ", ".join(f"{axis.label(at)} is {key}" for at, key in enumerate(axis.keys))
                yield f"the values of {axis.name} have no names, so they go by their id: {ids}"

    def _matters(self, name: str) -> bool:
        texts = self.conditions.values()
        return any(text is None or re.search(rf"\b{name}\b", text) for text in texts)

    def _where(self, spot: Spot) -> str:
        pairs = zip(self._grid.axes, spot, strict=False)
        return ", ".join(f"{axis.name}={axis.label(at)}" for axis, at in pairs) or "the one point"

    def _lines(self) -> Iterator[tuple[str, str]]:
        for label, text in self.conditions.items():
            if self._survey.rules[label]:
                alone = "everywhere" if self.complete else "in every cell that ran"
                yield label, alone if text == "True" else f"when {text}"
            else:
                points = self._points(label)
                yield label, f"no simple rule fits; seen at {count(len(points), 'point')}:"
                yield from _few(label, [self._where(point) for point in points])
        rates = [
            f"{label} for {k} of {n} seeds at {self._where(p)}" for p, label, k, n in self.rates
        ]
        yield from _few("Rate", rates)
        if self.rates:
            yield "Rate", "a condition gives the worst outcome of any seed"
        elif self._grid.seeded:
            yield "Rate", "no outcome depends on the seed"
        yield "Ran", ", ".join(f"{self._counts[k]:,} {k}" for k in LABELS[::-1] if self._counts[k])
        if not self.complete and not self.coverage.gaps:
            yield "Inferred", self._inference()
        # Cells that are identical need no example, nor does rounding beside something worse.
        for label in reversed(LABELS[1:]):
            if self._counts[label] and (
                label != Verdict.ROUNDING or label == self.example[1].label
            ):
                spot, outcome = next(p for p in self._outcomes.items() if p[1].label == label)
                yield "Example", f"{self._where(spot)}: {outcome.summary.splitlines()[0]}"

    def _inference(self) -> str:
        unrun = count(grid_size(self._grid.axes) - len(self._outcomes), "cell")
        if not all(self._survey.rules.values()):
            return f"nothing: {unrun} did not run"
        return (
            f"the other {unrun}. The conditions predicted the last "
            f"{count(self._survey.predicted, 'point')} that ran, but can miss a few cells"
        )

    def picture(self) -> Picture | None:
        """The longest axis runs across. Others that matter make the rows, while there is room."""
        axes = self._axes
        if all(len(axis) < 2 for axis in axes):
            return None
        across, *others = sorted(
            (index for index, axis in enumerate(axes) if len(axis) > 1),
            key=lambda index: (not self._matters(axes[index].name), -len(axes[index])),
        )
        down: list[int] = []
        for index in others:
            fits = grid_size([axes[i] for i in (*down, index)]) <= ROWS
            if self._matters(axes[index].name) and (fits or not down):
                down.append(index)
        # Neighbouring values share a mark where an axis is too long to show.
        steps = {index: -(-len(axes[index]) // ROWS) for index in down}
        step = -(-len(axes[across]) // COLUMNS)
        marks: dict[Spot, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for point, label in self._survey.outcomes.items():
            row = tuple(point[index] - point[index] % steps[index] for index in down)
            marks[row][point[across] // step].append(label)
        starts = range(0, len(axes[across]), step)
        rows = {
            " ".join(
                f"{axes[i].name}={axes[i].label(at)}" + ".." * (steps[i] > 1)
                for i, at in zip(down, row, strict=True)
            ): [worst_label(seen[at]) if at in seen else None for at in range(len(starts))]
            for row, seen in sorted(marks.items())
        }
        merged = max((step, *steps.values())) > 1 or len(down) < len(others) or self._grid.seeded
        return Picture(axes[across].name, [axes[across].label(at) for at in starts], rows, merged)


def _few(label: str, texts: Sequence[str]) -> Iterator[tuple[str, str]]:
    yield from ((label, text) for text in texts[:_LISTED])
    if len(texts) > _LISTED:
        yield label, f"and {len(texts) - _LISTED:,} more"
