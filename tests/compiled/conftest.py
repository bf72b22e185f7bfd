import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    """The tests share model classes, whose compiled versions would add up to dynamo's limit."""
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def _no_compiler_trace(monkeypatch):
    """Once pytest listens to this logger, dynamo prints every graph and guard for it."""
    monkeypatch.setattr(torch._logging._internal, "trace_log", logging.Logger("unheard"))
