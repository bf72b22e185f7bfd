"""A text, with each token shaded by how far its log-probability is from the reference's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from closecall.types.pictures import Passage, Token
from closecall.types.wording import size

# The style sheet has this many shades. Each stands for half the gap of the next.
_SHADES = 9


class Span(NamedTuple):
    text: str
    classes: str
    title: str
    ends_line: bool


class Shaded(NamedTuple):
    passages: list[tuple[str, list[Span]]]
    # The gap that gets the darkest shade.
    largest: str


def shaded(passages: Sequence[Passage]) -> Shaded:
    gaps = (abs(token.gap) for passage in passages for token in passage.tokens if token.gap)
    largest = max((gap for gap in gaps if math.isfinite(gap)), default=0.0)
    spans = [(own.title, [_span(token, largest) for token in own.tokens]) for own in passages]
    return Shaded(spans, size(largest))


def _span(token: Token, largest: float) -> Span:
    gap = token.gap
    if not gap:
        shade = "zero"
    elif not math.isfinite(gap):
        shade = "broken"
    else:
        shade = f"s{max(_SHADES - 1 + math.ceil(math.log2(abs(gap) / largest)), 0)}"
    title = "not scored" if gap is None else f"log-probability off by {size(gap)}"
    classes = f"{shade} generated" if token.generated else shade
    return Span(token.text, classes, title, token.text.endswith("\n"))
