import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import closecall
from tests.core.models import Apply, mlp, named, notes
from tests.gpu.models import GPU, blocks, convnet, place, randn

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


@contextlib.contextmanager
def tf32(on):
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = on
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


@DTYPES
def test_fused_attention_is_rounding(dtype):
    report = closecall.compare(*blocks(dtype))
    assert report.verdict == "rounding", report
    assert "every op has a float64 shadow" in str(report)


@DTYPES
def test_an_epsilon_behind_fused_attention_is_found(dtype):
    model, port, x = blocks(dtype)
    port[1].after.eps = 1e-6
    assert place(closecall.compare(model, port, x)) == ("different", "1.after", "forward")


def test_a_wrong_gradient_is_placed():
    class Leaky(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, upstream: upstream * 0.999)

    model, port, x = blocks(torch.bfloat16)
    port[0].up = named(linear=port[0].up, leak=Apply(Leaky.apply))
    model[0].up = named(linear=model[0].up)
    assert place(closecall.compare(model, port, x)) == ("different", "0.up.leak", "backward")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_is_rounding(dtype):
    model, port, x = blocks()
    report = closecall.compare(model, torch.autocast(GPU, dtype)(port), x)
    assert report.verdict == "rounding", report


@pytest.mark.parametrize("home", ["cpu", GPU])
@pytest.mark.parametrize("swap", [False, True])
def test_a_model_against_its_copy_on_the_cpu(home, swap):
    _, port, x = blocks()
    sides = [copy.deepcopy(port).cpu(), port][:: -1 if swap else 1]
    x = x.detach().to(home).requires_grad_()
    report = closecall.compare(*sides, x)
    assert report.verdict == "rounding", report
    port[0].after.eps = 1e-6
    assert place(closecall.compare(*sides, x)) == ("different", "0.after", "forward")


def test_channels_last_is_rounding():
    model = convnet().to(GPU)
    port = copy.deepcopy(model).to(memory_format=torch.channels_last)
    with tf32(False):
        report = closecall.compare(model, port, randn(8, 16, 32, 32))
    assert report.passed, report


def test_tf32_in_a_convolution_is_named():
    model, x = convnet(), randn(8, 16, 32, 32)
    with tf32(True):
        report = closecall.compare(model, copy.deepcopy(model).to(GPU), x)
        swapped = closecall.compare(copy.deepcopy(model).to(GPU), model, x)
    assert (report.verdict, report.culprit.op) == ("imprecise", "aten.convolution")
    assert "TF32" in report.cause
    assert swapped.passed
    assert "cudnn.allow_tf32 = False holds both to float32" in notes(swapped)
    with tf32(False):
        assert closecall.compare(model, copy.deepcopy(model).to(GPU), x).verdict == "rounding"


def test_tf32_in_a_product_is_named():
    a, b = randn(256, 256), randn(256, 256)
    report = closecall.compare(torch.mm, tf32(True)(torch.mm), (a, b))
    assert report.verdict == "imprecise"
    assert "TF32" in report.cause


def test_tf32_hides_no_bug():
    model = convnet().to(GPU)
    port = copy.deepcopy(model).to(memory_format=torch.channels_last)
    port.norm.eps = 1.1e-5
    with tf32(True):
        report = closecall.compare(model, port, randn(8, 16, 32, 32))
    assert place(report) == ("different", "norm", "forward")


def test_dropout_follows_the_real_draws():
    model = mlp(act=nn.Dropout(0.3)).to(GPU)
    port = copy.deepcopy(model)
    port.down.register_forward_hook(lambda _, __, out: out / 3 * 3)
    stream = torch.cuda.get_rng_state()
    x = randn(24, 16)
    assert closecall.compare(model, port, x).verdict == "rounding"
    assert torch.cuda.get_rng_state().equal(stream)
    port.act.p = 0.31
    assert place(closecall.compare(model, port, x)) == ("different", "act", "forward")


def test_dropout_inside_attention_is_never_passed_with_another_scale():
    q = randn(2, 4, 64, 64, dtype=torch.bfloat16)

    def attend(scale):
        return lambda q: F.scaled_dot_product_attention(q, q.cos(), q, dropout_p=0.2, scale=scale)

    assert closecall.compare(attend(0.125), attend(0.125), q).passed
    assert not closecall.compare(attend(0.125), attend(0.15), q).passed


def test_atomic_sums_are_rounding():
    index = torch.randint(8, (20_000,)).to(GPU)

    def pooled(x):
        return x.new_zeros(8, 16).index_add(0, index, x)

    x = randn(20_000, 16)
    report = closecall.compare_runs(pooled, x)
    assert (report.verdict, report.culprit.op) == ("rounding", "aten.index_add")
    assert "use_deterministic_algorithms" in str(report.to_dict()["advice"])
    assert closecall.compare(pooled, lambda x: F.one_hot(index).T.to(x) @ x, x).passed


def test_the_fast_path_of_the_encoder_is_rounding():
    layer = nn.TransformerEncoderLayer(64, 4, dropout=0, batch_first=True).to(GPU).half()
    fast, x = copy.deepcopy(layer).eval(), randn(2, 24, 64, dtype=torch.float16)
    assert closecall.compare(layer, fast, x, backward=False).passed
    fast.norm1.eps = fast.norm2.eps = 1e-6
    assert closecall.compare(layer, fast, x, backward=False).verdict == "different"


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_compiled_code(dtype, mode):
    model, port, x = blocks(dtype)
    model, port = model[0], port[0]
    report = closecall.compare(model, torch.compile(port, mode=mode), x)
    assert report.verdict == "rounding", report
    port.after.eps = 1e-6
    report = closecall.compare(model, torch.compile(port, mode=mode), x)
    assert place(report) == ("different", "after", "forward")


def graphed(function, example):
    fixed, graph = example.detach().clone(), torch.cuda.CUDAGraph()
    function(fixed)
    with torch.no_grad(), torch.cuda.graph(graph):
        result = function(fixed)

    def replay(x):
        fixed.copy_(x)
        graph.replay()
        return result.clone()

    return replay


def test_a_replayed_graph():
    model, port, x = blocks()
    example = torch.randn_like(x)
    report = closecall.compare(model, graphed(port, example), x, backward=False)
    assert report.verdict == "rounding", report
    port[1].after.eps = 1e-2
    report = closecall.compare(model, graphed(port, example), x, backward=False)
    assert report.verdict == "different", report


def test_graphed_callables():
    model, port, x = blocks()
    port = torch.cuda.make_graphed_callables(port, (x.detach().clone().requires_grad_(),))
    report = closecall.compare(model, port, x)
    assert report.verdict == "rounding", report


def test_a_copy_to_the_host_that_is_not_waited_for_is_never_wrongly_blamed():
    def fetched(x):
        y = (x @ x).to("cpu", non_blocking=True)
        torch.cuda.synchronize()
        return y / 3 * 3

    report = closecall.compare(lambda x: (x @ x).cpu(), fetched, randn(1024, 1024))
    assert report.verdict == "rounding", report
    assert "every op has a float64 shadow" in str(report)
