"""The two ways to find out whether a source of noise explains a gap: remove it, or perturb it."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from closecall.align.results import Pair
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence, Ruling, Test
from closecall.judge.moves import BATCHES, Moves, Rerun
from closecall.judge.observed import observe, side_by_side, with_exact_run
from closecall.types.finding import Verdict
from closecall.types.trace import Capability


@dataclass(frozen=True, kw_only=True)
class NoiseSource:
    # For the progress line.
    name: str
    # The test whose failures it can explain.
    test: Test
    # It is skipped unless both sides have this.
    needs: Capability = Capability.RERUNS

    def explain(self, evidence: Evidence, failing: list[Pair]) -> Inquiry[Evidence]:
        """The evidence, with new rulings for what this source explains."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Removed(NoiseSource):
    """Run again without the noise, and see whether the gap goes with it."""

    # What to change in one side's `RunRequest`. Empty if that side is free of this noise.
    changes: Callable[[Evidence, int], Mapping[str, Any]]
    # Set if the change asks another question than the user's. Then it is kept only if it helps,
    # this note is added, and the rounding errors stay as they were measured.
    note: str | None = None

    def explain(self, evidence: Evidence, failing: list[Pair]) -> Inquiry[Evidence]:
        changes = [self.changes(evidence, runs.side) for runs in evidence.sides]
        if not any(changes):
            return evidence
        sides = []
        for runs, own in zip(evidence.sides, changes, strict=True):
            if own and self.note:
                runs = yield from with_exact_run(runs, self.name, **own)
            elif own:
                request = dataclasses.replace(runs.request, **own)
                runs = yield from observe(runs.side, runs.source, request, runs.plain)
            sides.append(runs)
        trial = dataclasses.replace(evidence, sides=side_by_side(*sides))
        tested = [pair for pair, ruling in evidence.rulings.items() if ruling.test is self.test]
        trial = trial.with_rulings({pair: self.test.rule(trial, pair, None) for pair in tested})
        if self.note is None:
            return trial
        still_failing = sum(not trial.rulings[pair].verdict.safe for pair in tested)
        return trial.with_note(self.note) if still_failing < len(failing) else evidence


@dataclass(frozen=True, kw_only=True)
class Perturbed(NoiseSource):
    """Add more of the noise in the shadow, and see whether the results move as far as the gap."""

    # Empty if the sides are free of this noise.
    reruns: Callable[[Evidence, list[Pair]], list[Rerun]]
    # In multiples of the move: a gap up to `harmless` is explained, and one beyond `certain` is
    # not. In between it is `inconclusive`, for the reason `undecided`, formatted with the multiple.
    harmless: float
    certain: float = 0.0
    undecided: str = ""
    # Added if no result is left `different`.
    note: str | None = None

    def explain(self, evidence: Evidence, failing: list[Pair]) -> Inquiry[Evidence]:
        if not (reruns := self.reruns(evidence, failing)):
            return evidence
        moves, pending = Moves(reruns, self.harmless, self.name), failing
        rulings: dict[Pair, Ruling] = {}
        for count in BATCHES:
            yield from moves.add(pending, count)
            rulings |= {pair: self.test.rule(evidence, pair, moves) for pair in pending}
            pending = [pair for pair in pending if rulings[pair].excess > self.harmless]
            if moves.cannot_explain(rulings[pair].excess for pair in pending):
                break
        for pair in pending:
            if (excess := rulings[pair].excess) <= self.certain:
                detail = self.undecided.format(excess)
                rulings[pair] = rulings[pair].but(Verdict.INCONCLUSIVE, detail=detail)
        evidence = evidence.with_rulings(rulings)
        if self.note and not evidence.ruled(Verdict.DIFFERENT):
            return evidence.with_note(self.note)
        return evidence
