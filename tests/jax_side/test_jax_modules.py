"""The weights of Equinox and Flax modules are state, and get gradients."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
import torch
from flax import linen, nnx
from torch import nn

import closecall

pytestmark = pytest.mark.slow


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))


def arrays(layer):
    return jnp.array(layer.weight.detach().numpy()), jnp.array(layer.bias.detach().numpy())


def equinox_port(model, between):
    class Port(eqx.Module):
        layers: list

        def __call__(self, x):
            return self.layers[1](between(jnp.tanh(self.layers[0](x))))

    def linear(layer):
        fresh = eqx.nn.Linear(layer.in_features, layer.out_features, key=jax.random.key(0))
        return eqx.tree_at(lambda new: (new.weight, new.bias), fresh, arrays(layer))

    return Port([linear(model[0]), linear(model[2])])


def linen_port(model, between):
    class Port(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(4, name="b")(between(jnp.tanh(linen.Dense(8, name="a")(x))))

    layers = {"a": arrays(model[0]), "b": arrays(model[2])}
    return Port(), {"params": {k: {"kernel": w.T, "bias": b} for k, (w, b) in layers.items()}}


def nnx_port(model, between):
    class Port(nnx.Module):
        def __init__(self):
            self.a, self.b = nnx.Linear(6, 8, rngs=nnx.Rngs(0)), nnx.Linear(8, 4, rngs=nnx.Rngs(0))
            for layer, (weight, bias) in ((self.a, arrays(model[0])), (self.b, arrays(model[2]))):
                layer.kernel[...], layer.bias[...] = weight.T, bias

        def __call__(self, x):
            return self.b(between(jnp.tanh(self.a(x))))

    return Port()


def jitted_closure(port):
    return jax.jit(lambda x: jax.vmap(port)(x))


def applied(port, variables):
    params = variables["params"]
    return lambda x: port.apply({"params": params}, x)


FORMS = {
    "equinox, mapped": lambda *made: jax.vmap(equinox_port(*made)),
    "equinox, filtered": lambda *made: eqx.filter_jit(eqx.filter_vmap(equinox_port(*made))),
    "equinox, in a jitted closure": lambda *made: jitted_closure(equinox_port(*made)),
    "linen, bound": lambda *made: linen.Module.bind(*linen_port(*made)),
    "linen, partial": lambda *made: functools.partial(linen.Module.apply, *linen_port(*made)),
    "linen, in a closure": lambda *made: applied(*linen_port(*made)),
    "nnx": nnx_port,
    "nnx, in a closure": lambda *made: functools.partial(lambda m, x: m(x), nnx_port(*made)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_correct_port_passes_and_a_stopped_gradient_does_not(model, form):
    x = torch.randn(5, 6)
    report = closecall.compare(model, FORMS[form](model, lambda h: h), x, backward=True)
    assert report.verdict == "rounding", str(report)
    assert "4 gradients, 4 state tensors" in report.to_dict()["checked"][0]
    report = closecall.compare(model, FORMS[form](model, jax.lax.stop_gradient), x)
    assert (report.verdict, report.culprit.phase) == ("different", "backward"), str(report)


def test_a_damaged_weight_is_named(model):
    port = equinox_port(model, lambda h: h)
    port = eqx.tree_at(lambda old: old.layers[1].bias, port, replace_fn=lambda bias: bias + 1e-3)
    report = closecall.compare(model, jax.vmap(port), torch.randn(5, 6))
    assert report.verdict == "different"
    assert "bias" in str(report)


@pytest.mark.parametrize("in_a_closure", [False, True])
def test_an_nnx_module_in_training_is_left_as_found(in_a_closure):
    port = nnx.BatchNorm(6, rngs=nnx.Rngs(0))
    side = (lambda x: port(x)) if in_a_closure else port
    report = closecall.compare(
        nn.BatchNorm1d(6, track_running_stats=False), side, torch.randn(9, 6)
    )
    assert report.passed, str(report)
    assert not port.mean[...].any()


def test_a_scalar_weight_gets_its_gradient():
    class Scaled(eqx.Module):
        gain: jax.Array

        def __call__(self, x):
            return jnp.tanh(x * self.gain)

    gain = nn.Parameter(torch.tensor(0.7))
    sides = (lambda x: (x * gain).tanh()), Scaled(jnp.array(0.7, jnp.float32))
    report = closecall.compare(*sides, torch.randn(32), backward=True)
    assert report.passed, str(report)
    assert "1 gradient" in report.to_dict()["checked"][0]
