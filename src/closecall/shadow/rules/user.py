"""Calling a rule that came through `exact_rule`, which is trusted with nothing."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from closecall.shadow.call import Call, map_tensors, tensors_in, wide_dtype
from closecall.shadow.draws import stream_kept
from closecall.types.errors import SideError
from closecall.types.precision import is_float
from closecall.types.wording import dtype_name


def evaluate(rule: Callable[..., Any], wide: Call) -> Any:
    """On copies, because a rule may write to an operand or return it."""
    written = wide.written()
    own = wide.map(lambda t: t if any(t is other for other in written) else t.clone())
    try:
        with stream_kept(wide):
            return map_tensors(Tensor.clone, rule(*own.args, **own.kwargs))
    except Exception as error:
        raise SideError(f"The exact_rule of {wide.plan.label} raised {error!r}") from error


def check(call: Call, returned: Any, result: Any) -> None:
    wanted = [
        (wide_dtype(t.dtype) if is_float(t) else t.dtype, list(t.shape))
        for t in tensors_in(returned)
    ]
    found = [(t.dtype, list(t.shape)) for t in tensors_in(result)]
    if wanted and (found != wanted or isinstance(result, Tensor) != isinstance(returned, Tensor)):
        raise SideError(
            f"The exact_rule of {call.plan.label} returned {_describe(found)}, not "
            f"{_describe(wanted)}. It must return what the op returns, with floats in float64."
        )


def _describe(tensors: list[tuple[Any, list[int]]]) -> str:
    return ", ".join(f"{dtype_name(dtype)} {shape}" for dtype, shape in tensors) or "no tensor"
