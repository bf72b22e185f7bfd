"""The place that a report names, from a node or a tensor."""

from dataclasses import dataclass, field

from closecall.align.names import unwrapped_module
from closecall.align.structure import base_of
from closecall.types.explanation import Explanation
from closecall.types.finding import Culprit, Phase, Verdict
from closecall.types.graph import Node, Origin
from closecall.types.trace import is_argument


@dataclass(frozen=True)
class Blame:
    culprit: Culprit | None = None
    cause: str | None = None
    advice: tuple[str, ...] = ()
    # Set where the place overturns the verdict on the results.
    verdict: Verdict | None = None
    # For a loss that no result shows as such: its error over the expected one.
    excess: float | None = None
    # The programs agree and what really ran does not: a compiler or a runtime is at fault.
    in_runtime: bool = False
    # What happened to each damaged state tensor.
    damage: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    explanation: Explanation | None = None


def culprit_at(node: Node, nodes: list[Node]) -> Culprit:
    place = node.place
    if node.origin.stored:
        return (
            tensor_culprit(node.name) if node.name else Culprit(phase="state", module=place.module)
        )
    return Culprit(
        phase=place.phase,
        module=unwrapped_module(place.module or _owner_of_weights(node, nodes) or "") or None,
        op=f"{node.op} in the Triton kernel {node.kernel}" if node.kernel else node.op,
        function=place.function,
        source=place.source,
        rank=place.rank,
    )


def tensor_culprit(name: str, phase: Phase = "state") -> Culprit:
    owner = None if is_argument(name) or name.startswith("output") else name.rpartition(".")[0]
    return Culprit(phase=phase, module=owner or None, tensor=name)


def _owner_of_weights(node: Node, nodes: list[Node]) -> str | None:
    """TorchScript has no Python frames, but an op's weights still say whose it is."""
    for parent in (base_of(nodes, operand) for operand in node.parents):
        if nodes[parent].origin is Origin.PARAMETER and (name := nodes[parent].name):
            return name.rpartition(".")[0] or None
    return None
