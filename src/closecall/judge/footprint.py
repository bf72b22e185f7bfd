"""What the shadow runs will need of memory, as far as the plain runs tell."""

from collections.abc import Iterable

from torch import Tensor

from closecall.host import free_memory
from closecall.judge.asks import Traces
from closecall.types.precision import is_float
from closecall.types.roles import REFERENCE
from closecall.types.trace import Capability, Shared, Side

# Products that wait for the second side save time and no more, so they leave most memory alone.
_SHARE_OF_FREE = 1 / 4
# A forward pass holds little but its weights, and is what a model that barely fits is given.
_SHARE_OF_WEIGHTS = 1 / 10
_ALWAYS_AFFORDABLE = 2**26


def plan(sides: tuple[Side, Side], traces: Traces) -> tuple[Shared | None, Shared | None]:
    """What each side's first shadow run may share. It refuses if the results alone do not fit."""
    results = [[result.real for result in trace.results.values()] for trace in traces]
    # One side's exact results, and its real ones again. The other's may be the same in memory.
    least = max(_bytes(own) + 8 * sum(t.numel() for t in own if _on_host(t)) for own in results)
    free_memory.require(least, "The float64 shadow")
    if not all(Capability.SHARING in side.capabilities for side in sides):
        return None, None
    room = _ALWAYS_AFFORDABLE
    if (weights := _bytes(traces[REFERENCE].state.tensors.values())) + least > _ALWAYS_AFFORDABLE:
        spare = min(free_memory.free_bytes() - least, 2**40) * _SHARE_OF_FREE
        wanted = spare if traces[REFERENCE].backward else max(weights * _SHARE_OF_WEIGHTS, room)
        room = int(min(spare, wanted))
    work: dict[object, list[object]] = {}
    return (Shared(work, room), Shared(work)) if room > 0 else (None, None)


def require_temporaries(result: Tensor) -> None:
    """A result that its profile does not settle is worked on whole, in a few float64 copies."""
    if _on_host(result):
        free_memory.require(5 * 8 * result.numel(), "To judge the largest result")


def _on_host(tensor: Tensor) -> bool:
    """A gradient that is zero throughout is one element, expanded."""
    return tensor.is_cpu and is_float(tensor) and 0 not in tensor.stride()


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors if _on_host(tensor))
