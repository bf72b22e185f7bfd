"""Which stored tensors of one side hold the values of which of the other, and in what layout.

`matcher` decides the order of the passes, for live models, checkpoints and recordings alike.
`tensors` answers its questions from the elements, and `sums` where only sums were kept.
"""

from closecall.align.weights.arrangement import Arrangement, Match
from closecall.align.weights.relation import Relation, relate
from closecall.align.weights.tensors import match_renamed, match_weights

__all__ = ["Arrangement", "Match", "Relation", "match_renamed", "match_weights", "relate"]
