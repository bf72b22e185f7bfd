"""What the system and NCCL do otherwise than a small run on gloo."""

import contextlib
import os
import resource

import pytest
import torch

import closecall
from tests.distributed import rank_targets

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def many_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        if 0 <= limits[0] < 2048:
            resource.setrlimit(resource.RLIMIT_NOFILE, (2048, limits[1]))
            stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1024):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        yield


def test_batched_sends_without_handles_while_many_files_are_open():
    ranks = closecall.Distributed(f"{rank_targets.__file__}:batched_ring", world_size=2)
    with many_open_files():
        report = closecall.compare(torch.clone, ranks, torch.randn(64))
    assert report.verdict == "rounding"
    assert report.to_dict()["detection_limit"] < 1e-11
