import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    """The tests share model classes, whose compiled versions would add up to dynamo's limit."""
    torch.compiler.reset()
