"""Which callables are JAX's, and what they may be given and return."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import closecall


def softplus(x):
    return jnp.log1p(jnp.exp(x))


def torch_softplus(x):
    return x.exp().add(1).log()


def imports_jax_itself(x):
    import jax.numpy

    return jax.numpy.log1p(jax.numpy.exp(x))


class Port:
    def __call__(self, x):
        return self.apply(x)

    def apply(self, x):
        return softplus(x)


def gradients(report):
    return [t["name"] for t in report.to_dict()["tensors"] if t["kind"] == "gradient"]


@pytest.fixture
def x():
    return torch.randn(8, 8, requires_grad=True)


@pytest.mark.parametrize(
    "port",
    [
        softplus,
        jax.jit(softplus),
        jax.vmap(softplus),
        functools.partial(lambda x, f: f(x), f=softplus),
        lambda x: softplus(jnp.asarray(x)),
        imports_jax_itself,
        Port(),
        Port().apply,
    ],
)
def test_jax_callables_are_recognised(port, x):
    report = closecall.compare(torch_softplus, port, x)
    assert report.verdict == "rounding"
    assert gradients(report) == ["args[0]"]
    assert "every op has a float64 shadow" in report.to_dict()["checked"]


def test_a_torch_function_that_mentions_jax_stays_torch(x):
    counter = nn.Linear(8, 8)
    counter.register_buffer("calls", torch.zeros(()))

    def side(x):
        counter.calls += 1
        return counter(x) * float(jnp.ones(()))

    assert closecall.compare(side, side, x).verdict == "identical"
    assert counter.calls == 0


def test_an_error_in_a_port_is_reported_in_its_own_terms(x):
    with pytest.raises(closecall.Error, match=r"candidate raised.*contracting dimensions"):
        closecall.compare(torch_softplus, lambda x: jnp.dot(x, jnp.ones((3, 3))), x)


def test_jax_arrays_suit_both_sides(x):
    report = closecall.compare(torch_softplus, softplus, jnp.array(x.detach().numpy()))
    assert (report.verdict, gradients(report)) == ("rounding", ["args[0]"])


@pytest.mark.parametrize("reference", [torch_softplus, lambda x: jnp.log(jnp.exp(x) + 1)])
def test_numpy_arrays_suit_both_sides(x, reference):
    report = closecall.compare(reference, softplus, x.detach().numpy())
    assert (report.verdict, gradients(report)) == ("rounding", ["args[0]"])


def test_pytrees_integers_and_settings(x):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Batch:
        rows: object
        index: object

    def reference(batch, *, extra, mode):
        picked = torch_softplus(batch.rows)[batch.index] * extra["gain"][0]
        return {"picked": picked, "best": batch.rows.argmax(-1), "mode": mode}

    def port(batch, *, extra, mode):
        picked = softplus(batch.rows)[batch.index] * extra["gain"][0]
        return {"picked": picked, "best": batch.rows.argmax(-1), "mode": mode}

    kwargs = {"extra": {"gain": [x[0].detach().requires_grad_()]}, "mode": "fast"}
    report = closecall.compare(reference, port, (Batch(x, torch.tensor([3, 3, 0])),), kwargs)
    assert report.verdict == "rounding"
    assert gradients(report) == ["args[0].rows", "kwargs.extra.gain[0]"]


def test_loss_and_select_get_tensors(x):
    options = {"select": lambda y: y[:4], "loss": lambda y: y.square().sum()}
    port = lambda x: softplus(x).at[4:].set(0)  # noqa: E731
    assert closecall.compare(torch_softplus, port, x, **options).passed
    assert closecall.compare(torch_softplus, port, x).verdict == "different"


def test_weights_in_a_closure(x):
    layer = nn.Linear(8, 8)

    def port(x, turn=True):
        weight = jnp.asarray(layer.weight.detach().numpy())
        return softplus(x) @ (weight.T if turn else weight) + layer.bias.detach().numpy()

    def reference(x):
        return layer(torch_softplus(x))

    assert closecall.compare(reference, port, x).verdict == "rounding"
    report = closecall.compare(reference, functools.partial(port, turn=False), x)
    assert (report.verdict, report.culprit.op) == ("different", "jax.dot_general")


def test_donated_arguments_survive(x):
    array = jnp.array(x.detach().numpy())
    assert closecall.compare(torch_softplus, jax.jit(softplus, donate_argnums=0), array).passed
    assert np.array_equal(array, x.detach())


@pytest.mark.parametrize("on", [False, True])
def test_the_x64_flag_is_left_as_found(x, on):
    with jax.enable_x64(on):
        assert closecall.compare(torch_softplus, softplus, x).passed
        assert jax.config.jax_enable_x64 is on
    assert not jax.config.jax_enable_x64


def test_float64_without_x64_is_a_loss_of_digits(x):
    report = closecall.compare(torch_softplus, softplus, x.detach().double())
    assert report.verdict == "imprecise"
    assert any("x64 flag is off" in note for note in report.to_dict()["notes"])
