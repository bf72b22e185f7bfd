"""Several sides, each judged against the first."""

from closecall.judge.many.ops import Definition
from closecall.judge.many.spellings import judge_spellings
from closecall.judge.many.summary import conclude, worst_of

__all__ = ["Definition", "conclude", "judge_spellings", "worst_of"]
