"""MXNet 1.9.1, for real, against torch."""

from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import closecall
from examples import mxnet_convolution

TARGETS = Path(__file__).with_name("mxnet_targets.py")
slow = pytest.mark.slow


@pytest.fixture
def mxnet(mxnet_python):
    def side(name, env=None, **options):
        return closecall.Process(
            f"{TARGETS}:{name}", options=options, python=mxnet_python, env=env, arrays="numpy"
        )

    return side


@pytest.fixture
def port(mxnet):
    """Compares a torch network with its MXNet twin, which takes `options`."""

    def compare(**options):
        torch.manual_seed(0)
        layers = OrderedDict(
            conv=nn.Conv2d(3, 8, 3, padding=1),
            bn=nn.BatchNorm2d(8),
            act=nn.LeakyReLU(0.1),
            pool=nn.MaxPool2d(2),
            flat=nn.Flatten(),
            fc=nn.Linear(128, 16),
            norm=nn.LayerNorm(16),
        )
        if "tail" in options:
            layers["tail"] = nn.Hardsigmoid() if options["tail"] == "hard_sigmoid" else Sinh()
        model = nn.Sequential(layers).eval()
        weights = {}
        for name, tensor in model.state_dict().items():
            if name.startswith(("bn.", "norm.")):
                if not tensor.is_floating_point():
                    continue
                tensor.uniform_(0.5, 1.5)
                name = name.replace("weight", "gamma").replace("bias", "beta")
            weights[name.replace(".", "_").replace("running", "moving")] = tensor
        x = torch.randn(4, 3, 8, 8, requires_grad=True)
        return closecall.compare(model, mxnet("network", weights=weights, **options), x)

    return compare


class Sinh(nn.Module):
    def forward(self, x):
        return x.sinh()


def kinds(report):
    return [tensor["kind"] for tensor in report.to_dict()["tensors"]]


@pytest.mark.parametrize(
    ("mkldnn", "grad_req"),
    [(1, "write"), pytest.param(0, "write", marks=slow), pytest.param(1, "null", marks=slow)],
)
def test_the_example_convolution_is_safe(mxnet_python, mkldnn, grad_req):
    report = closecall.compare(**mxnet_convolution.case(mkldnn, grad_req))
    assert report.passed, report
    assert kinds(report).count("gradient") == (0 if grad_req == "null" else 3)


@slow
def test_mxnet_against_itself_without_onednn(mxnet_python):
    plain, onednn = (mxnet_convolution.case(mkldnn) for mkldnn in (0, 1))
    report = closecall.compare(plain["candidate"], onednn["candidate"], plain["args"])
    assert report.verdict == "rounding", report


@slow
def test_a_right_port_is_rounding_and_its_weights_have_gradients(port):
    report = port()
    assert report.verdict == "rounding", report
    assert kinds(report).count("gradient") == 9


@pytest.mark.parametrize(
    ("fault", "node", "op"),
    [
        # Far below what float32 can show.
        ({"eps": 1.001e-5}, "bn", "BatchNorm"),
        pytest.param({"slope": 0.11}, "act", "LeakyReLU", marks=slow),
        pytest.param({"norm_eps": 1e-6}, "norm", "LayerNorm", marks=slow),
    ],
)
def test_a_fault_is_placed_at_its_node(port, fault, node, op):
    report = port(**fault)
    assert report.verdict == "different", report
    assert (report.culprit.module, report.culprit.op) == (node, op)


@slow
def test_a_hidden_downcast_is_imprecise(port):
    report = port(half=True)
    assert report.verdict == "imprecise", report


@slow
@pytest.mark.parametrize(("tail", "verdict"), [("sinh", "rounding"), ("hard_sigmoid", "different")])
def test_an_operator_without_a_trusted_float64_form_is_named(port, tail, verdict):
    # MXNet's hard sigmoid has a slope of 1/5 and torch's of 1/6.
    report = port(tail=tail)
    assert report.verdict == verdict, report
    assert f"MXNet ({tail})" in str(report) if report.passed else report.culprit.module == "tail"


@slow
def test_a_gluon_block(mxnet):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 16), nn.Tanh())
    side = mxnet("gluon_dense", weight=model[0].weight, bias=model[0].bias)
    report = closecall.compare(model, side, torch.randn(8, 32))
    assert report.passed, report
    assert kinds(report).count("gradient") == 2


# From 8 uses of a value on, MXNet's backward ops add into one buffer, and some overwrite it.
SUMS_APART = {"MXNET_EXEC_INPLACE_GRAD_SUM_CAP": 1000}


@slow
@pytest.mark.parametrize(("env", "verdict"), [({}, "different"), (SUMS_APART, "rounding")])
def test_mxnets_own_bug_in_summing_gradients_is_found(mxnet, env, verdict):
    torch.manual_seed(0)
    report = closecall.compare(
        lambda x: (*(x.sin() for _ in range(4)), x.clamp(-1, 1), *(x.cos() for _ in range(4))),
        mxnet("expressions", env, sources=["sin(x)"] * 4 + ["clip(x, -1, 1)"] + ["cos(x)"] * 4),
        torch.randn(8, 8, requires_grad=True),
    )
    assert report.verdict == verdict, report


SAME_NAME = ("abs", "cos", "erf", "exp", "expm1", "negative", "relu", "sigmoid", "sin", "tanh")
ON_POSITIVES = ("log", "log1p", "reciprocal", "rsqrt", "sqrt", "square")
OPERATORS = {
    **{f"{op}(x)": lambda x, y, i, op=op: getattr(torch, op)(x) for op in SAME_NAME},
    **{f"{op}(y)": lambda x, y, i, op=op: getattr(torch, op)(y) for op in ON_POSITIVES},
    "softsign(x)": lambda x, y, i: F.softsign(x),
    "Activation(x, 'softrelu')": lambda x, y, i: F.softplus(x),
    "Activation(Activation(x, 'tanh'), 'sigmoid')": lambda x, y, i: x.tanh().sigmoid(),
    "Activation(Activation(x, 'relu'), 'softsign')": lambda x, y, i: F.softsign(x.relu()),
    # In a graph this large, MXNet gets the real gradient of a computed slope wrong.
    "LeakyReLU(x, BlockGrad(mean(y, (0, 2))), act_type='prelu')": lambda x, y, i: F.prelu(
        x, y.mean((0, 2)).detach()
    ),
    "broadcast_maximum(x, y) * broadcast_minimum(x, y)": lambda x, y, i: x * y,
    "broadcast_mul(broadcast_add(x, y), broadcast_sub(x, y))": lambda x, y, i: (x + y) * (x - y),
    "LeakyReLU(x, act_type='gelu')": lambda x, y, i: F.gelu(x),
    "LeakyReLU(x, act_type='elu', slope=0.3)": lambda x, y, i: F.elu(x, 0.3),
    "clip(x, -0.3, 0.7)": lambda x, y, i: x.clamp(-0.3, 0.7),
    "maximum(x, 0.3) + minimum(y, 0.7)": lambda x, y, i: x.clamp(min=0.3) + y.clamp(max=0.7),
    "(0.1 - x * 0.3) / 0.7 + 0.9 / y + y**0.3": lambda x, y, i: (
        (0.1 - x * 0.3) / 0.7 + 0.9 / y + y**0.3
    ),
    "add_n(x / y, x * y, x - y)": lambda x, y, i: x / y + x * y + (x - y),
    "broadcast_div(x, sum(y, 1, keepdims=True))": lambda x, y, i: x / y.sum(1, keepdim=True),
    "mean(x, 1) + max(x, 1) * min(y, 1)": lambda x, y, i: x.mean(1) + x.amax(1) * y.amin(1),
    "norm(x, axis=1)": lambda x, y, i: x.norm(dim=1),
    "softmax(x, temperature=0.3)": lambda x, y, i: (x / 0.3).softmax(-1),
    "log_softmax(x, axis=1)": lambda x, y, i: x.log_softmax(1),
    "batch_dot(x, y, transpose_b=True)": lambda x, y, i: x @ y.mT,
    "dot(flatten(x), transpose(flatten(y)))": lambda x, y, i: x.flatten(1) @ y.flatten(1).T,
    "Pooling(x, kernel=(3,), pool_type='avg')": lambda x, y, i: F.avg_pool1d(x, 3, 1),
    "Deconvolution(x, y, kernel=(6,), num_filter=4)": lambda x, y, i: F.conv_transpose1d(x, y),
    "Embedding(index, flatten(x), 4, 24)": lambda x, y, i: F.embedding(i, x.flatten(1)),
    "Pooling(y, kernel=(3,), pool_type='lp', p_value=2)": lambda x, y, i: F.lp_pool1d(y, 2, 3, 1),
    "take(reverse(swapaxes(x, 0, 1), 2), index)": lambda x, y, i: x.transpose(0, 1).flip(2)[i],
    "pick(slice_axis(flatten(x), 0, 0, 3), index)": lambda x, y, i: x.flatten(1)[range(3), i],
    "where(relu(x), ones_like(x), y)": lambda x, y, i: torch.where(x > 0, 1, y),
    "tile(repeat(x, 2, 0), (2,))": lambda x, y, i: x.repeat_interleave(2, 0).tile(2),
    "broadcast_axis(expand_dims(x, 0), 0, 3)": lambda x, y, i: x.expand(3, -1, -1, -1),
    "stack(x, BlockGrad(y))": lambda x, y, i: torch.stack([x, y.detach()]),
    "concat(split(x, 2, axis=1)[1], y, dim=1)": lambda x, y, i: torch.cat([x[:, 2:], y], 1),
}


@slow
def test_trusted_operators_are_exact_in_float64_forward_and_backward(mxnet):
    torch.manual_seed(0)
    x, y = torch.randn(4, 4, 6), torch.rand(4, 4, 6) + 0.5
    report = closecall.compare(
        lambda *args: tuple(operator(*args) for operator in OPERATORS.values()),
        # The oneDNN backward of MXNet raises on this graph.
        mxnet("expressions", SUMS_APART | {"MXNET_MKLDNN_ENABLED": 0}, sources=list(OPERATORS)),
        (x.requires_grad_(), y.requires_grad_(), torch.tensor([3, 0, 3])),
    )
    assert report.verdict == "rounding", report
    assert kinds(report) == ["output"] * len(OPERATORS) + ["gradient"] * 2
    assert "every op has a float64 shadow" in report.to_dict()["checked"]


def test_that_environment_sees_none_of_these_packages(mxnet_python, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(torch.__file__).parents[1]))
    side = closecall.Process(f"{TARGETS}:network", python=mxnet_python)
    with pytest.raises(closecall.Error, match=r"needs torch .* No module named 'torch'"):
        closecall.compare(torch.neg, side, torch.ones(2))
