"""Settling the gaps for which the judge would have asked for another run."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass

import torch

from closecall.judge import sizes
from closecall.judge.accuracy import IMPRECISE
from closecall.judge.asks import CANDIDATE, REFERENCE
from closecall.judge.evidence import Evidence, Ruling, exact_gap
from closecall.judge.pairs import Pair
from closecall.judge.probes import WITHIN_NOISE
from closecall.judge.recordings.doubts import Doubt, Doubts
from closecall.judge.recordings.noise import RecordedSide
from closecall.judge.recordings.programs import Likeness, Programs
from closecall.judge.recordings.results import Results, Row
from closecall.judge.recordings.starts import Kinship, Start
from closecall.judge.recordings.updates import changed_settings, first_update
from closecall.model.dtypes import FLOAT32_ROUNDOFF, FLOAT64_ROUNDOFF
from closecall.model.finding import Verdict
from closecall.model.recording import Recordings
from closecall.model.trace import Key, Kind

# Adam divides by gradients that are all but zero, so a few elements make up most of its error,
# and by luck one side's can be this many times the other's.
ERRATIC = 100
# There float64's error grows further than a saturated real error shows: up to this share of that.
_GROWN_FLOAT64 = 1e-6
# Up to this many times the estimate of float64's noise, a gap may still be that noise.
_MAY_BE_FLOAT64 = 1e5
# In a float64 run no error can be measured, and ill-conditioning can explain this much.
_UNMEASURED = 1e-3


@dataclass(frozen=True)
class Reason:
    detail: str
    advice: str


FLIPPED = Reason(
    "it lies downstream of a near-tie that rounding flipped, and a recording has only the real "
    "run's choice",
    "keep the tensor that the decision is taken on, or record in a wider dtype or on other inputs",
)
_UNLUCKY = Reason(
    "the candidate's error is far above the reference's, which may be small by luck",
    "keep a larger tensor that this one is computed from, and record both runs in one dtype",
)
_REASONS = {
    Doubt.UNSEEN: Reason(
        "code without a shadow lies upstream, and the gap is too near the rounding noise",
        "keep tensors, not Python numbers; give a custom op an exact_rule, or record in float32",
    ),
    Doubt.LOOSE: Reason(
        "constants that only one side has (folded weights, tables, numbers read into Python) "
        "could explain the gap, and so could a small bug",
        "fold or convert inside the recording, or use closecall.compare, which can run again",
    ),
    Doubt.NEAR: Reason(
        "inputs or weights differ in their last places, which could explain the gap, and the "
        "two runs do not take the same ops",
        "load the same inputs and weights from a file in both runs, and record again",
    ),
    Doubt.NONE: Reason(
        "the gap is so small that float64's own rounding could explain it",
        "record in float32, or use closecall.compare, which can run again",
    ),
}


class Review:
    def __init__(
        self, recordings: Recordings, results: Results, evidence: Evidence, starts: list[Start]
    ) -> None:
        self._recordings, self._results, self._evidence = recordings, results, evidence
        self._sides = [RecordedSide(trace) for trace in results.traces]
        self._updated = first_update(results)
        self._coarsest = max(trace.roundoff for trace in results.traces)
        moved = max((s.gap for s in starts if s.kinship is Kinship.NEAR), default=0.0)
        # What the starting values differ by, in roundings.
        self._moved = max(moved / self._coarsest, 1.0)
        self.doubts = Doubts(recordings, evidence, starts)
        self.programs = Programs(recordings, results.traces, starts)
        self.reasons: dict[Pair, Reason] = {}

    def settle(self) -> None:
        rulings, rows = self._evidence.rulings, self._results.rows
        open_pairs = [pair for pair in rows if not rulings[pair].verdict.safe]
        for _, group in itertools.groupby(open_pairs, lambda pair: rows[pair].stage):
            pairs = list(group)
            for pair in pairs:
                self._settle(pair)
            undecided = [pair for pair in pairs if pair in self.reasons]
            if undecided and self.doubts.part_before_them(undecided):
                for pair in undecided:
                    if self.doubts.behind(pair):
                        del self.reasons[pair]
        for pair, reason in self.reasons.items():
            rulings[pair].verdict, rulings[pair].detail = Verdict.INCONCLUSIVE, reason.detail

    def settle_accuracy(self) -> None:
        """Shaken runs would tell a loss of digits from bad luck. Here many numbers must show it."""
        rulings, rows = self._evidence.rulings, self._results.rows
        lossy = self._evidence.ruled(Verdict.IMPRECISE)
        theirs, ours = (trace.roundoff for trace in self._results.traces)
        sharing = Counter(row.stage for row in rows.values())
        showing = Counter(rows[pair].stage for pair in lossy)
        for pair in lossy:
            ruling, row = rulings[pair], rows[pair]
            if ruling.excess > IMPRECISE * ERRATIC:
                continue
            few = math.prod(row.sides[CANDIDATE].value.shape) < sizes.STEADY_FROM
            if self._is_erratic(row) and (few or 2 * showing[row.stage] <= sharing[row.stage]):
                ruling.verdict = Verdict.ROUNDING
            elif theirs <= FLOAT64_ROUNDOFF < ours or (few and ruling.excess <= IMPRECISE**2):
                ruling.verdict, ruling.detail = Verdict.INCONCLUSIVE, _UNLUCKY.detail
                self.reasons[pair] = _UNLUCKY

    def _is_erratic(self, row: Row) -> bool:
        return self._updated is not None and row.stage >= self._updated

    def likeness(self, pair: Pair) -> Likeness:
        theirs, ours = (pair.nodes(side, trace) for side, trace in enumerate(self._results.traces))
        return self.programs.likeness(*theirs, *ours) if theirs and ours else Likeness(unlike=True)

    def is_changed_formula(self, pair: Pair) -> bool:
        """Several changed scalars may cancel, as a loss scale and its inverse do."""
        likeness = self.likeness(pair)
        return not likeness.unlike and len(likeness.changes) == 1

    def _settle(self, pair: Pair) -> None:
        ruling, row = self._evidence.rulings[pair], self._results.rows[pair]
        ruling.verdict = Verdict.DIFFERENT
        stepped = pair.kind is Kind.AFTER and changed_settings(self._recordings, row.stage[0])
        if stepped or self.is_changed_formula(pair):
            return
        doubt, same = self.doubts.behind(pair), self.likeness(pair).same
        over, noise, gap = self._measure(pair)
        erratic = self._is_erratic(row)
        if Doubt.FLIP in doubt:
            self.reasons[pair] = FLIPPED
            return
        if doubt:
            over, noise = over / self._moved, noise * self._moved
            explained = IMPRECISE * (ERRATIC if erratic and same else 1)
            allowed = explained if same else 0.0
            if Doubt.UNSEEN in doubt:
                # The same name may stand for another kernel, and half precision hides its bugs.
                only = doubt & ~Doubt.JUMP == Doubt.UNSEEN or same
                allowed = WITHIN_NOISE if only and self._coarsest <= FLOAT32_ROUNDOFF else 0.0
            in_doubt = over <= explained or (same and Doubt.JUMP in doubt)
        else:
            small = ruling.excess <= _MAY_BE_FLOAT64
            allowed = (1.0 if same else _GROWN_FLOAT64) if erratic else 0.0
            allowed = max(allowed, over) if same and small else allowed
            in_doubt = small or (noise > sizes.FAR_OFF and over <= 1)
        if over <= allowed and over < math.inf:
            limit = allowed * noise
            self._evidence.rulings[pair] = Ruling(limit=limit if limit < sizes.FAR_OFF else 0.0)
        elif in_doubt or (self._coarsest <= FLOAT64_ROUNDOFF and gap <= _UNMEASURED):
            jumped = Doubt.JUMP in doubt and over > IMPRECISE
            first = next(kind for kind in _REASONS if kind in doubt)
            self.reasons[pair] = FLIPPED if jumped else _REASONS[first]

    def _measure(self, pair: Pair) -> tuple[float, float, float]:
        """The exact gap in multiples of the rounding noise; that noise and the gap, relative."""
        gap = exact_gap(pair, self._evidence.sides)
        if gap is None:
            return math.inf, 0.0, math.inf
        traces, key = self._results.traces, Key(pair.kind, pair.name)
        theirs, ours = (
            self._sides[s].noise(traces[s].results[key]) for s in (REFERENCE, CANDIDATE)
        )
        exact = pair.exact(REFERENCE, traces[REFERENCE])
        noise = torch.maximum(theirs, ours) if theirs.shape == ours.shape else theirs
        relative = (sizes.relative(part, exact) for part in (noise, gap))
        return sizes.excess(gap, noise, exact), next(relative), next(relative)
