"""The names that the user's own code has for its tensors and modules."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

from torch import Tensor, nn

from closecall.shadow.pytrees import children

_PACKAGE = str(Path(__file__).parents[2]) + os.sep
# A batch is a small container; a larger one is a data set, and not worth a search.
_CONTAINER_ITEMS = 64


def users_frame() -> FrameType | None:
    """The innermost frame outside closecall, where the `with` statement stands."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith((_PACKAGE, contextlib.__file__)):
        frame = frame.f_back
    return frame


def variable_holding(tensor: Tensor, frame: FrameType | None) -> str | None:
    for name, value in _variables(frame) if frame else ():
        if value is tensor:
            return name
    return None


def outermost_module(holds: Callable[[nn.Module], bool], top: FrameType | None) -> nn.Module | None:
    """`model.generate()` and `model.encoder(x)` never call `model`, but use its names."""
    found: dict[int, nn.Module] = {}
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            values = (v for _, v in _variables(frame)) if frame is top else frame.f_locals.values()
            found |= {id(v): v for v in values if issubclass(type(v), nn.Module)}  # type: ignore[misc]
        frame = None if frame is top else frame.f_back
    # A module that is still being built has no attributes yet.
    holders = [module for module in found.values() if vars(module) and holds(module)]
    return max(holders, key=lambda module: len(list(module.modules())), default=None)


def _variables(frame: FrameType) -> Iterator[tuple[str, object]]:
    scope = [*frame.f_locals.items(), *frame.f_globals.items()]
    # A notebook calls its last results `_` and `_7`.
    scope = [(name, value) for name, value in scope if not name.startswith("_")]
    yield from scope
    for name, value in scope:
        if type(value) in (dict, list, tuple) and len(value) <= _CONTAINER_ITEMS:
            yield from ((name + suffix, item) for suffix, item in children(value))
