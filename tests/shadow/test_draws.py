import pytest
import torch
import torch.nn.functional as F

from closecall.types.trace import Watch
from tests.shadow.native import TOLERANCE, Program, gap, same_real, unshadowed_ops

# Two ways of writing one draw.
PAIRS = {
    "normal": (lambda x: x.clone().normal_(0.1, 0.3), lambda x: torch.randn_like(x) * 0.3 + 0.1),
    "normal of tensors": (
        lambda x: torch.normal(x, x.abs() / 3),
        lambda x: x + torch.randn_like(x) * (x.abs() / 3),
    ),
    "uniform": (lambda x: x.clone().uniform_(1, 4), lambda x: torch.rand_like(x) * 3 + 1),
    "exponential": (lambda x: x.clone().exponential_(3), lambda x: x.clone().exponential_() / 3),
    "cauchy": (lambda x: x.clone().cauchy_(1, 3), lambda x: x.clone().cauchy_() * 3 + 1),
    "dropout": (lambda x: torch.native_dropout(x, 0.3, True)[0], lambda x: F.dropout(x, 0.3)),
    "rrelu": (
        lambda x: F.rrelu(x / 3, training=True),
        lambda x: F.rrelu(x.clone(), training=True, inplace=True) / 3,
    ),
    "own generator": (
        lambda x: x.clone().normal_(0, 0.3, generator=torch.Generator().manual_seed(1)),
        lambda x: torch.randn(x.shape, generator=torch.Generator().manual_seed(1)) * 0.3,
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_one_draw_has_one_shadow_and_leaves_the_stream_alone(name):
    x = torch.randn(4, 6)
    programs = [Program(function, (x,)) for function in PAIRS[name]]
    traces = [program.run(Watch.EXACT) for program in programs]
    for program, trace in zip(programs, traces, strict=True):
        assert same_real(trace, program.run())
        assert unshadowed_ops(trace) == []
    first, second = (next(iter(trace.results.values())).exact for trace in traces)
    assert (first - second).abs().max() < TOLERANCE


def test_a_uniform_draw_that_wraps_round_keeps_its_shadow_close():
    program = Program(lambda x: x.clone().uniform_(1, 2), (torch.zeros(4096).bfloat16(),))
    assert gap(program.run(Watch.PINNED), program.run()) < 2**-7
