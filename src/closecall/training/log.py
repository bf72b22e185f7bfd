"""What the steps have shown so far. Its size does not depend on how many there were."""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass, field

from closecall.training.bias import Bias
from closecall.training.drift import Drift
from closecall.training.screen import Check
from closecall.types.coverage import Coverage
from closecall.types.finding import Culprit, Finding, Verdict, rank
from closecall.types.pictures import DriftPoint

# More steps than this would be closer together than a screen can show.
_MOST_DRAWN = 256


@dataclass
class Log:
    # Steps that were judged to their end.
    steps: int = 0
    passes: Counter[Check] = field(default_factory=Counter)
    updates: Counter[Check] = field(default_factory=Counter)
    # The first finding of the worst kind so far.
    decisive: Finding | None = None
    # The lowest and the highest detection limit of a full judgement.
    limits: tuple[float, float] = (math.inf, 0.0)
    # The largest gap that could have gone unjudged.
    screen_limit: float = 0.0
    # What the judged steps left out.
    coverage: Coverage = field(default_factory=Coverage)
    # Whether any bit differed in the real steps, whatever their repeats gave.
    bits_differ: bool = False
    # Steps in which every gradient is zero.
    idle_steps: int = 0
    weights_moved: bool = False
    # Optimizer state that has one name on both sides, and other values after the latest step.
    unlike_state: list[str] = field(default_factory=list)
    # How often each side's loss scaler has lowered its scale.
    overflows: tuple[int, int] = (0, 0)
    drift: Drift = field(default_factory=Drift)
    # The drift at evenly spaced steps, and at the latest.
    course: list[DriftPoint] = field(default_factory=list)
    bias: Bias = field(default_factory=Bias)
    interrupted: bool = False

    def record(self, finding: Finding) -> None:
        self.coverage |= dataclasses.replace(finding.coverage, checked=())
        if limit := finding.detection_limit:
            self.limits = min(self.limits[0], limit), max(self.limits[1], limit)
        if self.decisive is None or rank(finding) > rank(self.decisive):
            culprit = dataclasses.replace(finding.culprit or Culprit(), step=self.steps)
            self.decisive = dataclasses.replace(finding, culprit=culprit)

    def follow(self, point: DriftPoint) -> None:
        spacing = 1 << (point.steps // _MOST_DRAWN).bit_length()
        self.course = [*(old for old in self.course if (old.steps - 1) % spacing == 0), point]

    @property
    def failed(self) -> bool:
        """An inconclusive step is no reason to stop: a later one may decide."""
        found = self.decisive
        return bool(found and not found.passed and found.verdict is not Verdict.INCONCLUSIVE)
