"""What happened to damaged state tensors, in the words that `compare_state` uses."""

from closecall.judge.asks import CANDIDATE, REFERENCE
from closecall.judge.links import Link
from closecall.judge.state import judge_state
from closecall.model.trace import Trace


def tell_damage(
    traces: tuple[Trace, Trace], links: list[Link]
) -> tuple[str | None, dict[str, str]]:
    """The summary, and each tensor's story under its reference name."""
    single = [link for link in links if all(len(side.names) == 1 for side in link.sides)]
    theirs, ours = (
        {link.name: traces[side].state.tensors[link.sides[side].names[0]] for link in single}
        for side in (REFERENCE, CANDIDATE)
    )
    finding = judge_state(theirs, ours, ties=False)
    return finding.cause, {
        tensor.name: tensor.detail for tensor in finding.tensors if tensor.detail
    }
