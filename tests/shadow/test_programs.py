import pytest
import torch

from tests.shadow.native import assert_shadowed
from tests.shadow.programs import PROGRAMS

# The plain run of these goes through the compiler's front end.
_SLOW = ("branches", "branch_with_gradients", "loop", "scan_and_map", "flexible_attention")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in _SLOW)) for n in PROGRAMS]
)
def test_the_shadow_equals_a_float64_run(name):
    torch.manual_seed(0)
    assert_shadowed(PROGRAMS[name]())
