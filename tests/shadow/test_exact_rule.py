import itertools

import numpy as np
import pytest
import torch

import closecall
from closecall.types.trace import Watch
from tests.shadow.native import Program, assert_shadowed, same_real, unshadowed_ops

_NUMBERS = itertools.count()


@pytest.fixture
def third():
    """A custom op that computes out of sight."""

    @torch.library.custom_op(f"shadow_tests::third{next(_NUMBERS)}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.divide(x.numpy(), 3))

    return op


@pytest.fixture
def x():
    return torch.randn(4, 6)


def test_an_op_without_a_rule_is_opaque(third, x):
    assert unshadowed_ops(Program(lambda t: third(t), (x,)).run(Watch.EXACT))


def test_a_rule_gives_it_a_shadow(third, x):
    closecall.exact_rule(third)(lambda t: t / 3)
    assert_shadowed(Program(lambda t: third(t.sin()).exp(), (x,)))


def test_a_rule_may_write_to_its_operand_and_draw(third, x):
    closecall.exact_rule(third)(lambda t: t.div_(3).add_(torch.rand(()) * 0))

    def reuses_the_operand(t):
        y = t.sin()
        return third(y).mul_(2) + y

    assert_shadowed(Program(reuses_the_operand, (x,)))


@pytest.mark.parametrize("ruled", [False, True])
def test_an_op_that_writes_to_its_argument(x, ruled):
    @torch.library.custom_op(f"shadow_tests::write{next(_NUMBERS)}", mutates_args=["t"])
    def write(t: torch.Tensor) -> None:
        t.numpy()[:] /= 3

    def function(t):
        write(y := t.sin())
        return y.exp()

    program = Program(function, (x,))
    if ruled:
        closecall.exact_rule(write)(lambda t: t.div_(3))
        assert_shadowed(program)
    else:
        observed = program.run(Watch.EXACT)
        assert unshadowed_ops(observed)
        assert same_real(observed, program.run())


def test_torch_code_inside_a_custom_op_needs_no_rule(x):
    @torch.library.custom_op("shadow_tests::visible", mutates_args=())
    def visible(t: torch.Tensor) -> torch.Tensor:
        return t.sin() / 3

    assert_shadowed(Program(lambda t: visible(t), (x,)))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda t: 1 / 0, "raised ZeroDivisionError"),
        (lambda t: t.float() / 3, r"returned float32 \[4, 6\], not float64 \[4, 6\]"),
        (lambda t: t[0] / 3, r"returned float64 \[6\], not float64 \[4, 6\]"),
        (lambda t: None, "returned no tensor"),
    ],
)
def test_a_bad_rule_is_an_error_that_names_the_op(third, x, rule, message):
    closecall.exact_rule(third)(rule)
    with pytest.raises(closecall.Error, match=rf"exact_rule of shadow_tests.third\d+ {message}"):
        Program(lambda t: third(t), (x,)).run(Watch.EXACT)


def test_only_an_operator_takes_a_rule():
    with pytest.raises(closecall.Error, match="not an operator"):
        closecall.exact_rule(torch.sin)


def test_an_op_takes_one_rule(third):
    closecall.exact_rule(third)(torch.sin)
    closecall.exact_rule(third)(torch.sin)
    with pytest.raises(closecall.Error, match="already has the rule"):
        closecall.exact_rule(third)(torch.cos)
