"""One tensor on each side, with the rows in another order.

Fused query, key and value may lie block by block or head by head, and rotary embeddings pair
neighbours or halves. Each is a swap of two axes that the stored shape does not show.
"""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from closecall.align.weights.arrangement import Arrangement, Group, Layout, Shape, divisors
from closecall.align.weights.index import Tolerance, elements_at, spread

_SWAP = (0, 2, 1, 3)
# Among mostly equal elements any length seems to fit. Only so many are tried for an axis.
_FITTING_TRIED = 8


def swapped(
    names: tuple[str, str], shapes: tuple[Shape, Shape], view: Shape
) -> tuple[Arrangement, Arrangement]:
    """The candidate, read as `view`, has its two middle axes in the other order."""
    layout = Layout((shapes[1],), (Group(1),), view, _SWAP, shapes[0])
    return Arrangement(names[:1]), Arrangement(names[1:], layout)


def is_swap(layout: Layout) -> bool:
    return layout.order == _SWAP and layout.view != layout.parts[0]


def swapped_views(reference: Tensor, candidate: Tensor, tolerance: Tolerance) -> Iterator[Shape]:
    """Likely views, from a few elements. Every axis ends at a divisor of the size."""
    numel = reference.numel()
    if numel != candidate.numel() or not numel:
        return
    ends = np.array([0, numel - 1])
    if not tolerance.allows(elements_at(reference, ends), elements_at(candidate, ends)):
        return
    places = np.array(divisors(numel)[:-1], np.int64)
    old, new = elements_at(reference, places), elements_at(candidate, places)
    sample, reach = spread(reference), tolerance.reach(old)
    # The first run stays in place, and the second does not.
    stays = np.abs(elements_at(reference, places - 1) - elements_at(candidate, places - 1))
    for at in np.flatnonzero(stays <= tolerance.reach(elements_at(reference, places - 1)))[::-1]:
        run = int(places[at])
        later = (places > run) & (places % run == 0)
        outers = places[later & (np.abs(old - new[at]) <= reach)] // run
        inners = places[later & (np.abs(new - old[at]) <= reach[at])] // run
        for outer in map(int, outers[:_FITTING_TRIED]):
            for inner in map(int, inners[:_FITTING_TRIED]):
                groups, spare = divmod(numel, outer * inner * run)
                view = groups, outer, inner, run
                if not spare and tolerance.allows(
                    sample, spread(candidate.reshape(view).permute(_SWAP))
                ):
                    yield view
