"""The private API that tells which Python functions make up a custom op."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch._library.custom_ops import OPDEFS

from closecall.shadow import private


class Definition(NamedTuple):
    schema: str
    mutates: tuple[str, ...]
    kernel: Callable[..., Any]
    fake: Callable[..., Any] | None


def definition(op: private.Op) -> Definition | None:
    """None unless `torch.library.custom_op` made the op."""
    schema = private.schema(op)
    if (made := OPDEFS.get(schema.name)) is None:
        return None
    mutates = tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    return Definition(made._schema, mutates, made._init_fn, made._abstract_fn)
