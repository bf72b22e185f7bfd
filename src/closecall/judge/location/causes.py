"""Why the sides part, where the ops around the culprit make it evident. Never a guess."""

from collections.abc import Iterable

from closecall.judge.location.divergence import Divergence, Fault, differing_settings, odd_constants
from closecall.judge.location.op_words import op_list, setting_name, setting_value, with_scalar
from closecall.types.graph import Node, Origin
from closecall.types.wording import some

# A longer list of ops explains nothing that the source line does not.
_OPS_LISTED = 6
_GELU_CUBIC = 0.044715
_OVERFLOWING = ("aten.exp", "aten.exp_", "aten.exp2", "aten.expm1", "aten.cosh", "aten.sinh")


def explain(found: Divergence) -> str | None:
    node = found.node
    if found.fault is Fault.OVERWRITES:
        return f"{node.op} writes over a tensor that an earlier op had saved for its backward pass"
    if found.fault is Fault.COMBINES:
        return "the results for the slices do not combine to the reference's result for the whole"
    if found.fault is Fault.REARRANGES:
        return (
            f"the values are right, but {node.op} arranges them in another order than the reference"
        )
    for explanation in (_gelu_forms, _random_draws, _settings, _operands, _own_backward, _ops):
        if cause := explanation(found):
            return cause
    return None


def draws_of(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.origin is Origin.RANDOM]


def overflows_float64(nodes: list[Node], among: Iterable[int]) -> Node | None:
    """The op that first leaves the range of every float type, if that is what went wrong."""
    for index in sorted(among):
        node = nodes[index]
        if node.fingerprint.extremes and not any(
            nodes[p].fingerprint.extremes for p in node.parents
        ):
            if node.op in _OVERFLOWING:
                return node
            if node.origin is Origin.COMPUTED and node.live:
                return None
    return None


def _gelu_forms(found: Divergence) -> str | None:
    def form(nodes: tuple[Node, ...]) -> str | None:
        for node in nodes:
            settings = dict(node.settings)
            if node.op == "aten.gelu":
                return "tanh" if settings["approximate"] == "tanh" else "erf"
            if _GELU_CUBIC in settings.values():
                return "tanh"
            if node.op == "aten.erf":
                return "erf"
        return None

    reference, candidate = form(found.reference), form(found.candidate)
    if reference and candidate and reference != candidate:
        return (
            f"the reference uses the {reference} form of GELU, the candidate the {candidate} form"
        )
    return None


def _random_draws(found: Divergence) -> str | None:
    candidate, reference = draws_of(found.candidate), draws_of(found.reference)
    if bool(candidate) == bool(reference):
        return None
    role, other = ("candidate", "reference") if candidate else ("reference", "candidate")
    op = (candidate or reference)[0].op
    return f"the {role} draws random numbers here ({op}) and the {other} does not"


def _settings(found: Divergence) -> str | None:
    changes = differing_settings(found.node, found.twin) if found.twin else []
    if not found.twin and (odd := odd_constants(found.candidate, found.reference)):
        changes = [("the small constant", float(f"{odd[1]:.7g}"), float(f"{odd[2]:.7g}"))]
    return "; ".join(
        f"{setting_name(name)} is {setting_value(found.node.op, name, reference)} in the reference "
        f"and {setting_value(found.node.op, name, candidate)} in the candidate"
        for name, reference, candidate in changes
    )


def _operands(found: Divergence) -> str | None:
    candidate, reference = (
        [n.name for n in nodes if n.origin.stored and n.name]
        for nodes in (found.candidate, found.reference)
    )
    if candidate and reference:
        return (
            f"the reference uses {some(reference)} here; "
            f"the candidate other values, {some(candidate)}"
        )
    if candidate or reference:
        role, other = ("candidate", "reference") if candidate else ("reference", "candidate")
        return (
            f"the {role} uses {some(candidate or reference)} here; the {other} has no such values"
        )
    return None


def _own_backward(found: Divergence) -> str | None:
    function = found.node.place.function or ""
    if found.node.place.phase == "backward" and function.endswith(".backward"):
        if found.fault is Fault.OMITTED:
            return None
        return f"the forward passes agree, but {function} gives another gradient than the reference"
    return None


def _ops(found: Divergence) -> str | None:
    def listed(nodes: tuple[Node, ...]) -> str:
        computed = (
            n for n in nodes if n.origin in (Origin.COMPUTED, Origin.UNSHADOWED) and not n.output
        )
        return op_list(computed)

    reference, candidate = listed(found.reference), listed(found.candidate)
    if found.fault is Fault.OMITTED:
        return (
            f"the reference runs {with_scalar(found.node)} here, and the candidate has no such step"
        )
    same_module = (
        found.candidate
        and found.reference
        and found.candidate[-1].place[:2] == found.reference[-1].place[:2]
    )
    if (
        same_module
        and candidate != reference
        and candidate
        and reference
        and max(candidate.count(", "), reference.count(", ")) < _OPS_LISTED
    ):
        return f"here the reference runs {reference}; the candidate runs {candidate}"
    return None
