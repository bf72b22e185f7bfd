"""How a compiled or optimised side differs from its own source, and whether another run does.

A diagnosis makes dozens of runs. Each gets the end-to-end test, not a whole comparison.
"""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from closecall.align.names import unwrapped
from closecall.judge.accuracy import IMPRECISE, WITHIN_NOISE
from closecall.judge.end_to_end import Baseline
from closecall.shadow.escapes import uncompiled
from closecall.types.finding import Finding, Phase
from closecall.types.trace import Key, Kind, RunRequest, Side, Trace, Watch

_PHASES: dict[Kind, Phase] = {
    Kind.OUTPUT: "forward",
    Kind.AFTER: "state",
    Kind.GRADIENT: "backward",
}


class Outcome(Enum):
    SHOWS = auto()
    GONE = auto()
    # The run failed, was not started, or is wrong in another way.
    UNKNOWN = auto()


@dataclass(frozen=True)
class Symptom:
    request: RunRequest
    # The run that has the fault.
    faulty: Trace
    # The program without the compiler or optimiser: unobserved, and with its shadow.
    plain: Trace
    source: Trace
    baselines: dict[Key, Baseline]
    # Multiples of the noise by which the faulty results are off, for those that are.
    wrong: dict[Key, float]

    @property
    def kind(self) -> Kind:
        return next(kind for kind in _PHASES if any(key.kind is kind for key in self.wrong))

    @property
    def phase(self) -> Phase:
        return _PHASES[self.kind]

    @property
    def line(self) -> float:
        """The judge's line for `imprecise` if the fault is well beyond it, else that for noise.

        A fault that is barely over its line could fall under it by luck.
        """
        worst = max(excess for key, excess in self.wrong.items() if key.kind is self.kind)
        return IMPRECISE if worst > IMPRECISE * WITHIN_NOISE else WITHIN_NOISE

    def outcome(self, trace: Trace) -> Outcome:
        off = [key for key in self._clear() if self._is_off(self.baselines[key], trace, key)]
        if any(key.kind is self.kind for key in off):
            return Outcome.SHOWS
        return Outcome.UNKNOWN if off else Outcome.GONE

    def reproduces(self, trace: Trace) -> bool:
        """Whether a run is wrong in the same way as the faulty one."""
        for key in self._clear():
            values, baseline = _real(trace, key), self.baselines[key]
            if values is None or values.shape != baseline.exact.shape:
                return False
            if self._is_off(baseline._replace(exact=values), self.faulty, key):
                return False
        return True

    def _clear(self) -> list[Key]:
        return [key for key, excess in self.wrong.items() if excess > self.line]

    def _is_off(self, baseline: Baseline, trace: Trace, key: Key) -> bool:
        return baseline.excess(_real(trace, key)) > self.line


def find_symptom(
    sound: Side, request: RunRequest, faulty: Trace, finding: Finding
) -> Symptom | None:
    """`sound` is the side without its compiler or optimiser."""
    with uncompiled():
        plain = sound.run(request)
    source = sound.run(dataclasses.replace(request, watch=Watch.EXACT, fingerprints=False))
    baselines = {}
    for key in dict.fromkeys((*plain.results, *faulty.results)):
        if (real := _real(plain, key)) is not None:
            shadowed = source.results.get(key)
            exact = shadowed.exact if shadowed and shadowed.real.shape == real.shape else None
            baselines[key] = Baseline.of(real if exact is None else exact, real)
    excesses = {key: baseline.excess(_real(faulty, key)) for key, baseline in baselines.items()}
    beyond = [key for key, excess in excesses.items() if excess > WITHIN_NOISE]
    wrong = {key: excesses[key] for key in _faulted(beyond, finding)}
    return Symptom(request, faulty, plain, source, baselines, wrong) if wrong else None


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
