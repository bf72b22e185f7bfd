"""The float64 meaning of ops that cannot simply be called again on float64 values."""

from collections.abc import Callable
from typing import Any, TypeVar

from closecall.shadow import private
from closecall.shadow.private import Op, OpPacket
from closecall.types.errors import Error

Rule = TypeVar("Rule", bound=Callable[..., Any])

_USER_RULES: dict[str, Callable[..., Any]] = {}


def exact_rule(op: object) -> Callable[[Rule], Rule]:
    """Register what a custom op means, as torch code that works in float64.

    The rule takes the op's arguments, with float tensors widened, and returns what the op
    returns. For an op that writes to its arguments, the rule writes to them too.

        @closecall.exact_rule(torch.ops.mylib.swish)
        def _(x):
            return x * x.sigmoid()
    """
    target = private.custom_op_overload(op)
    if isinstance(target, OpPacket):
        overloads = [getattr(target, name) for name in target.overloads()]
    elif isinstance(target, Op):
        overloads = [target]
    else:
        raise Error(
            f"exact_rule got {op!r}, which is not an operator. Give torch.ops.library.name, "
            "or a function made by torch.library.custom_op."
        )

    def register(rule: Rule) -> Rule:
        for overload in overloads:
            earlier = _USER_RULES.get(overload.name(), rule)
            # Running a notebook cell again defines the same rule again; that is no conflict.
            if _identity(earlier) != _identity(rule):
                raise Error(f"{overload} already has the rule {_identity(earlier)}. Keep one.")
        _USER_RULES.update({overload.name(): rule for overload in overloads})
        return rule

    return register


def user_rule(op: Op) -> Callable[..., Any] | None:
    return _USER_RULES.get(op.name()) if _USER_RULES else None


def _identity(rule: Callable[..., Any]) -> str:
    return f"{rule.__module__}.{getattr(rule, '__qualname__', type(rule).__name__)}"
