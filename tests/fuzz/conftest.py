import pytest
import torch

import closecall


@pytest.fixture
def fuzz(monkeypatch):
    """In this process, with a budget that no busy machine uses up, and few mixed variations."""
    monkeypatch.setattr("closecall.fuzzing.search._MIXES_PER_SECOND", 0.0005)
    torch.manual_seed(0)
    return lambda *given, **options: closecall.fuzz(*given, budget=10_000, isolate=False, **options)
