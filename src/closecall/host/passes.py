"""Tells the pytest plugin what a pass left out, because nobody prints a passing test's report."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from closecall.types.finding import Finding

_listeners: list[Callable[[str], object]] = []


def subscribe(listener: Callable[[str], object]) -> Callable[[], None]:
    """The listener gets one sentence for each limit. Returns the function that unsubscribes it."""
    _listeners.append(listener)
    return functools.partial(_listeners.remove, listener)


def announce(finding: Finding) -> None:
    coverage = finding.coverage
    for listener in _listeners if finding.passed else ():
        for sentence in (*coverage.scope, *(f"Skipped: {what}" for what in coverage.skipped)):
            listener(sentence)
