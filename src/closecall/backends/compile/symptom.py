"""How a compiled side differs from its own source, and whether another run still does."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.align.names import unwrapped
from closecall.host.progress import Progress
from closecall.judge.accuracy import IMPRECISE, WITHIN_NOISE
from closecall.measure import sizes
from closecall.shadow.escapes import uncompiled
from closecall.types.errors import Error
from closecall.types.finding import Finding, Phase
from closecall.types.precision import precision_of
from closecall.types.trace import Key, Kind, RunRequest, Side, Trace, Watch

# No experiment starts after this many seconds. A small model takes a tenth of it, and one of
# GPT-2's size gets its fault narrowed down to a few ops.
SECONDS_ALLOWED = 240
# This many times the noise is the fault, however much larger the whole of it is: a fault that
# recurs in every layer must still be seen with only one of them compiled.
_UNMISTAKABLE = 1e3

_PHASES: dict[Kind, Phase] = {
    Kind.OUTPUT: "forward",
    Kind.AFTER: "state",
    Kind.GRADIENT: "backward",
}


class Outcome(Enum):
    SHOWS = auto()
    GONE = auto()
    # The run failed, was not started, or fell between the two.
    UNKNOWN = auto()


class _Expected(NamedTuple):
    exact: Tensor
    noise: Tensor

    def excess(self, real: Tensor | None) -> float:
        if real is None or real.shape != self.exact.shape:
            return math.inf
        gap = sizes.distance(self.exact, real)
        # Where the source overflows too, the compiler is not to blame.
        gap = gap.masked_fill(gap.isinf() & self.noise.isinf(), 0)
        return sizes.excess(gap, self.noise, self.exact)


@dataclass(frozen=True)
class Symptom:
    request: RunRequest
    compiled: Trace
    # The source program, unobserved and observed.
    plain: Trace
    source: Trace
    expected: dict[Key, _Expected]
    # Multiples of the noise by which the compiled results are off, for those that are.
    wrong: dict[Key, float]

    @property
    def kind(self) -> Kind:
        return next(kind for kind in _PHASES if any(key.kind is kind for key in self.wrong))

    @property
    def phase(self) -> Phase:
        return _PHASES[self.kind]

    def outcome(self, trace: Trace) -> Outcome:
        gone = True
        for key, whole in self._telling().items():
            excess = self.expected[key].excess(_real(trace, key))
            if excess > _line(whole) and key.kind is self.kind:
                return Outcome.SHOWS
            gone &= excess <= min(_line(whole), IMPRECISE)
        return Outcome.GONE if gone else Outcome.UNKNOWN

    def reproduces(self, trace: Trace) -> bool:
        """Whether a run is wrong in the same way as the compiled one."""
        for key, whole in self._telling().items():
            if (values := _real(trace, key)) is None:
                return False
            noise = self.expected[key].noise
            fits = values.shape == self.expected[key].exact.shape
            if not fits or _Expected(values, noise).excess(_real(self.compiled, key)) > _line(
                whole
            ):
                return False
        return True

    def _telling(self) -> dict[Key, float]:
        """A result that is barely off could cross its line by luck, so the clearer ones decide."""
        clear = {key: whole for key, whole in self.wrong.items() if whole > IMPRECISE}
        return clear if any(key.kind is self.kind for key in clear) else self.wrong


def _line(fault: float) -> float:
    """Midway, on a log scale, between the noise and the fault."""
    return min(math.sqrt(fault * WITHIN_NOISE), _UNMISTAKABLE)


def find_symptom(
    side: Side, request: RunRequest, compiled: Trace, finding: Finding
) -> Symptom | None:
    with uncompiled():
        plain = side.run(request)
    source = side.run(dataclasses.replace(request, watch=Watch.EXACT, fingerprints=False))
    expected = {}
    for key in (*plain.results, *compiled.results):
        if key not in expected and (own := _real(plain, key)) is not None:
            shadowed = source.results.get(key)
            fits = shadowed is not None and shadowed.real.shape == own.shape
            exact = shadowed.exact if shadowed and fits and shadowed.exact is not None else own
            floor = sizes.finite(sizes.wide(exact)).abs() * precision_of(own.dtype).roundoff / 2
            expected[key] = _Expected(exact, torch.maximum(sizes.distance(exact, own), floor))
    excesses = {key: value.excess(_real(compiled, key)) for key, value in expected.items()}
    beyond = [key for key, excess in excesses.items() if excess > WITHIN_NOISE]
    wrong = {key: excesses[key] for key in _faulted(beyond, finding)}
    return Symptom(request, compiled, plain, source, expected, wrong) if wrong else None


def _faulted(keys: Iterable[Key], finding: Finding) -> list[Key]:
    """The judge has measured the noise better than one run can, so what it cleared stays so."""
    kinds = {tensor.kind for tensor in finding.tensors if not tensor.verdict.safe}
    cleared = {(t.kind, unwrapped(t.name)) for t in finding.tensors if t.verdict.safe}
    return [
        key
        for key in keys
        if (key.kind in kinds or not finding.tensors)
        and (key.kind, unwrapped(key.name)) not in cleared
    ]


def _real(trace: Trace, key: Key) -> Tensor | None:
    if key in trace.results:
        return trace.results[key].real
    untouched = trace.inputs.get(key.name, trace.state.tensors.get(key.name))
    return untouched if key.kind is Kind.AFTER else None


class Bench:
    """Runs experiments on a side until the time is up, and keeps those that it could not run."""

    def __init__(self, side: Side, symptom: Symptom, progress: Progress) -> None:
        self.side, self.symptom, self._progress = side, symptom, progress
        self.skipped: list[str] = []
        self.failed: list[str] = []
        self._deadline = time.monotonic() + SECONDS_ALLOWED

    def run(self, what: str, setup: AbstractContextManager[object] | None = None) -> Trace | None:
        if time.monotonic() >= self._deadline:
            self.skipped.append(what)
            return None
        self._progress.say(f"trying {what}")
        try:
            with setup or contextlib.nullcontext():
                return self.side.run(self.symptom.request)
        except Error:
            self.failed.append(what)
            return None

    def test(self, what: str, setup: AbstractContextManager[object] | None = None) -> Outcome:
        trace = self.run(what, setup)
        return self.symptom.outcome(trace) if trace else Outcome.UNKNOWN
