"""Exact values from the jaxpr, and faults placed by them."""

import linecache
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax import lax

import closecall


def blamed_line(report):
    file, _, line = report.culprit.source.rpartition(":")
    return linecache.getline(file, int(line))


def test_expressions_read_as_torchs_do():
    report = closecall.compare(torch.sin, jax.jit(lambda x: (1 - x**3) / 0.1234567), torch.randn(9))
    computations = report.to_dict()["explanation"]["computations"]
    assert computations[1]["expression"] == "(1 - args[0] ** 3) / 0.1234567"


def recurrence(x):
    h, states = x[0], []
    for row in x.flip(0):
        h = (h * row + 0.1).tanh()
        states.append(h)
    return torch.stack(states).flip(0)


def scanned(x):
    return lax.scan(lambda h, row: (jnp.tanh(h * row + 0.1),) * 2, x[0], x, reverse=True)[1]


PAIRS = {
    "scan": (recurrence, scanned),
    "cond": (
        lambda x: x.tanh() if x.sum() > 0 else x.exp(),
        lambda x: lax.cond(x.sum() > 0, jnp.tanh, jnp.exp, x),
    ),
    "checkpoint and custom_jvp": (
        lambda x: x.tanh().relu(),
        jax.checkpoint(lambda x: jax.nn.relu(jnp.tanh(x))),
    ),
    "scatter": (
        lambda x: x.index_add(0, torch.tensor([1, 1]), x[:2].tanh()),
        lambda x: x.at[jnp.array([1, 1])].add(jnp.tanh(x[:2])),
    ),
}
SLOW_PAIRS = {
    "solve": (
        lambda x: torch.linalg.solve(x + 9 * torch.eye(8), x.tanh()),
        lambda x: jnp.linalg.solve(x + 9 * jnp.eye(8), jnp.tanh(x)),
    ),
    "convolution and pooling": (
        lambda x: F.max_pool2d(F.conv2d(x[None, None], x[None, None, :3, :3]), 2),
        lambda x: lax.reduce_window(
            lax.conv(x[None, None], x[None, None, :3, :3], (1, 1), "VALID"),
            *(-jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID"),
        ),
    ),
    "complex": (lambda x: torch.fft.rfft(x.tanh()), lambda x: jnp.fft.rfft(jnp.tanh(x))),
    "sorting": (
        lambda x: x.tanh().sort().values.cumsum(0) + x.topk(1).values,
        lambda x: jnp.sort(jnp.tanh(x)).cumsum(0) + lax.top_k(x, 1)[0],
    ),
    "attention": (
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        lambda x: jax.nn.dot_product_attention(*[x[:, None]] * 3, is_causal=True)[:, 0],
    ),
    "activations": (
        lambda x: F.gelu(x) + F.gelu(x, approximate="tanh") * F.softplus(x).log_softmax(-1),
        lambda x: jax.nn.gelu(x, False) + jax.nn.gelu(x) * jax.nn.log_softmax(jax.nn.softplus(x)),
    ),
    "random keys": (
        lambda x: x * torch.tensor(np.array(jax.random.normal(jax.random.key(0), (8, 8)))),
        lambda x: (
            jnp.exp(jnp.log(x * x) / 2) * jnp.sign(x) * jax.random.normal(jax.random.key(0), (8, 8))
        ),
    ),
}


@pytest.fixture
def x():
    return torch.randn(8, 8, requires_grad=True)


@pytest.mark.parametrize(
    "name", [*PAIRS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_PAIRS)]
)
def test_right_ports_differ_only_by_rounding(name, x):
    report = closecall.compare(*(PAIRS | SLOW_PAIRS)[name], x)
    assert report.verdict == "rounding", str(report)
    assert "1 gradient" in report.to_dict()["checked"][0]
    assert "every op has a float64 shadow" in report.to_dict()["checked"]


def test_a_while_loop_has_outputs_but_no_gradient(x):
    def port(x):
        return lax.while_loop(lambda h: h.max() > 0.7, jnp.tanh, x)

    def reference(x):
        return reference(x.tanh()) if x.max() > 0.7 else x

    assert closecall.compare(reference, port, x, backward=False).verdict == "rounding"
    with pytest.raises(closecall.Error, match="backward=False"):
        closecall.compare(reference, port, x)


def test_each_row_of_a_mapped_while_loop_stops_by_itself(x):
    def port(x):
        return jax.vmap(lambda row: lax.while_loop(lambda h: h.max() > 0.7, jnp.tanh, row))(x)

    def settled(row):
        return settled(row.tanh()) if row.max() > 0.7 else row

    report = closecall.compare(lambda x: torch.stack([*map(settled, x)]), port, x, backward=False)
    assert report.verdict == "rounding"
    assert "every op has a float64 shadow" in report.to_dict()["checked"]


@pytest.mark.slow
@pytest.mark.parametrize(("step", "verdict"), [(0.1, "rounding"), (0.1000001, "different")])
def test_refs_keep_their_shadow(x, step, verdict):
    def reference(x):
        y = x.clone()
        y[0] = x[1].tanh()
        y[1:3] = y[1:3] + x[4:6]
        return y + 0.1

    def port(x):
        ref = jax.new_ref(x)
        ref[0] = jnp.tanh(ref[1])
        jax.ref.addupdate(ref, slice(1, 3), x[4:6])

        def shift(row, _):
            ref[row] += step

        lax.fori_loop(0, 8, shift, None)
        return jax.freeze(ref)

    report = closecall.compare(reference, port, x)
    assert report.verdict == verdict, str(report)
    assert "every op has a float64 shadow" in report.to_dict()["checked"]


SHARDED = """
import jax, jax.numpy as jnp, torch, closecall
from jax import lax
from jax.sharding import AxisType, PartitionSpec as P

def reference(x, w):
    y = (x @ w).tanh()
    return y.roll(4, 0) * y.sum() + 0.1, y

def port(shift, kind):
    mesh = jax.make_mesh((2, 2), ("rows", "inner"), axis_types=(kind,) * 2)

    def body(x, w):
        y = jnp.tanh(lax.psum_scatter(x @ w, "inner", scatter_dimension=1, tiled=True))
        add = lambda total, row: (total + lax.psum(row.sum(), ("rows", "inner")), None)
        total, _ = lax.scan(add, 0.0, y)
        moved = lax.ppermute(y, "rows", [(0, 1), (1, 0)]) * total + shift
        turned = lax.all_to_all(y, "inner", 0, 1, tiled=True)
        return lax.all_gather(moved, "inner", axis=1, tiled=True, to="invarying"), turned

    specs = P("rows", "inner"), P("inner")
    mapped = jax.shard_map(
        body, mesh=mesh, in_specs=specs, out_specs=(P("rows"), P(("rows", "inner")))
    )
    return jax.jit(mapped)

torch.manual_seed(0)
args = tuple((torch.randn(8, 8) / 4).requires_grad_() for _ in range(2))
for shift, verdict in ((0.1, "rounding"), (0.100001, "different")):
    report = closecall.compare(reference, port(shift, AxisType.Auto), args)
    assert report.verdict == verdict, str(report)
    assert "every op has a float64 shadow" in report.to_dict()["checked"], str(report)
"""


@pytest.mark.slow
def test_shard_map_keeps_its_shadow():
    """The number of devices is fixed when JAX starts."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(
        [sys.executable, "-c", SHARDED], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_a_fault_below_the_noise_is_placed_inside_scan_and_jit(x):
    @jax.jit
    def port(x):
        def step(h, row):
            product = h * row
            with jax.named_scope("cell"):
                shifted = product + 0.1000001
            return (jnp.tanh(shifted),) * 2

        return lax.scan(step, x[0], x, reverse=True)[1]

    report = closecall.compare(recurrence, port, x)
    assert (report.verdict, report.culprit.module) == ("different", "cell")
    assert "0.1000001" in blamed_line(report)


def test_a_wrong_custom_vjp_is_placed_in_backward(x):
    @jax.custom_vjp
    def squash(x):
        return jnp.tanh(x)

    def backward(y, cotangent):
        return (cotangent * (1 - y),)

    squash.defvjp(lambda x: (jnp.tanh(x),) * 2, backward)
    report = closecall.compare(lambda x: x.tanh().exp(), lambda x: jnp.exp(squash(x)), x)
    assert (report.verdict, report.culprit.phase) == ("different", "backward")
    assert "squash(x)" in blamed_line(report)


def test_a_stopped_gradient_is_different(x):
    report = closecall.compare(
        lambda x: x * x.tanh(), lambda x: x * lax.stop_gradient(jnp.tanh(x)), x
    )
    assert (report.verdict, report.culprit.phase) == ("different", "backward")


def test_a_cached_helper_is_placed_at_its_own_call(x):
    def port(x):
        first = jnp.where(x > 0, x, x * x)
        return jnp.where(x > 0, x * x, first)

    def reference(x):
        return torch.where(x > 0, x, x * x)

    report = closecall.compare(reference, port, x, backward=False)
    assert "x * x, first" in blamed_line(report)


def test_lost_digits_are_imprecise(x):
    def port(x):
        return jnp.mean(x * x, -1) - jnp.mean(x, -1) ** 2

    report = closecall.compare(lambda x: x.var(-1, correction=0), port, torch.randn(32, 8) + 100)
    assert (report.verdict, report.culprit.op) == ("imprecise", "jax.sub")


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.001, "different")])
@pytest.mark.parametrize("how", ["callback", "python branch"])
def test_code_without_a_float64_form_is_judged_by_its_real_values(x, how, factor, verdict):
    def port(x):
        if how == "callback":
            return jax.pure_callback(lambda a: np.tanh(a) * np.float32(factor), x, x)
        return jnp.tanh(x) * factor if x.max() > 0 else x

    report = closecall.compare(torch.tanh, port, x.detach())
    assert report.verdict == verdict
    assert "no float64 shadow" in report.to_dict()["checked"][1]


@pytest.mark.slow
def test_the_ported_block():
    from examples import jax_transformer_block

    report = closecall.compare(**jax_transformer_block.case())
    assert report.verdict == "rounding"
    assert "11 gradients" in report.to_dict()["checked"][0]
    report = closecall.compare(**jax_transformer_block.case(interleaved=True))
    assert (report.verdict, report.culprit.module) == ("different", "rope")
    assert "if interleaved" in blamed_line(report)
