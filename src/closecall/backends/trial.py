"""A comparison, ready to run, and to run again with a side replaced."""

import dataclasses
from contextlib import ExitStack
from dataclasses import dataclass

from closecall.backends.build import open_side
from closecall.backends.job import Job
from closecall.judge.comparison import Options, judge_pair
from closecall.judge.driver import drive
from closecall.types.finding import Finding
from closecall.types.roles import ROLES


@dataclass(frozen=True)
class Trial:
    # The reference and the candidate, as the user gave them.
    given: tuple[object, object]
    job: Job
    options: Options

    def judge(self) -> Finding:
        with ExitStack() as stack:
            sides = {
                role: stack.enter_context(open_side(role, side, self.job))
                for role, side in zip(ROLES, self.given, strict=True)
            }
            return drive(judge_pair(self.options), sides)

    def with_side(self, index: int, side: object) -> "Trial":
        given = (side, self.given[1]) if index == 0 else (self.given[0], side)
        return dataclasses.replace(self, given=given)
