"""What happened to each tensor of a model's state."""

from closecall.judge.weights.memory import tied_names
from closecall.judge.weights.verdict import judge_state

__all__ = ["judge_state", "tied_names"]
