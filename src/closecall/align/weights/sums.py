"""Finding a tensor's parts where only sums were kept. Sums add up, and they ignore layout."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from closecall.align.weights.index import Array
from closecall.types.graph import Node

# Rounding errors add up like a random walk, to 0.4 roundoffs of the norm. This is five sigma.
_ROUNDOFFS_OF_THE_NORM = 2


class SumIndex:
    """A layer's parts are neighbours among the tensors of their rank, shape or kind of name."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        kinds: dict[object, list[str]] = defaultdict(list)
        for name, node in nodes.items():
            if node.fingerprint.numel:
                for kind in (len(node.shape), node.shape, re.sub(r"\d+", "", name)):
                    kinds[kind].append(name)
        # All the lists, end to end. A run that crosses two of them still has to add up.
        self._names = [
            name for names in dict.fromkeys(map(tuple, kinds.values())) for name in names
        ]
        listed = [nodes[name] for name in self._names]
        self._numels = np.cumsum([0, *(node.fingerprint.numel for node in listed)])
        self._hashes = np.cumsum(np.array([0, *(node.bits for node in listed)], np.uint64))
        self._sums = np.cumsum([np.zeros(3), *map(_sums, listed)], 0)

    def runs(self, whole: Node, roundoff: float = 0.0) -> Iterator[tuple[tuple[str, ...], bool]]:
        """Tensors that together may hold the whole's values, and whether the hashes prove that.

        Without a roundoff, only those that are proven. The closest come first.
        """
        wanted = self._numels + whole.fingerprint.numel
        stops = np.searchsorted(self._numels, wanted).clip(max=len(self._names))
        starts = np.flatnonzero(self._numels[stops] == wanted)
        stops = stops[starts]
        proven = self._hashes[stops] - self._hashes[starts] == np.uint64(whole.bits)
        sums = _sums(whole)
        gaps = np.abs(self._sums[stops] - self._sums[starts] - sums)
        near = gaps[:, :2].max(1) < _ROUNDOFFS_OF_THE_NORM * roundoff * sums[2] ** 0.5
        near &= gaps[:, 2] <= 2 * roundoff * sums[2]
        found = np.flatnonzero(proven | near)
        for at in found[np.argsort(np.where(proven, 0, gaps[:, 0])[found], kind="stable")]:
            names = tuple(self._names[starts[at] : stops[at]])
            if names and len(set(names)) == len(names):
                yield names, bool(proven[at])


def _sums(node: Node) -> Array:
    return np.array([node.fingerprint.total, node.fingerprint.magnitude, node.fingerprint.energy])
