"""Does one side repeat itself, and if not, why not?"""

from closecall.judge.runs.tally import Tally, repeat
from closecall.judge.runs.verdict import Repeatability, judge_runs

__all__ = ["Repeatability", "Tally", "judge_runs", "repeat"]
