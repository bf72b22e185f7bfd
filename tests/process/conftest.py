from pathlib import Path

import pytest

MXNET_PYTHON = Path(__file__).parents[2] / ".venv-mxnet/bin/python"


@pytest.fixture
def mxnet_python():
    if not MXNET_PYTHON.exists():
        pytest.skip("needs MXNet in its own environment: run `make mxnet`")
    return MXNET_PYTHON
