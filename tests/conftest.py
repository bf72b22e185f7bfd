import os

import pytest
import torch
from hypothesis import settings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

# The test workers already fill the cores, and these models are too small to gain from threads.
torch.set_num_threads(1)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the processes that they start


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
