"""The noise sources of recordings. A live side would be rerun to measure them."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch

from closecall.align.results import Pair
from closecall.judge.accuracy import ACCURACY, IMPRECISE, WITHIN_NOISE
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence, Ruling, exact_gap, rounding_error
from closecall.judge.exact import EXACT, WORTH_MEASURING
from closecall.judge.noise.source import NoiseSource
from closecall.measure import sizes
from closecall.recordings.judging import values
from closecall.recordings.judging.doubts import Doubt, Doubts
from closecall.recordings.judging.optimizers import changed_settings
from closecall.recordings.judging.programs import Likeness, Programs
from closecall.recordings.judging.reasons import FLIPPED, UNLUCKY, Reason, reason_for
from closecall.recordings.judging.results import Results
from closecall.recordings.judging.side import RecordedSide
from closecall.recordings.judging.starts import Start
from closecall.recordings.records import Recordings
from closecall.types.finding import Verdict
from closecall.types.precision import coarsest
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Capability, Key, Kind

# Adam divides by gradients that are all but zero, so a few elements make up most of its error,
# and by luck one side's can be this many times the other's.
_ERRATIC = 100
# There float64's error grows further than a saturated real error shows: up to this share of that.
_GROWN_FLOAT64 = 1e-6
# In a float64 run no error can be measured, and ill-conditioning can explain this much.
_UNMEASURED = 1e-3
# Flips that move a result by more than this share are no longer a matter of rounding.
_MOST_FROM_FLIPS = 0.25


class _Gap(NamedTuple):
    """Between the exact values: in multiples of the rounding noise, and as a share of them."""

    over: float
    size: float
    noise: float


class _Lines(NamedTuple):
    """In multiples of the rounding noise. Between the two nothing can be said."""

    harmless: float
    certain: float


class Recorded:
    """What two recordings tell about their results, beyond the numbers."""

    def __init__(
        self, recordings: Recordings, results: Results, starts: list[Start], doubts: Doubts
    ) -> None:
        self.recordings, self.results, self.doubts = recordings, results, doubts
        self.starts_differ = any(start.differs for start in starts)
        self._rows = results.rows
        self._sides = [RecordedSide(trace) for trace in results.traces]
        self._updated = results.first_update
        self._coarsest = coarsest(trace.precision for trace in results.traces)
        moved = max((s.gap for s in starts if s.near), default=0.0)
        # What the starting values differ by, in roundings.
        self._moved = moved / self._coarsest.roundoff
        self._programs = Programs(recordings, results.traces, starts)

    def likeness(self, pair: Pair) -> Likeness:
        reference, candidate = (
            pair.nodes(side, trace) for side, trace in enumerate(self.results.traces)
        )
        return (
            self._programs.likeness(*reference, *candidate)
            if reference and candidate
            else Likeness(unlike=True)
        )

    def is_changed_formula(self, pair: Pair) -> bool:
        """Several changed scalars may cancel, as a loss scale and its inverse do."""
        likeness = self.likeness(pair)
        return not likeness.unlike and len(likeness.changes) == 1

    def is_erratic(self, pair: Pair) -> bool:
        return self._updated is not None and self._rows[pair].stage >= self._updated

    def ruling_on(self, evidence: Evidence, pair: Pair) -> Ruling:
        """For a pair that has failed the exact test. It stays `different` without an excuse."""
        failed = evidence.rulings[pair]
        settings = pair.kind is Kind.AFTER and changed_settings(
            self.recordings, self._rows[pair].stage[0]
        )
        if self.is_changed_formula(pair) or (settings and not self.likeness(pair).same):
            return failed
        doubt = self.doubts.behind(pair)
        if doubt and self.likeness(pair).same and evidence.unchanged(pair):
            return Ruling(Verdict.ROUNDING, EXACT)
        if Doubt.FLIP in doubt:
            return self._beyond_flips(evidence, pair)
        gap = self._measure(evidence, pair, typical=bool(doubt) and self.is_erratic(pair))
        lines = (
            self._lines_in_doubt(pair, doubt) if doubt else self._float64_lines(pair, gap, failed)
        )
        if gap.over <= lines.harmless < math.inf:
            limit = lines.harmless * gap.noise
            return Ruling(Verdict.ROUNDING, EXACT, limit=limit if limit < sizes.FAR_OFF else 0.0)
        unmeasured = self._coarsest.is_double and gap.size <= _UNMEASURED
        if gap.over <= lines.certain < math.inf or unmeasured:
            return _undecided(reason_for(doubt))
        return _undecided(FLIPPED) if Doubt.JUMP in doubt and self.likeness(pair).same else failed

    def _beyond_flips(self, evidence: Evidence, pair: Pair) -> Ruling:
        """The same ops are the same maths. The gap must still be one that so few flips explain."""
        floats = values.holds_floats(self._rows[pair].sides[CANDIDATE].value)
        if floats and self.likeness(pair).same and Doubt.UNSHADOWED not in self.doubts.behind(pair):
            limit = min(WITHIN_NOISE * math.sqrt(self.doubts.flipped_share(pair)), _MOST_FROM_FLIPS)
            if self._measure(evidence, pair, typical=False).size <= limit:
                return Ruling(Verdict.ROUNDING, EXACT, limit=limit)
        return _undecided(FLIPPED)

    def _lines_in_doubt(self, pair: Pair, doubt: Doubt) -> _Lines:
        same, doubt = self.likeness(pair).same, doubt & ~Doubt.JUMP
        moved, fine = max(self._moved, 1.0), not self._coarsest.is_half
        certain = IMPRECISE * moved * (_ERRATIC if self.is_erratic(pair) else 1)
        # Last places of float32 explain little of the noise of half precision.
        reach = IMPRECISE * _ERRATIC * self._moved if doubt is Doubt.NEAR else math.inf
        if Doubt.UNSHADOWED in doubt:
            # The same name may stand for another kernel, and half precision hides its bugs.
            passes = fine and (same or doubt is Doubt.UNSHADOWED)
        elif same:
            return _Lines(min(IMPRECISE * moved, reach), certain)
        else:
            telling = not self.results.are_few and self._programs.same_epsilons
            passes = fine and doubt is Doubt.NEAR and telling
        return _Lines(min(WITHIN_NOISE * moved, reach) if passes else 0.0, min(certain, reach))

    def _float64_lines(self, pair: Pair, gap: _Gap, failed: Ruling) -> _Lines:
        """Only float64's own rounding is left to excuse the gap."""
        same, excess = self.likeness(pair).same, failed.excess
        unmeasured = gap.over * WORTH_MEASURING / excess if 0 < excess < math.inf else 0.0
        harmless = (1.0 if same else _GROWN_FLOAT64) if self.is_erratic(pair) else 0.0
        saturated = 1.0 if gap.noise > sizes.FAR_OFF else 0.0
        return _Lines(max(harmless, unmeasured if same else 0.0), max(unmeasured, saturated))

    def _measure(self, evidence: Evidence, pair: Pair, *, typical: bool) -> _Gap:
        """`typical` goes by the median element, unless the worst are beyond any luck."""
        gap = exact_gap(pair, evidence.sides)
        if gap is None:
            return _Gap(math.inf, math.inf, 0.0)
        traces, key = self.results.traces, Key(pair.kind, pair.name)
        reference, candidate = (
            self._sides[s].noise(traces[s].results[key]) for s in (REFERENCE, CANDIDATE)
        )
        exact = pair.exact(REFERENCE, traces[REFERENCE])
        noise = (
            torch.maximum(reference, candidate) if reference.shape == candidate.shape else reference
        )
        over, size = sizes.excess(gap, noise, exact), sizes.relative(gap, exact)
        if typical and not self._rows[pair].is_few and (counted := noise > 0).any():
            over = max(over / _ERRATIC, float((gap[counted] / noise[counted]).median()))
            noise = noise.clamp(max=float(noise[counted].median()))
        elif typical:
            over /= _ERRATIC
        return _Gap(over, size, sizes.relative(noise, exact))


def noise_sources(recorded: Recorded) -> tuple[NoiseSource, ...]:
    needs = Capability.NONE
    return (
        _InexactShadow(name="inexact shadow", test=EXACT, needs=needs, recorded=recorded),
        _FlippedGradients(name="flipped gradients", test=ACCURACY, needs=needs, recorded=recorded),
        _ErraticError(name="erratic error", test=ACCURACY, needs=needs, recorded=recorded),
    )


@dataclass(frozen=True, kw_only=True)
class _InexactShadow(NoiseSource):
    """Beyond a flipped near-tie or a rounded constant, a recorded shadow is not quite exact."""

    recorded: Recorded

    def explain(self, evidence: Evidence, failing: list[Pair]) -> Inquiry[Evidence]:
        yield from ()
        recorded, rulings = self.recorded, dict[Pair, Ruling]()
        for _, stage in itertools.groupby(failing, lambda pair: recorded.results.rows[pair].stage):
            found = {pair: recorded.ruling_on(evidence, pair) for pair in stage}
            undecided = [
                pair
                for pair, ruling in found.items()
                if ruling.verdict is Verdict.INCONCLUSIVE and recorded.doubts.behind(pair)
            ]
            if undecided and recorded.doubts.differ_before_them(undecided):
                found = {pair: ruling for pair, ruling in found.items() if pair not in undecided}
            rulings |= found
        return evidence.with_rulings(rulings)


@dataclass(frozen=True, kw_only=True)
class _FlippedGradients(NoiseSource):
    """A near-tie that flips switches one element's gradient on or off, which counts as error."""

    recorded: Recorded

    def explain(self, evidence: Evidence, failing: list[Pair]) -> Inquiry[Evidence]:
        yield from ()
        rulings = {}
        for pair in failing:
            ruling, runs = evidence.rulings[pair], evidence.sides[CANDIDATE]
            share, error = self.recorded.doubts.diverged_share(pair), rounding_error(pair, runs)
            if share and ruling.maths and error is not None:
                size = sizes.relative(error, pair.exact(CANDIDATE, runs.exact))
                if size <= IMPRECISE * math.sqrt(share):
                    rulings[pair] = ruling.maths
        return evidence.with_rulings(rulings)


@dataclass(frozen=True, kw_only=True)
class _ErraticError(NoiseSource):
    """Reruns would tell a loss of digits from bad luck. Without them, many numbers must show it."""

    recorded: Recorded

    def explain(self, evidence: Evidence, failing: list[Pair]) -> Inquiry[Evidence]:
        yield from ()
        rows, (reference, candidate) = self.recorded.results.rows, evidence.sides
        unmeasured = reference.precision.is_double and not candidate.precision.is_double
        sharing = Counter(row.stage for row in rows.values())
        showing = Counter(rows[pair].stage for pair in failing)
        rulings = {}
        for pair in failing:
            ruling, stage, few = evidence.rulings[pair], rows[pair].stage, rows[pair].is_few
            if ruling.maths is None or ruling.excess > IMPRECISE * _ERRATIC:
                continue
            if self.recorded.is_erratic(pair) and (few or 2 * showing[stage] <= sharing[stage]):
                rulings[pair] = ruling.maths
            elif unmeasured or (few and ruling.excess <= IMPRECISE**2):
                rulings[pair] = ruling.but(Verdict.INCONCLUSIVE, **UNLUCKY._asdict())
        return evidence.with_rulings(rulings)


def _undecided(reason: Reason) -> Ruling:
    return Ruling(Verdict.INCONCLUSIVE, EXACT, beyond_flip=reason is FLIPPED, **reason._asdict())
