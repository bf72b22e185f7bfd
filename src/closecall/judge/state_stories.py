"""What happened to damaged state tensors, in the words that `compare_state` uses."""

from torch import Tensor

from closecall.align.weights import Match, Relation, relate
from closecall.judge.weights import judge_state
from closecall.types.finding import Finding
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Trace


def tell_damage(traces: tuple[Trace, Trace], matches: list[Match]) -> Finding:
    """Each tensor goes by its reference name."""
    single = [match for match in matches if all(len(side.names) == 1 for side in match.sides)]
    theirs, ours = (
        {match.name: traces[side].state.tensors[match.sides[side].names[0]] for match in single}
        for side in (REFERENCE, CANDIDATE)
    )
    return judge_state(theirs, ours, ties=False)


def swapped_roles(traces: tuple[Trace, Trace], matches: list[Match]) -> bool:
    """Whether the reference's tensors might be the candidate's, saved in a narrower type."""

    def values(match: Match, side: int) -> Tensor:
        return match.sides[side].join(traces[side].state.tensors.__getitem__)

    return all(
        relate(values(match, CANDIDATE), values(match, REFERENCE)) is Relation.CANDIDATE_ROUNDED
        for match in matches
    )
