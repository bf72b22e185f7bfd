"""The public face of a sweep."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from rich.console import Console, ConsoleOptions, RenderResult

from closecall.host.atomic import write_atomically
from closecall.report import markdown, page
from closecall.report import sweep as render
from closecall.report.documents import SCHEMA
from closecall.report.report import formatter_for
from closecall.report.surroundings import this_process
from closecall.sweeps.account import Account
from closecall.sweeps.conditions.axes import Spot, grid_size
from closecall.sweeps.conditions.outcomes import NO_VERDICT, Outcome, Remarks
from closecall.sweeps.conditions.search import Survey
from closecall.sweeps.grid import Grid
from closecall.types.finding import Culprit, Verdict, worst_verdict


@dataclass(frozen=True)
class Cell:
    """One point of the grid that ran."""

    point: dict[str, Any]
    # A `Verdict`, or "raised", "crashed" or "hung".
    verdict: str
    passed: bool
    summary: str
    culprit: Culprit | None


class Sweep:
    """The answer of `sweep`. Print it, or read `conditions`, `cells`, `verdict` and `passed`."""

    def __init__(
        self, grid: Grid, outcomes: Mapping[Spot, Outcome], survey: Survey, remarks: Remarks
    ) -> None:
        self._grid, self._outcomes = grid, dict(sorted(outcomes.items()))
        self._account = Account(grid, self._outcomes, survey, remarks)
        self._environments = this_process()

    @property
    def cells(self) -> list[Cell]:
        return [
            Cell(self._grid.point(spot), _public(o.label), o.passed, o.summary, o.culprit)
            for spot, o in self._outcomes.items()
        ]

    @property
    def conditions(self) -> dict[str, str | None]:
        """For each verdict seen, worst first: a Python expression over the axis names.

        Where no simple rule fits it lists the cells, or is None if not all of the grid ran.
        """
        return {_public(label): text for label, text in self._account.conditions.items()}

    @property
    def verdict(self) -> Verdict:
        """That of the worst cell. One that raised, crashed or hung counts as inconclusive.

        So does a sweep that left cells unrun and found no fault in the others.
        """
        if self._account.coverage.gaps:
            return Verdict.INCONCLUSIVE
        failed = [outcome for outcome in self._outcomes.values() if not outcome.passed]
        return worst_verdict(
            Verdict.INCONCLUSIVE if outcome.label in NO_VERDICT else Verdict(outcome.label)
            for outcome in failed or self._outcomes.values()
        )

    @property
    def passed(self) -> bool:
        cells = self._outcomes.values()
        return not self._account.coverage.gaps and all(outcome.passed for outcome in cells)

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self._account.notes, *self._account.coverage.skipped)

    def to_dict(self) -> dict[str, Any]:
        account, culprit = self._account, self._account.example[1].culprit
        return {
            "schema": SCHEMA,
            "verdict": str(self.verdict),
            "passed": self.passed,
            "culprit": culprit and dataclasses.asdict(culprit),
            "conditions": dict(account.conditions),
            "inferred": not account.complete,
            "grid": grid_size(self._grid.axes),
            "rates": [
                {"point": self._as_data(point), "verdict": label, "seeds": hits, "of": seeds}
                for point, label, hits, seeds in account.rates
            ],
            "notes": list(self.notes),
            "skipped": list(account.coverage.skipped),
            "unchecked": [gap.what for gap in account.coverage.gaps],
            "cells": [
                {
                    "point": self._as_data(spot),
                    "verdict": outcome.label,
                    "passed": outcome.passed,
                    "summary": outcome.summary,
                    "culprit": outcome.culprit and dataclasses.asdict(outcome.culprit),
                }
                for spot, outcome in self._outcomes.items()
            ],
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .json, .md or .html file, atomically."""
        target = Path(path)
        formatter_for(target)
        if target.suffix.lower() == ".json":
            text = json.dumps(self.to_dict(), indent=2) + "\n"
        elif target.suffix.lower() == ".md":
            title = f"closecall sweep: {self.verdict}"
            text = markdown.document(title, str(self), self._environments)
        else:
            text = self._page()
        write_atomically(target, text.encode())

    def _as_data(self, spot: Spot) -> dict[str, Any]:
        """A value that JSON cannot hold is given as the text that conditions know it by."""
        return {
            axis.name: axis.label(at) if axis.nameless else _strict(axis.keys[at])
            for axis, at in zip(self._grid.axes, spot, strict=False)
        }

    def _sheet(self) -> render.Sheet:
        return self._account.sheet(self.verdict)

    def _page(self) -> str:
        account = self._account
        return page.sweep_page(
            self._sheet(), account.picture(), account.table(), self._environments
        )

    def __str__(self) -> str:
        return render.styled(self._sheet()).plain

    __repr__ = __str__

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield render.styled(self._sheet(), options.max_width)

    def _repr_html_(self) -> str:
        return page.framed(self._page(), str(self))

    def __bool__(self) -> NoReturn:
        raise TypeError("A Sweep has no truth value. Use sweep.passed or sweep.verdict.")


def _public(label: str) -> str:
    return label if label in NO_VERDICT else Verdict(label)


def _strict(key: Any) -> Any:
    if isinstance(key, list | tuple):
        return [_strict(item) for item in key]
    plain = isinstance(key, int | str | None) or (isinstance(key, float) and math.isfinite(key))
    return key if plain else repr(key)
