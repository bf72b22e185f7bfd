"""The tensor, cast or sum whose rounding is the error that a later op only brings out."""

from closecall.align.names import unwrapped
from closecall.align.structure import base_of
from closecall.align.values import Matching, vanishes
from closecall.judge.accuracy import IMPRECISE, WITHIN_NOISE
from closecall.judge.location.culprits import Blame, culprit_at
from closecall.judge.location.op_words import op_name
from closecall.judge.location.suspects import only_moves
from closecall.types.graph import Node, Origin
from closecall.types.wording import size

_ADDS = ("add", "sub", "rsub")
# Nearly every term is lost from a sum that is this many roundoffs larger than it.
_ABSORBED = 2


def origin_of_loss(matching: Matching, index: int) -> Blame | None:
    """None if the error at this node is not mostly one earlier node's."""
    nodes = matching.own.nodes
    chain = _error_chain(nodes, index)
    # An op that magnifies an error from a coarser dtype is not where the digits were lost.
    coarse = [
        p for p in nodes[index].parents if nodes[p].relative_error > IMPRECISE * nodes[p].roundoff
    ]
    if len(chain) == 1 and coarse:
        chain += _error_chain(nodes, max(coarse, key=lambda parent: nodes[parent].relative_error))
    return _narrowed(matching, chain) or _absorbed(nodes, chain)


def _error_chain(nodes: list[Node], index: int) -> list[int]:
    """From a node backwards, through each operand that brings most of the error with it."""
    chain = [index]
    while True:
        node = nodes[chain[-1]]
        # A sum passes an error on as it is, and a product in proportion.
        adds = only_moves(node) or op_name(node.op) in _ADDS
        errors = {
            i: nodes[i].error if adds else nodes[i].relative_error
            for i in (chain[-1], *node.parents)
            if i == chain[-1] or not vanishes(nodes[i])
        }
        own = errors.pop(chain[-1])
        worst = max(errors, key=errors.__getitem__, default=None)
        if worst is None or not errors[worst] or WITHIN_NOISE * errors[worst] < own:
            return chain
        chain.append(worst)


def _narrowed(matching: Matching, chain: list[int]) -> Blame | None:
    """The chain starts at a value that the reference holds only in a finer dtype."""
    nodes = matching.own.nodes
    node, holders = nodes[chain[-1]], matching.holders(chain[-1])
    if not holders or not all(node.precision.coarser_than(other.precision) for other in holders):
        return None
    finer = holders[0].dtype
    # A side that is coarser all through has not chosen to round this value.
    chosen = (
        node.roundoff > matching.own.roundoff or matching.own.roundoff <= matching.other.roundoff
    )
    if node.origin.stored and node.name and (chosen or node.origin is Origin.CONSTANT):
        name = unwrapped(node.name)
        cause = (
            f"{name} is stored in {node.dtype}, where the reference has {finer}; "
            f"that rounds its values by {size(node.error)}"
        )
        return Blame(culprit_at(node, nodes), cause, (f"keep {name} in {finer}",))
    if node.op == "aten._to_copy" and chosen and len(chain) > 1:
        cause = (
            f"this cast to {node.dtype} rounds a value that the reference keeps in {finer}, "
            f"and {nodes[chain[0]].op} brings that error out"
        )
        return Blame(culprit_at(node, nodes), cause, (f"keep this value in {finer}",))
    return None


def _absorbed(nodes: list[Node], chain: list[int]) -> Blame | None:
    """Most of the chain's sums add a term that is below the spacing of their dtype."""
    sums = [
        i
        for i in chain[1:] or chain
        if nodes[i].origin is Origin.COMPUTED and len(nodes[i].parents) == 2
    ]
    shares = {i: share for i in sums if (share := _share_of_term(nodes, i)) is not None}
    lost = [i for i, share in shares.items() if share < _ABSORBED * nodes[i].roundoff]
    if 2 * len(lost) <= len(sums):
        return None
    node, share = nodes[lost[0]], shares[lost[0]]
    total = nodes[base_of(nodes, max(nodes[lost[-1]].parents, key=lambda p: nodes[p].scale))]
    name = unwrapped(total.name) if total.name else "the running value"
    times = f", {len(lost):,} times over" if len(lost) > 1 else ""
    cause = (
        f"the update is {size(share)} of {name}, less than the spacing of {node.dtype} "
        f"({size(2 * node.roundoff)}), so most of it rounds away{times}"
    )
    wider = "float32" if node.precision.is_half else "float64"
    return Blame(
        culprit_at(node, nodes), cause, (f"keep {name} in {wider}, and cast only the result",)
    )


def _share_of_term(nodes: list[Node], index: int) -> float | None:
    node = nodes[index]
    alpha = dict(node.settings).get("alpha")
    first, second = (nodes[parent].scale for parent in node.parents)
    term, total = sorted((first, second * (abs(alpha) if isinstance(alpha, float) else 1.0)))
    return term / total if term and op_name(node.op) in _ADDS else None
