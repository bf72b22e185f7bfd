"""What happened to each tensor of a model's state."""

from closecall.judge.state.blocks import same_tensors
from closecall.judge.state.matching import pair_names
from closecall.judge.state.memory import tied_names
from closecall.judge.state.verdict import judge_state

__all__ = ["judge_state", "pair_names", "same_tensors", "tied_names"]
