"""The layouts that a layer's bias can have, given that of its weight."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from closecall.align.weights.arrangement import (
    Arrangement,
    Group,
    Match,
    Shape,
    axis_orders,
    regrouped,
)
from closecall.align.weights.interleaving import is_swap, swapped
from closecall.types.roles import CANDIDATE, REFERENCE

_LAST_WEIGHT = re.compile(r"(weight|kernel)(?!.*(weight|kernel))")


def bias_of(name: str) -> str:
    return _LAST_WEIGHT.sub("bias", name)


def bias_layouts(
    weight: Match, names: Sequence[list[str]], shapes: Sequence[Mapping[str, Shape]]
) -> Iterator[tuple[Arrangement, Arrangement]]:
    """One for a weight that is stored as [out, in], and one for [in, out]."""
    side = CANDIDATE if len(names[REFERENCE]) > 1 else REFERENCE
    (whole,), parts = ([(n, shapes[s][n]) for n in names[s]] for s in (side, 1 - side))
    numels, layout = [math.prod(shape) for _, shape in parts], weight.sides[1 - side].layout
    if sum(numels) != math.prod(whole[1]) or not all(numels):
        return
    if len(parts) == 1 and layout and is_swap(layout):
        groups, outer, inner, run = layout.view
        inputs = max(math.prod(layout.view) // numels[0], 1)
        for view in ((groups, outer, inner, run // inputs), (groups // inputs, outer, inner, run)):
            if math.prod(view) == numels[0]:
                yield swapped((whole[0], parts[0][0]), (whole[1], parts[0][1]), view)
    ways = [[Group(1)]] if len(parts) == 1 else []
    if len(parts) > 1 and layout:
        ways = [
            [Group(count, max(turns // rows, 1)) for count, turns in layout.groups]
            for rows in (1, *layout.parts[0][:1])
        ]
    for way in ways:
        each_turns = [group.turns for group in way for _ in range(group.parts)]
        if not any(numel % turns for numel, turns in zip(numels, each_turns, strict=True)):
            for order in axis_orders(whole[1]):
                yield regrouped(side, whole, order, parts, way)
