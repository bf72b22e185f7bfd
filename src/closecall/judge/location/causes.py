"""Why the sides differ, where the ops around the culprit make it evident. Never a guess."""

from collections import Counter
from collections.abc import Container, Iterable
from pathlib import PurePath

from closecall.align.names import public_module
from closecall.align.structure import source_of
from closecall.judge.location.divergence import Divergence, Fault, is_hand_written, odd_constants
from closecall.judge.location.op_words import (
    differing_settings,
    op_list,
    op_name,
    same_library,
    setting_name,
    setting_value,
    with_scalar,
)
from closecall.judge.location.relations import Known
from closecall.types.explanation import Computation
from closecall.types.graph import Node, Origin
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.wording import some

# A longer list of ops explains nothing that the source line does not.
_OPS_LISTED = 6
_GELU_CUBIC = 0.044715
_OVERFLOWING = (
    "aten.exp",
    "aten.exp_",
    "aten.exp2",
    "aten.expm1",
    "aten.cosh",
    "aten.sinh",
    "tl.exp",
    "tl.exp2",
)


def explain(found: Divergence, shared: Container[str] = ()) -> str | None:
    """`shared` names the stored tensors that the other side has too, in whatever form."""
    node = found.node
    if found.fault is Fault.OVERWRITES:
        return f"{node.op} writes over a tensor that an earlier op had saved for its backward pass"
    if found.fault is Fault.COMBINES:
        return "the results for the slices do not combine to the reference's result for the whole"
    if found.fault is Fault.SELECTS:
        return f"{node.op} takes other elements of the right value than the reference does"
    if found.fault is Fault.REARRANGES:
        return (
            f"the values are right, but {node.op} arranges them in another order than the reference"
        )
    return _change(found) or _operands(found, shared) or _ops(found) or _own_backward(found)


def known_from(found: Divergence, cause: str | None) -> Known:
    if cause is None:
        return Known.NOTHING
    if found.fault is Fault.REORDERS:
        return Known.CHANGE
    if cause == _ops(found):
        reference, candidate = _extra_ops(found)
        by_numbers = all(op.endswith(")") for op in reference + candidate)
        return Known.CHANGE if by_numbers else Known.OPS
    return Known.CHANGE if cause == _change(found) else Known.KIND


def side_by_side(computations: Iterable[Computation]) -> str:
    """The cause where nothing more particular is known."""
    return "; ".join(f"{own.role}: {own.expression}" for own in computations)


def beyond_fused(side: int, op: str, rest: list[Node]) -> str:
    """`side` runs the fused `op`, and the other side the steps."""
    line = [node for node in rest if node.place.source == rest[0].place.source][:_OPS_LISTED]
    where = f" ({short_source(rest[0])})" if rest[0].place.source else ""
    return (
        f"the {ROLES[1 - side]} agrees with the {ROLES[side]}'s {op_name(op)} "
        f"until it runs {op_list(line)}{where}"
    )


def short_source(node: Node) -> str:
    return PurePath(node.place.source or "").name


def value_title(nodes: list[Node], index: int) -> str:
    node = nodes[source_of(nodes, index)]
    if node.origin.stored:
        return node.name or "a constant"
    where = ", ".join(filter(None, (public_module(node.place.module), short_source(node))))
    return f"the result of {op_name(node.op)}" + f" ({where})" * bool(where)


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


def _change(found: Divergence) -> str | None:
    return _gelu_forms(found) or _random_draws(found) or settings_cause(found)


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
    # If the fault is in backward, whatever the forward passes drew has done no harm.
    candidate, reference = (
        [node for node in draws_of(nodes) if node.place.phase == found.node.place.phase]
        for nodes in (found.candidate, found.reference)
    )
    if bool(candidate) == bool(reference):
        return None
    role, other = ("candidate", "reference") if candidate else ("reference", "candidate")
    op = (candidate or reference)[0].op
    return f"the {role} draws random numbers here ({op}) and the {other} does not"


def settings_cause(found: Divergence) -> str | None:
    changes = differing_settings(found.match, found.node) if found.match else []
    if not found.match and (odd := odd_constants(found.candidate, found.reference)):
        changes = [("the small constant", float(f"{odd[1]:.7g}"), float(f"{odd[2]:.7g}"))]
    return "; ".join(
        f"{setting_name(name)} is {setting_value(found.node.op, name, reference)} in the reference "
        f"and {setting_value(found.node.op, name, candidate)} in the candidate"
        for name, reference, candidate in changes
    )


def _operands(found: Divergence, shared: Container[str]) -> str | None:
    candidate, reference = (
        [n.name for n in nodes if n.origin.stored and n.name and n.name not in shared]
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
    if not is_hand_written(found.node) or found.fault is Fault.OMITTED:
        return None
    function = found.node.place.function
    return f"the forward passes agree, but {function} gives another gradient than the reference"


def _computing(nodes: Iterable[Node]) -> list[Node]:
    return [n for n in nodes if n.origin in (Origin.COMPUTED, Origin.UNSHADOWED) and not n.output]


def _extra_ops(found: Divergence) -> tuple[Counter[str], Counter[str]]:
    """What only the reference runs, and what only the candidate does."""
    reference, candidate = (
        Counter(map(with_scalar, _computing(nodes))) for nodes in (found.reference, found.candidate)
    )
    return reference - candidate, candidate - reference


def _ops(found: Divergence) -> str | None:
    """Where one side runs all that the other does and more, or one op in place of another."""
    reference, candidate = map(_computing, (found.reference, found.candidate))
    if found.fault is Fault.OMITTED:
        if found.node.place.phase == "backward" and found.node.place.autograd_node:
            step = found.node.place.autograd_node
            return (
                f"in the reference a gradient flows back through {step} here; "
                "the candidate has no such step"
            )
        missing = op_list(reference if 0 < len(reference) <= _OPS_LISTED else [found.node])
        return f"the reference runs {missing} here, and the candidate has no such step"
    # Behind a value of the same op, what one side lacks may merely match elsewhere.
    if found.span is None or found.match is not None:
        return None
    # A chunk's own table has no equal, though the other side makes its whole one alike.
    if found.span.comparable is None and not all(n.parents for n in (*reference, *candidate)):
        return None
    extra = _extra_ops(found)
    for side, others in ((REFERENCE, candidate), (CANDIDATE, reference)):
        if 0 < extra[side].total() <= _OPS_LISTED and not extra[1 - side] and (others or side):
            runs, ops = "also runs" if others else "runs", ", ".join(extra[side])
            return (
                f"the {ROLES[side]} {runs} {ops} here, and the {ROLES[1 - side]} has no such step"
            )
    swapped = all(own.total() == 1 for own in extra) and not is_hand_written(found.node)
    if swapped and found.span.comparable and same_library(reference[-1], candidate[-1]):
        (expected,), (got,) = extra
        return f"the reference runs {expected} here, and the candidate {got}"
    return None
