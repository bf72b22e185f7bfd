"""Which rank of a distributed run this process is."""

import hashlib
import os

import torch

from closecall.recordings.records import Rank

_LAUNCH_VARIABLES = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT")


def this_rank() -> Rank:
    given = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE")]
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        number, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    elif all(map(str.isdecimal, given)) and int(given[0]) < int(given[1]):
        number, world_size = map(int, given)
    else:
        return Rank()
    marks = [os.environ.get(name, "") for name in _LAUNCH_VARIABLES]
    if marks[0] and os.environ.get("LOCAL_WORLD_SIZE") == str(world_size):
        # All ranks are children of one torchrun.
        marks.append(str(os.getppid()))
    return Rank(number, world_size, hashlib.sha256(repr(marks).encode()).hexdigest()[:16])
