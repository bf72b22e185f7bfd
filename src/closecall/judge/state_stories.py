"""What happened to damaged state tensors, in the words that `compare_state` uses."""

from torch import Tensor

from closecall.judge.asks import CANDIDATE, REFERENCE
from closecall.judge.links import Link, Relation, relate
from closecall.judge.state import judge_state
from closecall.model.finding import Finding
from closecall.model.trace import Trace


def tell_damage(traces: tuple[Trace, Trace], links: list[Link]) -> Finding:
    """Each tensor goes by its reference name."""
    single = [link for link in links if all(len(side.names) == 1 for side in link.sides)]
    theirs, ours = (
        {link.name: traces[side].state.tensors[link.sides[side].names[0]] for link in single}
        for side in (REFERENCE, CANDIDATE)
    )
    return judge_state(theirs, ours, ties=False)


def swapped_roles(traces: tuple[Trace, Trace], links: list[Link]) -> bool:
    """Whether the reference's tensors might be the candidate's, saved in a narrower type."""

    def values(link: Link, side: int) -> Tensor:
        return link.sides[side].join(traces[side].state.tensors.__getitem__)

    return all(
        relate(values(link, CANDIDATE), values(link, REFERENCE)) is Relation.CANDIDATE_ROUNDED
        for link in links
    )
