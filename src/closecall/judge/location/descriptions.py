"""From a divergence to the culprit, the cause and the two computations that a report shows."""

import dataclasses
import math

from closecall.align.alignment import Alignment
from closecall.align.names import public_module, unwrapped
from closecall.align.results import Pair
from closecall.align.structure import source_of
from closecall.align.values import ancestors
from closecall.judge.evidence import Evidence
from closecall.judge.location import causes, orderings, other_sizes, relations
from closecall.judge.location.culprits import Blame, culprit_at, tensor_culprit
from closecall.judge.location.divergence import Divergence, Fault
from closecall.judge.location.expressions import Writer
from closecall.judge.location.reordering import reordering_cause
from closecall.judge.location.spans import Spans
from closecall.types.explanation import Computation, Explanation
from closecall.types.finding import Culprit, Phase, Verdict
from closecall.types.graph import IGNORES_GRADIENT, Node, Origin
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Kind

_PARTS_SHOWN = 8
_PHASES: dict[Kind, Phase] = {
    Kind.OUTPUT: "forward",
    Kind.GRADIENT: "backward",
    Kind.AFTER: "state",
}


def described(evidence: Evidence, pairs: list[Pair], found: Divergence | None) -> Blame:
    if found is None:
        return at_result(evidence, pairs[0])
    alignment = evidence.alignment
    nodes = alignment.nodes[CANDIDATE]
    if pairs and all(evidence.rulings[pair].excess == math.inf for pair in pairs):
        results = [
            i for pair in pairs for i in pair.nodes(CANDIDATE, evidence.sides[CANDIDATE].exact)
        ]
        if node := causes.overflows_float64(nodes, ancestors(nodes, results)):
            overflow = (
                f"{node.op} overflows even float64, so the maths beyond it could not be compared"
            )
            return Blame(culprit_at(node, nodes), overflow, verdict=Verdict.IMPRECISE)
    around = _around_a_missing_step(alignment, found) if found.fault is Fault.OMITTED else []
    culprit = _culprit(alignment, found, around)
    computations = tuple(
        _with_lines(
            own, around if own.role == "candidate" else _next_in_reference(alignment, found)
        )
        for own in writer(alignment, found).computations(found.span and found.span.ends, found.node)
    )
    second_order = _second_derivative(alignment, found, around)
    shared = {
        name
        for side in (REFERENCE, CANDIDATE)
        for name in evidence.pairing.matched(side, settled=True)
    }
    cause = (
        second_order.cause
        or (found.reordering and reordering_cause(nodes, found.reordering))
        or causes.explain(found, shared)
        or _parts_in_another_order(evidence, found)
        or _other_operand(alignment, found)
    )
    explanation = Explanation(op=culprit.op, source=culprit.source, computations=computations)
    cause = cause or causes.side_by_side(computations) or None
    return Blame(culprit, cause, second_order.advice, explanation=explanation)


def writer(alignment: Alignment, found: Divergence) -> Writer:
    return Writer(alignment, found.steps, views=found.fault in (Fault.REARRANGES, Fault.SELECTS))


def at_result(evidence: Evidence, pair: Pair) -> Blame:
    """Every value has a match, so the results are those values in other places."""
    culprit, alignment = tensor_culprit(pair.name, _PHASES[pair.kind]), evidence.alignment
    if not all(pair.present(runs.side, runs.exact) for runs in evidence.sides):
        return Blame(culprit)
    reference, candidate = (pair.exact(runs.side, runs.exact) for runs in evidence.sides)
    related = relations.relation if reference.shape == candidate.shape else other_sizes.unshared
    cause = (text := related(reference, candidate)) and f"the candidate's value {text}"
    own, made = (pair.nodes(runs.side, runs.exact) for runs in evidence.sides)
    nodes = alignment.nodes[CANDIDATE]
    if not made or nodes[made[0]].origin.stored:
        return Blame(culprit, cause)
    culprit = dataclasses.replace(culprit_at(nodes[made[0]], nodes), tensor=pair.name)
    if not own:
        return Blame(culprit, cause)
    ends = own[0], made[0]
    steps = orderings.moves_to(alignment.by_value(), ends)
    computations = Writer(alignment, steps, views=True).computations(ends, nodes[made[0]])
    explanation = Explanation(op=culprit.op, source=culprit.source, computations=computations)
    return Blame(culprit, cause, explanation=explanation)


def _culprit(alignment: Alignment, found: Divergence, around: list[Node]) -> Culprit:
    reference, candidate = alignment.nodes
    if found.fault is Fault.OMITTED:
        culprit = culprit_at(found.node, reference)
        for node in candidate if culprit.phase == "backward" else ():
            if node.op == IGNORES_GRADIENT and _is_near(node, culprit.module):
                return culprit_at(node, candidate)
        # The fix goes into the candidate's code, so its line is named if it is known.
        functions = {node.place.function for node in reference}
        own = [node for node in around if node.place.function not in functions]
        own += [node for node in around if public_module(node.place.module) == culprit.module]
        place = next(
            (node.place for node in own if _is_near(node, culprit.module)), found.node.place
        )
        return dataclasses.replace(culprit, function=place.function, source=place.source)
    culprit = culprit_at(found.node, candidate)
    if culprit.module or any(node.place.module for node in candidate):
        return culprit
    # A frozen or exported program has no modules, but the reference's step is in one.
    made = [found.match] if found.match else [n for n in found.reference if not n.origin.stored]
    return (
        dataclasses.replace(culprit, module=culprit_at(made[0], reference).module)
        if made
        else culprit
    )


def _is_near(node: Node, module: str | None) -> bool:
    """In that module, or in one that holds it."""
    own = public_module(node.place.module)
    return own is None or f"{module}.".startswith(f"{own}.")


def _around_a_missing_step(alignment: Alignment, found: Divergence) -> list[Node]:
    """The candidate's ops between which the step belongs; for a gradient, its forward ops."""
    reference, candidate = alignment.nodes
    around = []
    if (forward := _forward_op(reference, found.node)) is not None:
        equal = alignment.by_value(REFERENCE).partners.get(forward, ())
        made = [source_of(candidate, index) for index in equal[:1]]
        readers = (n for n in candidate if any(source_of(candidate, p) in made for p in n.parents))
        reader = next((node for node in readers if node.origin is Origin.COMPUTED), None)
        around = [*(candidate[index] for index in made), *filter(None, [reader])]
    elif found.span:
        readers_of_end = Spans(alignment).readers(found.span.ends)
        around = [candidate[source_of(candidate, found.span.ends[CANDIDATE])]]
        around += (candidate[index] for _, index in readers_of_end[:1])
    return [node for node in around if node.place.source and not node.origin.stored]


def _next_in_reference(alignment: Alignment, found: Divergence) -> list[Node]:
    """Where the candidate takes a step of its own, the reference's op just after it or before it.

    The one after it counts only in the step's module: beyond that, it may be any other code.
    """
    if found.span is None:
        return []
    nodes, module = alignment.nodes[REFERENCE], public_module(found.node.place.module)
    after = (nodes[index] for index, _ in Spans(alignment).readers(found.span.ends))
    here = [node for node in after if public_module(node.place.module) == module]
    before = nodes[source_of(nodes, found.span.ends[REFERENCE])]
    return [n for n in (*here, before) if n.origin is not Origin.VIEW and not n.origin.stored][:1]


def _forward_op(nodes: list[Node], node: Node) -> int | None:
    """The node of which a backward op takes the derivative."""
    if node.forward_index is None:
        return None
    made = (i for i in range(node.forward_index, len(nodes)) if not nodes[i].origin.stored)
    return next(made, None)


def _with_lines(computation: Computation, around: list[Node]) -> Computation:
    """A gradient goes missing in a line of the forward pass, so that is the one to show."""
    lines = tuple(filter(None, dict.fromkeys(node.place.source for node in around)))
    is_forward = all(node.place.phase == "forward" for node in around)
    replaces = lines and is_forward and computation.role == ROLES[CANDIDATE]
    return dataclasses.replace(
        computation, sources=lines if replaces else computation.sources or lines
    )


def _second_derivative(alignment: Alignment, found: Divergence, around: list[Node]) -> Blame:
    """The fault is in the derivative of a backward pass."""
    nodes = alignment.nodes[REFERENCE if found.fault is Fault.OMITTED else CANDIDATE]
    forward = _forward_op(nodes, found.node)
    if forward is None or nodes[forward].place.phase != "backward":
        return Blame()
    module = found.node.place.module
    by_hand = (
        n.place.function
        for n in (*around, *alignment.nodes[CANDIDATE])
        if n.place.module == module and str(n.place.function).endswith(".backward")
    )
    cause = "the first derivatives agree, but the second derivatives do not"
    if (function := next(by_hand, None)) is None:
        return Blame(cause=cause)
    if found.fault is Fault.OMITTED:
        cause += f": no gradient flows back through some value that {function} reads"
    name = function.removesuffix(".backward")
    return Blame(cause=cause, advice=(f"run torch.autograd.gradgradcheck on {name}.apply",))


def _parts_in_another_order(evidence: Evidence, found: Divergence) -> str | None:
    """The fault is in a module whose fused weight has its parts in an order of its own."""
    registered = list(evidence.plain[REFERENCE].state.tensors)
    module, nodes = public_module(found.node.place.module), evidence.alignment.nodes[CANDIDATE]
    read = {nodes[index].name for index in ancestors(nodes, found.steps[CANDIDATE])}
    for match in evidence.pairing.matches:
        parts, fused = (side.names for side in match.sides)
        inside = module is None or unwrapped(fused[0]).startswith(f"{module}.")
        reordered = len(fused) == 1 and list(parts) != sorted(parts, key=registered.index)
        if inside and reordered and fused[0] in read:
            order = ", ".join(parts[:_PARTS_SHOWN]) + ", …" * (len(parts) > _PARTS_SHOWN)
            return f"{fused[0]} holds the reference's tensors in the order {order}"
    return None


def _other_operand(alignment: Alignment, found: Divergence) -> str | None:
    """Both sides run the same op, and one gives it another value, which is right in itself."""
    (reference, candidate), matching = alignment.nodes, alignment.by_value()
    if found.span is None or found.match is not reference[found.span.ends[REFERENCE]]:
        return None
    for r, c in alignment.structure.corresponding(found.span.ends):
        stored = reference[source_of(reference, r)].origin.stored
        known = c in matching.partners and (stored or r in alignment.by_value(REFERENCE).partners)
        if known and reference[r].shape == candidate[c].shape and not matching.same_value(c, r):
            held, own = causes.value_title(reference, r), causes.value_title(candidate, c)
            given = causes.value_title(reference, matching.partners[c][0])
            if own == held != given:
                return f"the candidate's {own} holds the reference's {given}"
            if own != held:
                equal = "" if own == given else f", which equals the reference's {given}"
                return f"the reference reads {held} here, and the candidate {own}{equal}"
    return None
