"""The real inductor, sound and with faults planted in it."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch._inductor import lowering
from torch._inductor.custom_graph_pass import CustomGraphPass

import closecall
from closecall.comparison.cases import load_case_file
from tests.compiled.planted import twins

pytestmark = pytest.mark.slow

aten = torch.ops.aten
EXAMPLE = Path(__file__).parents[2] / "examples" / "distilgpt2_compiled.py"


class TanhToSigmoid(CustomGraphPass):
    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=aten.tanh.default):
            node.target = aten.sigmoid.default

    def uuid(self):
        return "tanh to sigmoid"


def told(report, field):
    return str(report.to_dict()[field])


def test_sound_compiled_code_is_rounding():
    model, twin, x = twins()
    report = closecall.compare(model, torch.compile(twin), (x,))
    assert report.verdict == "rounding"
    assert "compiled code" in told(report, "checked")


def test_a_faulty_pass_is_named_and_the_advice_works():
    model, twin, x = twins()
    options = {"post_grad_custom_post_pass": TanhToSigmoid()}
    report = closecall.compare(model, torch.compile(twin, options=options), (x,), backward=False)
    assert (report.verdict, report.culprit.op) == ("different", "tanh")
    assert "inductor backend" in told(report, "cause")
    assert '"disabled_passes": "post_grad_custom_post_pass"' in told(report, "advice")
    mended = torch.compile(
        twin, options=options | {"disabled_passes": "post_grad_custom_post_pass"}
    )
    assert closecall.compare(model, mended, (x,), backward=False).passed


def test_a_fault_that_needs_dynamic_shapes(monkeypatch):
    tanh, sigmoid = (lowering.lowerings[op] for op in (aten.tanh.default, aten.sigmoid.default))

    def faulty(x):
        return tanh(x) if all(size.is_number for size in x.get_size()) else sigmoid(x)

    monkeypatch.setitem(lowering.lowerings, aten.tanh.default, faulty)
    model, twin, x = twins()
    # The fault is no part of the cache's key, so it must neither be stored nor be looked up.
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        report = closecall.compare(model, torch.compile(twin, dynamic=True), (x,), backward=False)
    assert (report.verdict, report.culprit.op) == ("different", "tanh")
    assert "dynamic=False" in told(report, "advice")


def test_inductors_own_dropout_is_not_called_a_bug():
    model, twin, x = twins(lambda: nn.Sequential(nn.Linear(6, 32), nn.Dropout(0.5)))
    report = closecall.compare(model, torch.compile(twin), (x,), backward=False)
    assert report.verdict == "inconclusive"
    assert "fallback_random" in told(report, "advice")


def test_a_fault_is_found_beside_dropout():
    model, twin, x = twins(lambda: nn.Sequential(nn.Linear(6, 32), nn.Dropout(0.5), nn.Tanh()))
    compiled = torch.compile(twin, options={"post_grad_custom_post_pass": TanhToSigmoid()})
    report = closecall.compare(model, compiled, (x,), backward=False)
    assert (report.verdict, report.culprit.module) == ("different", "2")


def test_distilgpt2_and_its_compiled_self_differ_by_rounding():
    assert closecall.compare(**load_case_file(EXAMPLE).case()).verdict == "rounding"


def test_a_fault_in_compiled_distilgpt2_is_placed():
    report = closecall.compare(**load_case_file(EXAMPLE).case(fault=True))
    assert report.verdict == "different"
    assert (report.culprit.module, report.culprit.op) == ("h.3.ln_2", "layer_norm")
    assert "pre_grad_custom_pass" in told(report, "advice")
