"""The order of a search: the example, the plan, and the narrowing of the first failure."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from closecall.fuzzing.example import Example
from closecall.fuzzing.narrowing import Failure, narrowed
from closecall.fuzzing.plan import growth, plan, quicker
from closecall.fuzzing.runner import Runner
from closecall.fuzzing.trials import Outcome, Status
from closecall.fuzzing.variations import REDRAWN, SIZES, Change, Variation
from closecall.host.progress import Progress
from closecall.types.finding import Verdict

# Variations with several changes, for each second of the budget.
_MIXES_PER_SECOND = 0.5
# If fewer trials than this would fit in the budget, they start from a smaller example.
_TRIALS = 200
# No single larger size may take more than this share of the budget.
_SHARE_OF_ONE = 0.15


@dataclass
class Search:
    example: Example
    runner: Runner
    budget: float
    # The example's own outcome is under the empty variation.
    outcomes: dict[Variation, Outcome] = field(default_factory=dict)
    failure: Failure | None = None
    # Smaller sizes that every variation takes on, unless it sets that size itself.
    _base: Variation = ()
    _attempts: dict[Variation, Outcome] = field(default_factory=dict)

    def run(self) -> None:
        with Progress() as progress:
            progress.say("judging the example")
            first = self.outcomes[()] = self.runner.start()
            if first.status is Status.FAILED:
                self.failure = Failure((), first)
            elif first.status is not Status.UNFINISHED:
                self.failure = self._first_failure(first, progress)
            if self.failure and self.failure.variation:
                progress.say("narrowing the failure")
                self.failure = narrowed(self.example, self.failure, self._attempt)

    def _first_failure(self, first: Outcome, progress: Progress) -> Failure | None:
        if base := quicker(self.example, self.runner.survey, first.seconds * _TRIALS / self.budget):
            outcome = self.outcomes[base] = self._attempt(base)
            if outcome.status is Status.FAILED:
                return Failure(base, outcome)
            self._base = base if outcome.status is Status.PASSED else ()
        mixes = int(min(self.budget, 1e6) * _MIXES_PER_SECOND)
        planned = plan(self.example, self.runner.survey, first.configurations, mixes)
        started: list[Variation] = []

        def affordable() -> Iterator[tuple[Variation, float]]:
            for variation in planned:
                if self._expected_seconds(variation) > _SHARE_OF_ONE * self.budget:
                    self.outcomes[variation] = Outcome(Status.UNFINISHED)
                else:
                    started.append(variation)
                    yield self._on_base(variation), growth(variation)

        with contextlib.closing(self.runner.run_all(affordable())) as outcomes:
            for index, outcome in enumerate(outcomes):
                progress.say(f"variation {index + 1:,} of {len(planned):,}")
                variation = self._on_base(started[index])
                outcome = self.outcomes[started[index]] = self._confirmed(variation, outcome)
                if outcome.status is Status.FAILED:
                    return Failure(variation, outcome)
        return None

    def _on_base(self, variation: Variation) -> Variation:
        targets = [change.target for change in variation]
        return (*(change for change in self._base if change.target not in targets), *variation)

    def _expected_seconds(self, variation: Variation) -> float:
        """From the trial that came nearest to it in the same size."""
        if growth(variation) <= 4:
            return 0.0
        alike = [
            (growth(other), outcome.seconds)
            for other, outcome in self.outcomes.items()
            if other and other[0][:2] == (SIZES, variation[0].target) and outcome.seconds
        ]
        nearest, seconds = max(alike, default=(1.0, 0.0))
        return seconds * growth(variation) / nearest

    def _attempt(self, variation: Variation) -> Outcome:
        if variation not in self._attempts:
            outcome = self.runner.run(variation, growth(variation))
            self._attempts[variation] = self._confirmed(variation, outcome)
        return self._attempts[variation]

    def _confirmed(self, variation: Variation, outcome: Outcome) -> Outcome:
        """Among hundreds of trials, a few numbers will round badly by chance, but not twice."""
        finding = outcome.finding
        if outcome.status is not Status.FAILED or not finding:
            return outcome
        if finding.verdict is not Verdict.IMPRECISE:
            return outcome
        again = self.runner.run((*variation, Change(REDRAWN)), growth(variation))
        if again.status is not Status.PASSED:
            return outcome
        return Outcome(Status.PASSED, again.finding, "imprecise, but not on nearby values")
