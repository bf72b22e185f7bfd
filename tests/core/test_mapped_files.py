"""Weights that stay in their files."""

import sys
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


def test_pages_are_given_back_unless_they_were_written_to(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_files, "_LARGE", 0)
    monkeypatch.setattr(mapped_files, "_RESIDENT", 0)
    clean, changed = mapped(tmp_path / "clean"), mapped(tmp_path / "changed")
    changed[5], total = -1, clean.sum()
    assert resident(tmp_path / "clean")
    with mapped_files.left_in_files([clean, changed]):
        assert mapped_files.is_fixed(clean)
        for _ in range(1000):
            if not resident(tmp_path / "clean"):
                break
            time.sleep(0.01)
        assert not resident(tmp_path / "clean")
    assert not mapped_files.is_fixed(clean)
    assert (clean.sum(), changed[5]) == (total, -1)
