"""A comparison, ready to run, and to run again with a side replaced."""

import dataclasses
from dataclasses import dataclass

from closecall.backends.compile.fallbacks import unscripted
from closecall.backends.job import Job
from closecall.backends.registry import backends_with, open_side
from closecall.judge.comparison import Options, judge_pair
from closecall.judge.driver import drive
from closecall.types.finding import Finding
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES


@dataclass(frozen=True)
class Trial:
    # The reference and the candidate, as the user gave them.
    given: tuple[object, object]
    job: Job
    options: Options

    def judge(self) -> Finding:
        found = (backend.try_judge(self) for backend in backends_with("try_judge"))
        return next(filter(None, found), None) or self.judge_as_given()

    def judge_as_given(self) -> Finding:
        with (
            open_side(ROLES[REFERENCE], self.given[REFERENCE], self.job) as reference,
            open_side(ROLES[CANDIDATE], self.given[CANDIDATE], self.job) as candidate,
        ):
            finding = drive(judge_pair((reference, candidate), self.options))
        return finding.covering(unscripted(*self.given))

    def diagnosed(self, finding: Finding) -> Finding:
        """With what further experiments say about a fault in a compiler or another runtime."""
        # A quantised model's float form has been diagnosed already.
        if finding.verdict.safe or finding.damage:
            return finding
        diagnoses = (backend.diagnose(finding, self) for backend in backends_with("diagnose"))
        return next(filter(None, diagnoses), finding)

    def with_side(self, index: int, side: object) -> "Trial":
        given = (
            (side, self.given[CANDIDATE]) if index == REFERENCE else (self.given[REFERENCE], side)
        )
        return dataclasses.replace(self, given=given)
