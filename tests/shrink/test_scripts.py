"""A script must fail because of the fault: each test fixes the fault and sees it pass."""

import ast
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import closecall

pytestmark = pytest.mark.usefixtures("in_this_process")


def encoder():
    layers = [(nn.Linear(24, 24), nn.LayerNorm(24), nn.GELU()) for _ in range(3)]
    return nn.Sequential(*(nn.Sequential(*layer) for layer in layers))


def with_other_epsilon(model, *layers):
    port = copy.deepcopy(model)
    for layer in layers:
        port[layer][1].eps = 1e-6
    return port


def fails_until(execute, reproducer, *repairs):
    with pytest.raises(AssertionError, match="are not close"):
        execute(reproducer)
    return execute(reproducer, *repairs)


@pytest.mark.parametrize("layers", [(1,), (1, 2)])
def test_one_op_is_cut_out_of_a_model(execute, layers):
    model = encoder()
    reproducer = closecall.shrink(model, with_other_epsilon(model, *layers), torch.randn(6, 24))
    names = fails_until(execute, reproducer, ("1e-06)", "1e-05)"))
    assert reproducer.script.count("= aten.") == 2
    assert "# in 1.1\n" in reproducer.script
    assert len(reproducer.script.splitlines()) <= 40
    assert names["x"].numel() <= 6
    assert torch.__version__ in reproducer.script
    imports = [n for n in ast.walk(ast.parse(reproducer.script)) if isinstance(n, ast.Import)]
    assert [node.names[0].name for node in imports] == ["torch"]


def test_a_fault_under_the_noise_is_shown_in_float64(execute):
    model = encoder().bfloat16()
    port = copy.deepcopy(model)
    port[2][2].approximate = "tanh"
    reproducer = closecall.shrink(model, port, torch.randn(6, 24).bfloat16())
    names = fails_until(execute, reproducer, ("approximate='tanh'", "approximate='none'"))
    assert names["actual"].dtype is torch.float64


def test_a_cast_model_shares_its_inputs_with_the_original(execute):
    model = encoder()
    port = with_other_epsilon(model, 1).bfloat16()
    reproducer = closecall.shrink(model, port, torch.randn(6, 24))
    fails_until(execute, reproducer, ("1e-06)", "1e-05)"))
    assert reproducer.script.count("layer_norm(") == 2


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[0] ** 2 * 3.25


def test_a_wrong_backward_is_cut_out(execute):
    first, last = nn.Linear(8, 8), nn.Linear(8, 3)
    reproducer = closecall.shrink(
        lambda x: last(first(x) ** 3), lambda x: last(Cube.apply(first(x))), torch.randn(5, 8)
    )
    fails_until(execute, reproducer, ("3.25", "3.0"))
    assert "mm(" not in reproducer.script


def test_a_wrong_mask_needs_no_data(execute):
    def attention(visible):
        def attend(x):
            at = torch.arange(len(x))
            return (x @ x.T).masked_fill(~visible(at - at[:, None], 2), -1e9).softmax(-1) @ x

        return attend

    reproducer = closecall.shrink(attention(torch.lt), attention(torch.le), torch.randn(9, 4))
    fails_until(execute, reproducer, ("aten.le.", "aten.lt."))
    assert "softmax(" not in reproducer.script


def test_a_buffer_that_is_filled_in_parts_stays_whole(execute):
    def tiled(x):
        out = torch.zeros_like(x)
        out[:4] = x[:4].sin()
        out[4:8] = x[4:8].sin()
        return out

    reproducer = closecall.shrink(torch.sin, tiled, torch.randn(9, 30))
    names = fails_until(execute, reproducer, ("4, 8)", "4, 9)"))
    assert names["expected"].shape == (9, 1)


def test_a_size_is_not_cut_where_a_constant_stands_for_it(execute):
    def port(x):
        return x.sum(-1) * 0.0625 + 0.001

    reproducer = closecall.shrink(lambda x: x.mean(-1) + 0.002, port, torch.randn(5, 16))
    fails_until(execute, reproducer, ("0.001)\n    return", "0.002)\n    return"))


def test_lost_digits_stay_in_the_real_dtype(execute):
    def through_half(x):
        return (x * 3).half().float().tanh()

    reproducer = closecall.shrink(lambda x: (x * 3).tanh(), through_half, torch.randn(40, 8) / 9)
    assert reproducer.report.verdict == "imprecise"
    names = fails_until(execute, reproducer, ("torch.float16", "torch.float32"))
    assert names["actual"].dtype is torch.float32


def test_renamed_gradients_are_paired(execute):
    layer = nn.Linear(4, 4)
    reference = nn.Sequential(layer)
    port = nn.Sequential(nn.Identity(), copy.deepcopy(layer))
    port[1].weight.register_hook(lambda gradient: gradient * 0.625)
    reproducer = closecall.shrink(reference, port, torch.randn(3, 4), names={"1": "0"})
    fails_until(execute, reproducer, ("0.625", "1.0"))


def test_large_inputs_go_to_a_file_of_raw_numbers(execute, tmp_path):
    x = torch.randn(3, 4, 20, 20).contiguous(memory_format=torch.channels_last)
    reproducer = closecall.shrink(
        lambda x: F.avg_pool2d(x, 3), lambda x: F.max_pool2d(x, 3), x, budget=0
    )
    assert "budget ran out" in str(reproducer)
    names = execute(reproducer, ("torch.testing.assert_close", "dict.fromkeys('') and print"))
    assert names["x"].equal(x)
    assert names["x"].stride() == x.stride()
    assert (tmp_path / "bug.inputs.bin").stat().st_size == x.nbytes
    assert len(reproducer.script.splitlines()) <= 40


@pytest.mark.parametrize("name", ["a\nraise SystemExit", '"""', "coding: rot13", "lambda", "aten"])
def test_names_stay_text(execute, name):
    class Scale(nn.Module):
        def __init__(self, offset):
            super().__init__()
            self.offset = offset
            self.register_parameter(name, nn.Parameter(torch.arange(1.0, 4.0)))

        def forward(self, x):
            return torch.addcmul(x, x, getattr(self, name), value=self.offset)

    reference, port = nn.Sequential(), nn.Sequential()
    reference.add_module(name, Scale(0.375))
    port.add_module(name, Scale(0.875))
    reproducer = closecall.shrink(reference, port, torch.randn(3))
    fails_until(execute, reproducer, ("value=0.875", "value=0.375"))


def test_the_pair_and_the_process_are_left_as_found():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    port, x = copy.deepcopy(model), torch.randn(8, 4)
    port[1].eps = 1e-4
    before = copy.deepcopy(port.state_dict()), x.clone(), torch.get_rng_state()
    assert closecall.shrink(model, port, x).verified
    torch.testing.assert_close(
        (port.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0
    )
    assert port[0].weight.grad is None
    assert torch.get_default_dtype() is torch.float32


def test_a_small_fault_behind_a_kernel_with_no_float64_form(execute):
    lstm = nn.LSTM(8, 8)

    def by_hand(x):
        state, outputs = (x.new_zeros(5, 8),) * 2, []
        for frame in x:
            state = torch.lstm_cell(frame, state, *lstm.parameters())
            outputs.append(state[0])
        return F.layer_norm(20 * torch.stack(outputs), [8], eps=1e-5)

    def fused(x):
        return F.layer_norm(20 * lstm(x)[0], [8], eps=9e-6)

    reproducer = closecall.shrink(by_hand, fused, torch.randn(4, 5, 8))
    fails_until(execute, reproducer, ("9e-06)", "1e-05)"))
    assert "rnn" not in reproducer.script
