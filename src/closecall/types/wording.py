"""Small phrases that findings share."""

import functools
from collections.abc import Hashable, Iterable

# More names than this make a line that nobody reads; the JSON report lists every tensor.
NAMES_SHOWN = 3
_LINE = 90
_TITLES = {"gradient": "the gradient of {}", "after": "{} after the call"}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def some(names: Iterable[str]) -> str:
    listed = list(names)
    shown = listed[:NAMES_SHOWN]
    while len(shown) > 1 and sum(map(len, shown)) > _LINE:
        shown.pop()
    hidden = len(listed) - len(shown)
    return ", ".join(shown) + (f" and {hidden:,} more" if hidden else "")


def tensor_title(name: str, kind: str) -> str:
    return _TITLES.get(kind, "{}").format(name)


def size(value: float) -> str:
    """A relative size, to two digits: 0.25, 3.1e-7."""
    if value == 0 or 0.01 <= abs(value) < 100:
        return f"{value:.2g}"
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


@functools.cache
def dtype_name(dtype: Hashable) -> str:
    return str(dtype).removeprefix("torch.")


def printable(text: str) -> str:
    """Names and paths are the user's: control characters in them must not reach a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
