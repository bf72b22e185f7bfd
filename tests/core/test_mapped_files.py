"""Weights that stay in their files."""

import sys
import threading
import time

import psutil
import pytest
import torch

from closecall.host import mapped_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked for its pages")


def mapped(path):
    path.write_bytes(torch.arange(2.0**20).numpy().tobytes())
    return torch.from_file(str(path), shared=False, size=2**20)


def resident(path):
    return sum(own.rss for own in psutil.Process().memory_maps() if own.path == str(path))


def soon(condition):
    for _ in range(1000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def test_pages_are_given_back_unless_they_were_written_to(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_files, "_RESIDENT", 0)
    clean, changed = mapped(tmp_path / "clean"), mapped(tmp_path / "changed")
    changed[5], total = -1, clean.sum()
    assert resident(tmp_path / "clean")
    with mapped_files.left_in_files([clean, changed]):
        assert mapped_files.is_fixed(clean)
        assert soon(lambda: not resident(tmp_path / "clean"))
    assert not mapped_files.is_fixed(clean)
    assert (clean.sum(), changed[5]) == (total, -1)


def test_a_copy_on_disk_is_given_back_until_it_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_files, "_RESIDENT", 0)
    path, values, threads = tmp_path / "copy", torch.arange(2.0**20), set(threading.enumerate())
    path.write_bytes(values.numpy().tobytes())
    with path.open("r+b") as file:
        copy = torch.frombuffer(mapped_files.mapped(file), dtype=values.dtype)
    for _ in range(2):
        assert copy.equal(values)
        assert soon(lambda: not resident(path))
    del copy
    assert soon(lambda: set(threading.enumerate()) <= threads)
