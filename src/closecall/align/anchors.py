"""Pairs of values that must correspond, from which an alignment by structure can start."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from closecall.align.names import public_module
from closecall.align.structure import NodePair, source_of
from closecall.align.values import Matching
from closecall.types.graph import Node, Origin

_Groups = Mapping[object, list[int]]


def on_the_same_line(reference: list[Node], candidate: list[Node]) -> Iterator[NodePair]:
    """Where both sides run the same code, the same op on the same line of the same module."""

    def lines(nodes: list[Node]) -> _Groups:
        groups: dict[object, list[int]] = defaultdict(list)
        for index, node in enumerate(nodes):
            place, made = node.place, node.origin in (Origin.COMPUTED, Origin.MOVED)
            # Autograd adds up a value's gradients in whatever order they arrive.
            accumulates = place.phase == "backward" and node.op in ("aten.add", "aten.add_")
            if place.source and made and not accumulates:
                line = place.phase, public_module(place.module), place.source, place.autograd_node
                groups[line, place.module and place.call_path, node.op, node.output].append(index)
        return groups

    return _paired(lines(reference), lines(candidate))


def at_the_same_weight(matching: Matching) -> Iterator[NodePair]:
    """Ops that read equal weights. If they are other ops, the values that they apply them to.

    `matching` is the candidate's.
    """
    reference, candidate = matching.other.nodes, matching.own.nodes
    own_weights = {index: node.bits for index, node in enumerate(reference) if _is_weight(node)}
    matched_weights = {
        index: reference[partners[0]].bits
        for index, partners in matching.partners.items()
        if _is_weight(candidate[index]) and index not in matching.sliced
    }
    for pair in _paired(_readers(reference, own_weights), _readers(candidate, matched_weights)):
        if reference[pair[0]].op == candidate[pair[1]].op:
            yield pair
            continue
        first, second = _applied_to(reference, pair[0]), _applied_to(candidate, pair[1])
        if first is not None and second is not None:
            yield first, second


def _is_weight(node: Node) -> bool:
    """A frozen model's weights are constants."""
    stored = node.origin in (Origin.PARAMETER, Origin.CONSTANT)
    return stored and node.precision.rounds and node.fingerprint.numel > 1


def _readers(nodes: list[Node], weights: Mapping[int, int]) -> _Groups:
    """Each op is filed under the largest weight that it reads."""
    groups: dict[object, list[int]] = defaultdict(list)
    # The gradient that a backward pass starts from is stored too, but no forward op reads it.
    read_in_forward: set[int] = set()
    for index, node in enumerate(nodes):
        if node.origin is not Origin.COMPUTED:
            continue
        sources = [source_of(nodes, parent) for parent in node.parents]
        read_in_forward.update(sources if node.place.phase == "forward" else ())
        if read := [i for i in sources if i in read_in_forward and _is_weight(nodes[i])]:
            largest = max(read, key=lambda source: nodes[source].fingerprint.numel)
            if largest in weights:
                groups[weights[largest], node.place.phase, node.output].append(index)
    return groups


def _applied_to(nodes: list[Node], index: int) -> int | None:
    """The other operand of a product with a matrix. A norm's weight can be applied at any stage."""
    sources = {parent: nodes[source_of(nodes, parent)] for parent in nodes[index].parents}
    data = [parent for parent, source in sources.items() if not _is_weight(source)]
    has_matrix = any(_is_weight(node) and len(node.shape) > 1 for node in sources.values())
    return data[0] if has_matrix and len(data) == 1 else None


def _paired(reference: _Groups, candidate: _Groups) -> Iterator[NodePair]:
    """In turn. One run against several is a whole against its chunks."""
    for key, firsts in reference.items():
        seconds = candidate.get(key, [])
        if len(firsts) == len(seconds):
            yield from zip(firsts, seconds, strict=True)
        elif 1 in (len(firsts), len(seconds)):
            yield from ((first, second) for first in firsts for second in seconds)
