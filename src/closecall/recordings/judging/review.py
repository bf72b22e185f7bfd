"""Settling the gaps for which the judge would have asked for another run."""

import itertools
import math
from collections import Counter
from typing import NamedTuple

import torch

from closecall.align.results import Pair
from closecall.judge.accuracy import IMPRECISE, judge_accuracy
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence, Ruling, exact_gap
from closecall.judge.maths import WORTH_MEASURING
from closecall.judge.probes import WITHIN_NOISE
from closecall.measure import sizes
from closecall.recordings.judging.doubts import Doubt, Doubts
from closecall.recordings.judging.noise import RecordedSide
from closecall.recordings.judging.programs import Likeness, Programs
from closecall.recordings.judging.reasons import FLIPPED, UNLUCKY, Reason, reason_for
from closecall.recordings.judging.results import Results
from closecall.recordings.judging.starts import Kinship, Start
from closecall.recordings.judging.updates import changed_settings, first_update
from closecall.recordings.records import Recordings
from closecall.types.finding import Verdict
from closecall.types.precision import FLOAT32, FLOAT64
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Key, Kind

# Adam divides by gradients that are all but zero, so a few elements make up most of its error,
# and by luck one side's can be this many times the other's.
_ERRATIC = 100
# There float64's error grows further than a saturated real error shows: up to this share of that.
_GROWN_FLOAT64 = 1e-6
# In a float64 run no error can be measured, and ill-conditioning can explain this much.
_UNMEASURED = 1e-3


class _Gap(NamedTuple):
    """Between the exact values: in multiples of the rounding noise, and as a share of them."""

    over: float
    size: float
    noise: float


class _Lines(NamedTuple):
    """In multiples of the rounding noise. Between the two nothing can be said."""

    harmless: float
    certain: float


class Review:
    def __init__(
        self, recordings: Recordings, results: Results, evidence: Evidence, starts: list[Start]
    ) -> None:
        self._recordings, self._results, self._evidence = recordings, results, evidence
        self._rows, self._rulings = results.rows, evidence.rulings
        self._sides = [RecordedSide(trace) for trace in results.traces]
        self._updated = first_update(results)
        self._coarsest = max(trace.precision.roundoff for trace in results.traces)
        moved = max((s.gap for s in starts if s.kinship is Kinship.NEAR), default=0.0)
        # What the starting values differ by, in roundings.
        self._moved = moved / self._coarsest
        self._programs = Programs(recordings, results.traces, starts)
        self.doubts = Doubts(recordings, evidence, starts)
        self.reasons: dict[Pair, Reason] = {}

    def settle_maths(self) -> None:
        open_pairs = [pair for pair in self._rows if not self._rulings[pair].verdict.safe]
        for _, group in itertools.groupby(open_pairs, lambda pair: self._rows[pair].stage):
            pairs = list(group)
            for pair in pairs:
                self._settle(pair)
            undecided = [p for p in pairs if p in self.reasons and self.doubts.behind(p)]
            if undecided and self.doubts.part_before_them(undecided):
                for pair in undecided:
                    del self.reasons[pair]
        for pair, reason in self.reasons.items():
            self._rulings[pair] = Ruling(Verdict.INCONCLUSIVE, detail=reason.detail)

    def settle_accuracy(self) -> Inquiry[None]:
        """Shaken runs would tell a loss of digits from bad luck. Here many numbers must show it."""
        pairs = [
            pair
            for pair in self._rows
            if not (self._evidence.unchanged(pair) or self.reasons.get(pair) is FLIPPED)
        ]
        before = {pair: self._rulings[pair].verdict for pair in pairs}
        yield from judge_accuracy(self._evidence, pairs)
        lossy = self._evidence.ruled(Verdict.IMPRECISE)
        theirs, ours = (trace.precision.roundoff for trace in self._results.traces)
        sharing = Counter(row.stage for row in self._rows.values())
        showing = Counter(self._rows[pair].stage for pair in lossy)
        for pair in lossy:
            ruling, stage = self._rulings[pair], self._rows[pair].stage
            if self.reasons.pop(pair, None) and ruling.excess < math.inf:
                ruling.detail = "a bug smaller than this error cannot be ruled out"
            if ruling.excess > IMPRECISE * _ERRATIC:
                continue
            few = self._rows[pair].is_few
            if self._is_erratic(pair) and (few or 2 * showing[stage] <= sharing[stage]):
                ruling.verdict = before[pair]
            elif theirs <= FLOAT64.roundoff < ours or (few and ruling.excess <= IMPRECISE**2):
                ruling.verdict = Verdict.INCONCLUSIVE
            if ruling.verdict is Verdict.INCONCLUSIVE:
                self.reasons[pair], ruling.detail = UNLUCKY, UNLUCKY.detail

    def likeness(self, pair: Pair) -> Likeness:
        theirs, ours = (pair.nodes(side, trace) for side, trace in enumerate(self._results.traces))
        return self._programs.likeness(*theirs, *ours) if theirs and ours else Likeness(unlike=True)

    def is_changed_formula(self, pair: Pair) -> bool:
        """Several changed scalars may cancel, as a loss scale and its inverse do."""
        likeness = self.likeness(pair)
        return not likeness.unlike and len(likeness.changes) == 1

    def _is_erratic(self, pair: Pair) -> bool:
        return self._updated is not None and self._rows[pair].stage >= self._updated

    def _settle(self, pair: Pair) -> None:
        """Leaves the pair `different`, unless it can pass or gets a reason to be in doubt."""
        self._rulings[pair].verdict = Verdict.DIFFERENT
        settings = pair.kind is Kind.AFTER and changed_settings(
            self._recordings, self._rows[pair].stage[0]
        )
        if self.is_changed_formula(pair) or (settings and not self.likeness(pair).same):
            return
        doubt = self.doubts.behind(pair)
        gap = self._measure(pair, typical=bool(doubt) and self._is_erratic(pair))
        if Doubt.FLIP in doubt:
            self.reasons[pair] = FLIPPED
            return
        lines = self._lines_in_doubt(pair, doubt) if doubt else self._float64_lines(pair, gap)
        if gap.over <= lines.harmless < math.inf or (doubt and self._evidence.unchanged(pair)):
            limit = lines.harmless * gap.noise
            self._rulings[pair] = Ruling(limit=limit if limit < sizes.FAR_OFF else 0.0)
        elif gap.over <= lines.certain < math.inf or (
            self._coarsest <= FLOAT64.roundoff and gap.size <= _UNMEASURED
        ):
            self.reasons[pair] = reason_for(doubt)
        elif Doubt.JUMP in doubt and self.likeness(pair).same:
            self.reasons[pair] = FLIPPED

    def _lines_in_doubt(self, pair: Pair, doubt: Doubt) -> _Lines:
        same, doubt = self.likeness(pair).same, doubt & ~Doubt.JUMP
        moved, fine = max(self._moved, 1.0), self._coarsest <= FLOAT32.roundoff
        certain = IMPRECISE * moved * (_ERRATIC if self._is_erratic(pair) else 1)
        # Last places of float32 explain little of the noise of half precision.
        reach = IMPRECISE * _ERRATIC * self._moved if doubt is Doubt.NEAR else math.inf
        if Doubt.UNSEEN in doubt:
            # The same name may stand for another kernel, and half precision hides its bugs.
            passes = fine and (same or doubt is Doubt.UNSEEN)
        elif same:
            return _Lines(min(IMPRECISE * moved, reach), certain)
        else:
            telling = not self._results.are_few and self._programs.same_epsilons
            passes = fine and doubt is Doubt.NEAR and telling
        return _Lines(min(WITHIN_NOISE * moved, reach) if passes else 0.0, min(certain, reach))

    def _float64_lines(self, pair: Pair, gap: _Gap) -> _Lines:
        """Only float64's own rounding is left to excuse the gap."""
        same, excess = self.likeness(pair).same, self._rulings[pair].excess
        unmeasured = gap.over * WORTH_MEASURING / excess if 0 < excess < math.inf else 0.0
        harmless = (1.0 if same else _GROWN_FLOAT64) if self._is_erratic(pair) else 0.0
        saturated = 1.0 if gap.noise > sizes.FAR_OFF else 0.0
        return _Lines(max(harmless, unmeasured if same else 0.0), max(unmeasured, saturated))

    def _measure(self, pair: Pair, *, typical: bool) -> _Gap:
        """`typical` goes by the median element, unless the worst are beyond any luck."""
        gap = exact_gap(pair, self._evidence.sides)
        if gap is None:
            return _Gap(math.inf, math.inf, 0.0)
        traces, key = self._results.traces, Key(pair.kind, pair.name)
        theirs, ours = (
            self._sides[s].noise(traces[s].results[key]) for s in (REFERENCE, CANDIDATE)
        )
        exact = pair.exact(REFERENCE, traces[REFERENCE])
        noise = torch.maximum(theirs, ours) if theirs.shape == ours.shape else theirs
        over, size = sizes.excess(gap, noise, exact), sizes.relative(gap, exact)
        if typical and not self._rows[pair].is_few and (counted := noise > 0).any():
            over = max(over / _ERRATIC, float((gap[counted] / noise[counted]).median()))
            noise = noise.clamp(max=float(noise[counted].median()))
        elif typical:
            over /= _ERRATIC
        return _Gap(over, size, sizes.relative(noise, exact))
