"""Following blame back from one side's wrong results, as far as its values are unmatched."""

import copy
from collections.abc import Container, Sequence

from closecall.align.values import Matching
from closecall.types.graph import Node, Origin

_GATHERS = ("aten.index", "aten.index_select", "aten.gather", "aten.embedding")


def only_moves(node: Node) -> bool:
    return node.origin in (Origin.VIEW, Origin.MOVED)


class Suspects:
    """Unmatched values with a path of unmatched values to a wrong result, in the order they ran."""

    def __init__(
        self,
        matching: Matching,
        results: Sequence[Sequence[int]],
        cotangents: Sequence[int],
        *,
        right: Container[int] = (),
        patched: Container[int] = (),
    ) -> None:
        """`results` has the nodes of each wrong result; `cotangents` is empty for forward ones.

        `right` are further nodes that are known to be right. `patched` ones were made to match,
        which proves nothing about their operands.
        """
        self.matching, self.nodes = matching, matching.own.nodes
        matched = [i in matching.partners or i in right for i in range(len(self.nodes))]
        self._results_reached = reach = self._reach(results, matched)
        proven = self._proven(matched, patched)
        unmatched = [index for index, bits in enumerate(reach) if bits and not matched[index]]
        self._flow = self.descendants(cotangents) if cotangents else None
        self._take([index for index in unmatched if not proven[index]] or unmatched)

    def __contains__(self, index: int) -> bool:
        return index in self._members

    def in_flow(self, index: int) -> bool:
        """Whether the data passes through a node, or in backward the gradient."""
        node = self.nodes[index]
        return index in self._flow if self._flow else node.live and node.from_input

    def up_to(self, end: int) -> "Suspects":
        """Only those that `end` is computed from."""
        return self.only(self.upstream(end) if end in self else [])

    def only(self, members: list[int]) -> "Suspects":
        """With these nodes for suspects. An op that only moves values is passed over."""
        narrowed = copy.copy(self)
        narrowed._take(members)
        computing = (index for index in narrowed.active if self._computes(index))
        narrowed.first = max(computing, key=self._weight, default=narrowed.first)
        return narrowed

    def _take(self, members: list[int]) -> None:
        self.all, self._members = members, set(members)
        ops = [index for index in members if not self.nodes[index].origin.stored]
        # Masks, tables and recomputed activations are often made long before their use, and
        # spelled differently for no harm. They are blamed only once the main flow points at them.
        self.active = list(filter(self.in_flow, ops)) or ops
        self.first = max(self.active, key=self._weight, default=None)

    def _weight(self, index: int) -> int:
        """A harmless partial sum that feeds one result may run before the fault that feeds all."""
        return self._results_reached[index].bit_count()

    def _computes(self, index: int) -> bool:
        """A fresh buffer of zeros does not."""
        node = self.nodes[index]
        return not only_moves(node) and bool(node.parents or node.fingerprint.energy)

    def upstream(self, index: int) -> list[int]:
        """The suspects that a node is computed from, itself included."""
        found, pending = {index}, [index]
        while pending:
            for parent in self.nodes[pending.pop()].parents:
                if parent in self._members and parent not in found:
                    found.add(parent)
                    pending.append(parent)
        return sorted(found)

    def builds_on(self, end: int, other: int) -> bool:
        """Whether `end` is computed from a value that equals a node of the other side."""
        if self.nodes[end].fingerprint.numel != self.matching.other.nodes[other].fingerprint.numel:
            return True
        operands = {parent for index in self.upstream(end) for parent in self.nodes[index].parents}
        return any(self.matching.same_value(operand, other) for operand in operands)

    def region(self) -> tuple[Node, ...]:
        """What leads to the first wrong value, and what follows it in the same module."""
        if self.first is None:
            return ()
        place = self.nodes[self.first].place
        later = [i for i in self.active if i > self.first and self.nodes[i].place[:2] == place[:2]]
        draws = self._draws_behind([self.first, *later])
        before = sorted({*self.upstream(self.first), *draws})
        return tuple(self.nodes[index] for index in (*before, *later))

    def _draws_behind(self, indices: list[int]) -> list[int]:
        """Draws match whatever their order, so they are never suspects themselves."""
        found, pending = (
            set(),
            [parent for index in indices for parent in self.nodes[index].parents],
        )
        while pending:
            if (parent := pending.pop()) not in found and not self.nodes[parent].live:
                found.add(parent)
                pending += self.nodes[parent].parents
        return [parent for parent in found if self.nodes[parent].origin is Origin.RANDOM]

    def _reach(self, results: Sequence[Sequence[int]], matched: list[bool]) -> list[int]:
        """For each node, a bit for each wrong result that it can be to blame for."""
        reach = [0] * len(self.nodes)
        for bit, nodes in enumerate(results):
            for index in nodes:
                reach[index] |= 1 << bit
        for index in reversed(range(len(self.nodes))):
            node = self.nodes[index]
            if not matched[index]:
                for parent in node.parents:
                    reach[parent] |= reach[index]
            elif node.partial and node.overwrites is not None:
                reach[node.overwrites] |= reach[index]
        return reach

    def _proven(self, matched: list[bool], patched: Container[int]) -> list[bool]:
        """Values from all of which something that matches was computed, in the same phase."""
        proven = [False] * len(self.nodes)
        for index in reversed(range(len(self.nodes))):
            node = self.nodes[index]
            if index not in patched and (proven[index] or (matched[index] and _is_proof(node))):
                for parent in node.parents:
                    source = self.nodes[parent]
                    in_phase = source.origin.stored or source.place.phase == node.place.phase
                    proven[parent] |= in_phase and not _takes_part_of(node, source)
        return proven

    def descendants(self, starts: Sequence[int]) -> set[int]:
        found = set(starts)
        for index, node in enumerate(self.nodes):
            if not found.isdisjoint(node.parents):
                found.add(index)
        return found


def _takes_part_of(node: Node, source: Node) -> bool:
    """In backward that includes sums: a bias gradient can stay right while its terms are wrong."""
    selects = only_moves(node) or node.place.phase == "backward"
    # A convolution or a pool with a stride can step over rows.
    stride = dict(node.settings).get("stride")
    gathers = node.op in _GATHERS or (isinstance(stride, tuple) and max(stride, default=1) > 1)
    return (
        gathers or node.partial or (selects and node.fingerprint.numel < source.fingerprint.numel)
    )


def _is_proof(node: Node) -> bool:
    """Constants, and what a decision has made of a value, would match after most faults too."""
    numel, _, magnitude, energy, extremes = node.fingerprint
    if (
        not energy
        or node.origin is Origin.RANDOM
        or (node.live and (not node.roundoff or energy == round(energy)))
    ):
        return False
    uniform = abs(energy * (numel - extremes) - magnitude**2) <= 1e-9 * magnitude**2
    return numel == 1 or not uniform
