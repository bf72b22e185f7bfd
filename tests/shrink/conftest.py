import pytest
import torch

from closecall.shrinking import trials
from closecall.shrinking.script import Script


@pytest.fixture
def without_worker(monkeypatch):
    monkeypatch.setattr(trials, "ISOLATED", False)


@pytest.fixture
def in_this_process(monkeypatch, without_worker):
    """Skips the fresh process, which takes seconds. `execute` runs the script instead."""
    monkeypatch.setattr(Script, "problem", lambda script: None)


@pytest.fixture
def execute(tmp_path):
    """Runs a reproducer's script, after replacing text in it, and returns its variables."""

    def run(reproducer, *repairs):
        assert reproducer.verified, reproducer
        path = reproducer.save(tmp_path / "bug.py")[0]
        text, names = path.read_text(), {"__file__": str(path)}
        for old, new in repairs:
            assert old in text, text
            text = text.replace(old, new)
        try:
            exec(compile(text.encode(), str(path), "exec"), names)
        finally:
            torch.set_default_dtype(torch.float32)
        return names

    return run
