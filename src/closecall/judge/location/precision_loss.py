"""Where digits are lost: the ops at which the rounding error jumps."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from closecall.align.values import Matching, ancestors, vanishes
from closecall.judge.accuracy import IMPRECISE
from closecall.measure import sizes
from closecall.types.graph import Node, Origin
from closecall.types.precision import FLOAT32, FLOAT64
from closecall.types.trace import Trace

# Half of the way to `imprecise`, so that a loss made in two steps is caught at its first.
_NOTABLE = IMPRECISE / 2
# A position table that is off in its second digit is a loss in any dtype; rounding one to
# bfloat16 costs a twentieth of this.
_TABLE_ERROR = 1 / 32
# An op this many roundoffs from exact on its own inputs is itself the loss.
LOSSY_KERNEL = 8
_CANCELLING = {"sub", "rsub", "add", "sum", "mean", "mm", "bmm", "addmm"}
# TF32 costs some 3,000 roundings of float32. A kernel far below that did not use it.
_TF32_KERNEL = 200


@dataclass(frozen=True)
class Loss:
    """One line of code, with the worst of its nodes and the bits that all of them lose."""

    index: int
    node: Node
    bits: float
    steps: int


def _jump(nodes: list[Node], index: int, roundoff: float) -> float:
    """Bits lost by one op, beyond what its operands had lost already."""
    node = nodes[index]
    if vanishes(node) or not node.error:
        return 0.0
    before = max(
        [roundoff / 2, *(nodes[p].relative_error for p in node.parents if not vanishes(nodes[p]))]
    )
    if before == math.inf:
        return 0.0
    # Nothing loses more bits than the dtype has.
    return max(math.log2(min(node.relative_error, max(1.0, before)) / before), 0.0)


def ranked_losses(nodes: list[Node], among: Iterable[int], roundoff: float) -> list[Loss]:
    """A line that runs again and again on its own result loses a little each time."""
    lines: dict[object, list[int]] = {}
    for index in sorted(among):
        node = nodes[index]
        if node.origin is not Origin.VIEW:
            key = index if node.origin.stored else (node.place, node.op, node.output)
            lines.setdefault(key, []).append(index)
    losses = []
    for members in lines.values():
        jumps = {index: _jump(nodes, index, roundoff) for index in members}
        running: dict[int, tuple[float, int]] = {}
        for index in members:
            bits, steps = max(
                (running[p] for p in nodes[index].parents if p in running), default=(0.0, 0)
            )
            running[index] = bits + jumps[index], steps + nodes[index].steps
        last = max(members, key=lambda index: running[index][0])
        if running[last][0]:
            losses.append(Loss(last, nodes[last], *running[last]))
    return sorted(losses, key=lambda loss: (-round(loss.bits, 1), loss.index))


def _ratios(matching: Matching, among: Iterable[int]) -> dict[int, float]:
    """For matched values: the candidate's error over the reference's, in each side's own dtype."""
    candidate, reference = matching.own, matching.other
    scale = max(candidate.roundoff / reference.roundoff, 1.0)
    ratios = {}
    for index in among:
        node = candidate.nodes[index]
        if index in matching.partners and node.roundoff and not vanishes(node):
            expected = (
                max(reference.nodes[p].relative_error for p in matching.partners[index]) * scale
            )
            if expected < math.inf:
                ratios[index] = node.relative_error / max(expected, candidate.roundoff / 2)
    return ratios


def find_loss(matching: Matching, results: list[int]) -> Loss | None:
    """Both sides amplify error in the same places, so look before the first value that is worse."""
    graph = matching.own
    upstream = ancestors(graph.nodes, results)
    ratios = _ratios(matching, upstream)
    peak = max((ratio for ratio in ratios.values() if ratio < math.inf), default=0.0)
    worse = [index for index in sorted(ratios) if ratios[index] > max(_NOTABLE, peak**0.5)]
    region, pending = set(), worse[:1] or list(results)
    while pending:
        index = pending.pop()
        region.add(index)
        for parent in graph.nodes[index].parents:
            if parent not in region and ratios.get(parent, math.inf) > 2:
                pending.append(parent)
    ranked = (ranked_losses(graph.nodes, among, graph.roundoff) for among in (region, upstream))
    loss = next((losses[0] for losses in ranked if losses), None)
    in_double = all(graph.nodes[index].dtype == FLOAT64.name for index in results)
    if in_double and (loss is None or 2**loss.bits < _NOTABLE):
        # The inputs are narrower, but the result was asked for in float64.
        return next(iter(ranked_losses(graph.nodes, upstream, FLOAT64.roundoff)), loss)
    return loss


def tables(nodes: list[Node]) -> list[bool]:
    """Which values are made from positions, ids and short lists of constants alone."""
    marks: list[bool] = []
    for node in nodes:
        # A frozen model's weights are constants too.
        weights = node.origin.stored and node.roundoff > 0 and len(node.shape) > 1
        data = node.live or weights or node.origin is Origin.RANDOM
        marks.append(not data and all(marks[parent] for parent in node.parents))
    return marks


def narrow_source(nodes: list[Node], index: int) -> Node | None:
    """For a table or an index: the first value behind it that half precision has rounded."""
    if not tables(nodes)[index]:
        return None
    behind = (nodes[earlier] for earlier in sorted(ancestors(nodes, [index])))
    return next((n for n in behind if n.precision.is_half and n.error), None)


def first_notable(matching: Matching, results: list[int]) -> int | None:
    """The first large value whose error is well above the reference's, be the results sound."""
    nodes = matching.own.nodes
    ratios = _ratios(matching, ancestors(nodes, results))
    large = (i for i in sorted(ratios) if nodes[i].fingerprint.numel >= sizes.STEADY_FROM)
    return next((index for index in large if ratios[index] > LOSSY_KERNEL), None)


def hidden_losses(matching: Matching, results: list[int]) -> Iterator[tuple[int, float]]:
    """Values whose error no result shows as such: tables, and what decisions were taken on."""
    candidate, reference = matching.own, matching.other
    upstream = ancestors(candidate.nodes, results)
    scale = max(candidate.roundoff / reference.roundoff, 1.0)
    forward = [n for n in reference.nodes if n.place.phase == "forward" and not vanishes(n)]
    errors = [(node.live, node.relative_error) for node in forward if node.error < math.inf]
    worst_table = max((error for live, error in errors if not live), default=0.0)
    worst_value = max([candidate.roundoff / 2, *(error * scale for _, error in errors)])
    flipped = [
        i for i, node in enumerate(candidate.nodes) if node.flips and node.place.phase == "forward"
    ]
    ratios, is_table = _ratios(matching, flipped), tables(candidate.nodes)
    for index, node in enumerate(candidate.nodes):
        error = node.relative_error
        if node.place.phase != "forward" or vanishes(node) or error == math.inf:
            continue
        if (
            is_table[index]
            and index in upstream
            and error > max(_TABLE_ERROR, IMPRECISE * worst_table)
        ):
            yield index, error / max(worst_table, candidate.roundoff / 2)
        elif node.flips and (ratio := ratios.get(index, error / worst_value)) > IMPRECISE:
            yield index, ratio


def advice(audited: Node) -> str:
    if _used_tf32(audited):
        return f"set {without_tf32(audited)}, unless TF32 is meant"
    return "do this step in a wider dtype, or in a form that is stable"


def without_tf32(node: Node) -> str:
    if str(node.tf32).endswith("fp32_precision"):
        return f'torch.backends.{node.tf32} = "ieee"'
    return f"torch.backends.{node.tf32}.allow_tf32 = False"


def first_in_tf32(nodes: list[Node]) -> Node | None:
    """A kernel that may use TF32 need not. The jump in its error shows that it did."""
    for index, node in enumerate(nodes):
        if node.tf32 and 2 ** _jump(nodes, index, FLOAT32.roundoff) > _TF32_KERNEL:
            return node
    return None


def _used_tf32(audited: Node) -> bool:
    return audited.tf32 is not None and audited.kernel_error > _TF32_KERNEL


def explain_loss(loss: Loss, nodes: list[Node], trace: Trace, audited: Node) -> str:
    """`audited` is the loss's node from a run that checked its kernel."""
    node = loss.node
    if made := error_made(loss, nodes, trace, audited):
        return made
    cancels = node.op.rpartition(".")[2].rstrip("_").lower() in _CANCELLING
    if cancels and any(nodes[parent].error for parent in node.parents):
        return f"{node.op} cancels nearly equal terms, which magnifies their rounding error"
    return f"{node.op} magnifies the rounding error of its {node.dtype} operands"


def error_made(loss: Loss, nodes: list[Node], trace: Trace, audited: Node) -> str | None:
    """How a place makes error of its own. None if it only magnifies what it is given."""
    node = loss.node
    if node.error == math.inf:
        return f"{node.op} overflows {node.dtype}, or gives NaN, where the exact value is finite"
    if node.origin.stored:
        return "it holds the reference's values, rounded to a narrower dtype than it is stored in"
    if node.roundoff > trace.precision.roundoff:
        return f"{node.op} rounds to {node.dtype}, although the declared dtype is {trace.precision}"
    if node.precision == FLOAT32 and 2**loss.bits > 4 / FLOAT32.roundoff:
        return f"{node.op} rounds to float32, on the way to a result in float64"
    if _used_tf32(audited):
        return f"{node.op} runs in TF32, which keeps 11 of float32's 24 bits of each operand"
    at_last_step = _jump(nodes, loss.index, trace.precision.roundoff) / node.steps
    if loss.steps > 1 and loss.bits > 2 * at_last_step:
        return f"{node.op} accumulates {loss.steps:,} times in {node.dtype}, rounding at every step"
    if (kernel_error := audited.kernel_error) > LOSSY_KERNEL:
        return f"the kernel of {node.op} is {kernel_error:,.0f} roundings off on its own inputs"
    return None
