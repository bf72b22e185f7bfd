"""Memory."""

from closecall.types.trace import Capability, Shared


def shared_work(sides, request, traces):
    if not all(Capability.SHARING in side.capabilities for side in sides):
        return None, None
    work = {}
    return Shared(work, 2**31), Shared(work)
