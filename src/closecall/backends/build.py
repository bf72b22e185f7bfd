"""Opening whatever the user passed as a side, here or in other processes."""

import contextlib
from collections.abc import Iterator

from closecall.backends.distributed.side import open_distributed
from closecall.backends.distributed.spec import Distributed
from closecall.backends.jax import with_tensors
from closecall.backends.job import Job
from closecall.backends.local import build_side
from closecall.backends.process.opening import open_process
from closecall.types.trace import Side
from closecall.workers.spec import Process


@contextlib.contextmanager
def open_side(role: str, side: object, job: Job) -> Iterator[Side]:
    """Whatever the side has started, such as a worker process, ends with the block."""
    if isinstance(side, Distributed):
        with open_distributed(role, side, with_tensors(job)) as opened:
            yield opened
    elif isinstance(side, Process):
        with open_process(role, side, with_tensors(job)) as opened:
            yield opened
    else:
        yield build_side(role, side, job)
