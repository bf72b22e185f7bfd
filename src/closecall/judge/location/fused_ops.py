"""Looking inside a fused op, such as a softmax, where the other side spells it out.

None of the other side's steps has an equal then, so all are suspects. Torch's decomposition of the
op gives the values that lie between its operands and its result, and those clear the right steps.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from closecall.align.alignment import Alignment
from closecall.align.values import Graph, Matching, ancestors
from closecall.judge.location.divergence import Divergence, Fault
from closecall.judge.location.op_words import op_name
from closecall.measure.fingerprints import measure
from closecall.types.graph import Node, Origin
from closecall.types.roles import CANDIDATE, REFERENCE

_FUSED = frozenset(
    f"aten.{name}"
    for name in (
        *("_softmax", "_safe_softmax", "_log_softmax", "logsumexp"),
        *("_softmax_backward_data", "_log_softmax_backward_data"),
        *("native_layer_norm", "native_group_norm", "gelu", "silu", "mish", "softplus"),
        "_scaled_dot_product_flash_attention_for_cpu",
    )
)
# These can be right while most of what they read is wrong.
_PICKS = ("amax", "amin", "max", "min")


class FusedOp(NamedTuple):
    side: int
    node: int


def fused_op(alignment: Alignment, found: Divergence) -> FusedOp | None:
    """The first op of one side's steps, if it is fused and the other side does not run it."""
    if found.fault is not Fault.COMPUTES or found.match is not None:
        return None
    steps = [_computing(*both) for both in zip(alignment.nodes, found.steps, strict=True)]
    for side in (REFERENCE, CANDIDATE) if all(steps) else ():
        op = alignment.nodes[side][steps[side][0]].op
        if op in _FUSED and all(alignment.nodes[1 - side][i].op != op for i in steps[1 - side]):
            return FusedOp(side, steps[side][0])
    return None


def uncleared_steps(
    alignment: Alignment, found: Divergence, fused: FusedOp, values: Mapping[int, Tensor]
) -> list[Node]:
    """The other side's steps that lead to no value inside the op. Empty if nothing was learnt.

    `values` has the fused op's exact operands.
    """
    node, other = alignment.nodes[fused.side][fused.node], 1 - fused.side
    if not all(parent in values for parent in node.parents):
        return []
    graph, nodes = alignment.graphs[other], alignment.nodes[other]
    inside = Graph(_inside(node, [values[parent] for parent in node.parents]), graph.roundoff)
    equal, steps = Matching(graph, inside).partners, _computing(nodes, found.steps[other])
    right = [
        i for i in steps if i in equal and nodes[i].scale and op_name(nodes[i].op) not in _PICKS
    ]
    cleared = ancestors(nodes, right)
    return [nodes[index] for index in steps if right and index not in cleared]


def _computing(nodes: list[Node], steps: Sequence[int]) -> list[int]:
    return [i for i in steps if nodes[i].origin is Origin.COMPUTED and nodes[i].live]


def _inside(node: Node, operands: list[Tensor]) -> list[Node]:
    """A node for each value on the way. None at all unless they lead to the op's own result."""
    op = getattr(torch.ops.aten, node.op.removeprefix("aten.")).default
    settings, tensors = dict(node.settings), iter(operands)
    arguments: dict[str, Any] = {}
    for argument in op._schema.arguments:
        if argument.name in settings:
            arguments[argument.name] = settings[argument.name]
        elif "Tensor" in str(argument.type):
            arguments[argument.name] = next(tensors, None)
    for name, value in (("half_to_float", False), ("input_dtype", torch.float64)):
        if any(argument.name == name for argument in op._schema.arguments):
            arguments[name] = value
    positional = [
        arguments.pop(argument.name, argument.default_value)
        for argument in op._schema.arguments
        if not argument.kwarg_only
    ]
    with _Decomposing(node) as mode:
        op(*positional, **arguments)
    result = Graph([dataclasses.replace(node, parents=())], node.roundoff)
    return mode.nodes if Matching(result, Graph(mode.nodes, node.roundoff)).partners else []


class _Decomposing(TorchDispatchMode):
    def __init__(self, fused: Node) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fused = fused
        self.nodes: list[Node] = []

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        from torch._decomp import decomposition_table

        fused = str(op.overloadpacket) in _FUSED and op in decomposition_table
        decompose = decomposition_table[op] if fused else op.decompose
        with self:
            if (result := decompose(*args, **kwargs or {})) is not NotImplemented:
                return result
        result = op(*args, **kwargs or {})
        for value in result if isinstance(result, tuple) else (result,):
            if isinstance(value, Tensor) and value.is_floating_point() and not op.is_view:
                place, precision = self._fused.place, self._fused.precision
                made = str(op), Origin.COMPUTED, place, (), value.shape, value.stride(), precision
                self.nodes.append(Node(*made, *measure(value, None)))
        return result
