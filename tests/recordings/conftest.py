import pytest
import torch

import closecall


@pytest.fixture
def both(tmp_path):
    """Runs `program(path, setting)` from one seed for each setting, and compares the files."""

    def compare(program, reference, candidate, **options):
        paths = tmp_path / "reference.closecall", tmp_path / "candidate.closecall"
        for path, setting in zip(paths, (reference, candidate), strict=True):
            torch.manual_seed(0)
            program(path, setting)
        return closecall.compare_recordings(*paths, **options)

    return compare
