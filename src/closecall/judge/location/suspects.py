"""Following blame back from one side's wrong results, as far as its values are unmatched."""

from collections.abc import Sequence

from closecall.align.values import Matching
from closecall.types.graph import Node, Origin


class Suspects:
    """Unmatched values with a path of unmatched values to a wrong result, in the order they ran."""

    def __init__(
        self, matching: Matching, results: Sequence[Sequence[int]], cotangents: Sequence[int]
    ) -> None:
        """`results` has the nodes of each wrong result; `cotangents` is empty for forward ones."""
        self.matching, self.nodes = matching, matching.own.nodes
        matched = [index in matching.partners for index in range(len(self.nodes))]
        reach = self._reach(results, matched)
        proven = self._proven(matched)
        self.all = [i for i, bits in enumerate(reach) if bits and not (matched[i] or proven[i])]
        self.all = self.all or [i for i, bits in enumerate(reach) if bits and not matched[i]]
        self._members = set(self.all)
        ops = [index for index in self.all if not self.nodes[index].origin.stored]
        # Masks, tables and recomputed activations are often made long before their use, and
        # spelled differently for no harm. They are blamed only once the main flow points at them.
        flow = self._descendants(cotangents) if cotangents else None
        self.active = [
            index
            for index in ops
            if (index in flow if flow else self.nodes[index].live and self.nodes[index].from_input)
        ] or ops
        # A harmless partial sum that feeds one result may run before the fault that feeds all.
        self.first = max(self.active, key=lambda index: reach[index].bit_count(), default=None)

    def upstream(self, index: int) -> list[int]:
        """The suspects that a node is computed from, itself included."""
        found, pending = {index}, [index]
        while pending:
            for parent in self.nodes[pending.pop()].parents:
                if parent in self._members and parent not in found:
                    found.add(parent)
                    pending.append(parent)
        return sorted(found)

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

    def _proven(self, matched: list[bool]) -> list[bool]:
        """Values from all of which something that matches was computed, in the same phase."""
        proven = [False] * len(self.nodes)
        for index in reversed(range(len(self.nodes))):
            node = self.nodes[index]
            if proven[index] or (matched[index] and _is_proof(node)):
                for parent in node.parents:
                    source = self.nodes[parent]
                    in_phase = source.origin.stored or source.place.phase == node.place.phase
                    proven[parent] |= in_phase and not _takes_part_of(node, source)
        return proven

    def _descendants(self, starts: Sequence[int]) -> set[int]:
        found = set(starts)
        for index, node in enumerate(self.nodes):
            if not found.isdisjoint(node.parents):
                found.add(index)
        return found


def _takes_part_of(node: Node, source: Node) -> bool:
    """In backward that includes sums: a bias gradient can stay right while its terms are wrong."""
    selects = node.origin in (Origin.VIEW, Origin.MOVED) or node.place.phase == "backward"
    gathers = node.op in ("aten.index", "aten.index_select", "aten.gather", "aten.embedding")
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
