"""Saving over a file changes its content and nothing else."""

import os
import stat

import pytest
import torch

import closecall
from closecall.host.atomic import write_atomically


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_saving_keeps_the_mode(tmp_path, mode):
    file = tmp_path / "report.json"
    file.touch()
    file.chmod(mode)
    closecall.compare(torch.sin, torch.sin, torch.ones(2)).save(file)
    assert stat.S_IMODE(file.stat().st_mode) == mode
    assert "identical" in file.read_text()


def test_a_new_file_gets_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    write_atomically(tmp_path / "new", b"")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.parametrize("exists", [True, False])
def test_a_symbolic_link_is_written_through(tmp_path, exists):
    (tmp_path / "store").mkdir()
    target, link = tmp_path / "store" / "report", tmp_path / "latest"
    if exists:
        target.write_bytes(b"old")
    link.symlink_to("store/report")
    write_atomically(link, b"new")
    assert link.is_symlink()
    assert target.read_bytes() == b"new"
    assert list(target.parent.iterdir()) == [target]


def test_a_link_to_itself_is_refused(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(closecall.Error, match="Cannot write"):
        write_atomically(tmp_path / "loop", b"")


def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, b"report")
        assert reader.read() == b"report"
    assert pipe.is_fifo()
