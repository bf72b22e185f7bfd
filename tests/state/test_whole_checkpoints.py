"""What lies beside a model counts: other weights, training state, settings and objects."""

import argparse
import copy
import dataclasses
import enum
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from closecall import compare_state
from tests.state.models import explanations, net, weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
HEAD = {"weight": torch.linspace(0, 1, 8).view(2, 4)}


@pytest.fixture
def diff(tmp_path):
    def compare(reference, candidate, **options):
        torch.save(reference, tmp_path / "a.pt")
        torch.save(candidate, tmp_path / "b.pt")
        return compare_state(tmp_path / "a.pt", tmp_path / "b.pt", **options)

    return compare


def first_line(report):
    return str(report).splitlines()[0]


def checkpoint():
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    model(torch.arange(4)).square().sum().backward()
    optimizer.step()
    return {
        "model": model.state_dict(),
        "ema": net(1).state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "epoch": 3,
        "args": argparse.Namespace(drop_path=0.1, output_dir="runs/1", data=Path("/data")),
        "torch_version": torch.__version__,
    }


@pytest.mark.parametrize("name", ["head", "ema", "best_model", "loss_head", "step_embedding"])
@pytest.mark.parametrize("rest", [{}, {"epoch": 1}])
def test_weights_that_one_checkpoint_lacks(diff, name, rest):
    fewer = {"model": weights()} | rest
    assert explanations(diff(fewer | {name: HEAD}, fewer)) == {f"{name}.weight": "missing"}
    assert explanations(diff(fewer, fewer | {name: HEAD})) == {f"{name}.weight": "extra"}


def test_a_head_is_part_of_the_model_where_nothing_is_a_trainers():
    parts = {"model": weights(), "head": HEAD}
    assert compare_state(parts, weights()).verdict == "different"
    merged = weights() | {"head.weight": HEAD["weight"]}
    assert compare_state(parts | {"epoch": 1}, merged).verdict == "identical"


def test_an_entry_with_the_name_of_a_module():
    old, new = (
        {"model": {"head.weight": HEAD["weight"]}, "head": {"weight": w}} for w in torch.eye(2)
    )
    assert compare_state(old, new).culprit.tensor == "/head.weight"


def test_bare_weights_meet_the_model_of_a_training_checkpoint(diff):
    saved = checkpoint()
    for report in (diff(saved, saved["model"]), diff(saved["model"], saved)):
        assert report.verdict == "identical"
        assert "alone, not its ema, optimizer" in first_line(report)


def test_an_optimizer_that_one_side_lacks_is_named_in_the_first_line(diff):
    saved = checkpoint()
    report = diff(saved, saved | {"optimizer": None})
    assert report.verdict == "identical"
    assert "Not compared: optimizer" in first_line(report)


EDITS = {
    "optimizer.state.1.exp_avg": lambda saved: saved["optimizer"]["state"][1]["exp_avg"].zero_(),
    "optimizer.state.0.step": lambda saved: saved["optimizer"]["state"].clear(),
    "optimizer.param_groups.0.lr": lambda saved: saved["optimizer"]["param_groups"][0].update(lr=1),
    "scheduler.last_epoch": lambda saved: saved["scheduler"].update(last_epoch=7),
    "args.drop_path": lambda saved: setattr(saved["args"], "drop_path", 0.2),
}


@pytest.mark.parametrize("name", EDITS)
def test_training_state_that_both_hold(diff, name):
    changed = checkpoint()
    EDITS[name](changed)
    report = diff(checkpoint(), changed)
    assert (report.verdict, report.culprit.tensor) == ("different", name)
    assert diff(checkpoint(), changed, key="model").verdict == "identical"


def test_an_optimizer_under_another_name(diff):
    changed = checkpoint()
    changed["opt"] = changed.pop("optimizer")
    assert diff(checkpoint(), changed).verdict == "identical"
    changed["opt"]["state"][1]["exp_avg_sq"].zero_()
    assert diff(checkpoint(), changed).verdict == "different"


def test_bookkeeping_is_no_difference(diff):
    changed = checkpoint() | {"epoch": 4, "torch_version": "2.1.0"}
    vars(changed["args"]).update(output_dir="runs/2", data=Path("/other"))
    del changed["optimizer"]["param_groups"][0]["maximize"]
    report = diff(checkpoint(), changed)
    assert report.verdict == "identical"
    assert "epoch (changed from 3 to 4)" in str(report)
    assert diff(checkpoint(), changed, key=".").verdict == "different"


def test_a_setting_on_one_side_is_undecided(diff):
    old, new = ({"model": weights(), "config": {"size": 8} | more} for more in ({}, {"scale": 2}))
    report = diff(old, new)
    assert report.verdict == "inconclusive"
    assert "config.scale" in str(report)


@pytest.mark.parametrize("damage", [lambda w: w + w.flip(0) / 2, torch.zeros_like, lambda w: w / 0])
def test_an_outlier_is_not_grouped_with_the_rest(damage):
    state, noise = weights(layers=6), weights(1, layers=6)
    tuned = {name: tensor + 0.006 * noise[name] for name, tensor in state.items()}
    tuned["layers.4.weight"] = damage(state["layers.4.weight"])
    report = compare_state(state, tuned)
    assert report.culprit.tensor == "layers.4.weight"
    assert "layers.4.weight: " in report.cause


class Activation(enum.Enum):
    RELU, GELU = "relu", "gelu"


@dataclasses.dataclass(slots=True)
class Config:
    activation: Activation = Activation.RELU


class Holder:
    def __init__(self, payload):
        self.payload = payload


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda seed: Config(list(Activation)[seed]),
        lambda seed: nn.CrossEntropyLoss(label_smoothing=seed / 10),
        np.random.default_rng,
        np.random.RandomState,
        lambda seed: torch.Generator().manual_seed(seed),
    ],
)
def test_objects_beside_the_weights_are_compared_without_their_code(diff, make, trust):
    first, second = ({"model": weights(), "extra": make(seed)} for seed in (0, 1))
    assert diff(first, weights(), trust=trust).verdict == "identical"
    assert diff(first, copy.deepcopy(first), trust=trust).verdict == "identical"
    assert diff(first, second, trust=trust).verdict == "different"


@pytest.mark.parametrize(
    "payload", [torch.randn, np.random.bytes, lambda size: np.random.rand(size).tolist()]
)
def test_an_object_that_may_hold_weights_is_no_pass(diff, payload):
    first, second = ({"model": weights(), "extra": Holder(payload(99)), "epoch": 1} for _ in "ab")
    report = diff(first, weights())
    assert report.verdict == "inconclusive"
    assert "extra (Holder)" in str(report)
    assert diff(first, weights(), key="model").verdict == "identical"
    assert diff(first, second).verdict == "different"
    assert diff(first, first).verdict == "identical"


def test_an_object_in_training_state_excuses_no_missing_weights(diff):
    saved = {"model": weights(), "rng": Holder(bytes(99))}
    assert diff(saved, weights()).verdict == "identical"
    assert diff(saved, weights(layers=2)).verdict == "different"


def test_an_object_that_cannot_be_looked_into():
    state = weights() | {"more": (tensor for tensor in weights().values())}
    assert compare_state(state, state).verdict == "inconclusive"


class Scaled(torch.Tensor):
    """Holds its levels itself, and its scale in an attribute."""

    @staticmethod
    def of(levels, scale):
        tensor = levels.as_subclass(Scaled)
        tensor.scale = scale
        return tensor


class Wrapped(torch.Tensor):
    """Holds all in attributes, as torchao's tensors do."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def of(levels, scale):
        tensor = torch.Tensor._make_wrapper_subclass(Wrapped, levels.shape)
        tensor.levels, tensor.scale = levels, scale
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        assert op is torch.ops.aten.detach.default
        return cls.of(args[0].levels, args[0].scale)


@pytest.mark.parametrize("kind", [Scaled, Wrapped])
@pytest.mark.parametrize("loading", ["inert", "trusted", "trusted without the class"])
def test_tensor_subclasses_keep_their_inner_tensors(kind, loading, tmp_path, monkeypatch):
    levels, scale = torch.arange(12.0), torch.linspace(1, 2, 4)
    files = {"a": (levels, scale), "b": (levels, 2 * scale), "c": (-levels, scale)}
    for name, parts in files.items():
        torch.save({"w": kind.of(*parts)}, tmp_path / name)
    if loading == "trusted without the class":
        monkeypatch.delattr(sys.modules[__name__], kind.__name__)
    a, b, c = (tmp_path / name for name in files)
    trust = loading != "inert"
    assert compare_state(a, a, trust=trust).verdict == "identical"
    assert explanations(compare_state(a, b, trust=trust)) == {"w.scale": "scaled by 2"}
    assert compare_state(a, c, trust=trust).verdict == "different"
    assert compare_state({"w": levels}, a, trust=trust).verdict == "inconclusive"


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda model, path: torch.jit.save(torch.jit.script(model), path),
        lambda model, path: torch.jit.save(torch.jit.trace(model, torch.arange(4)), path),
        pytest.param(
            lambda model, path: torch.export.save(
                torch.export.export(model, (torch.arange(4),)), path
            ),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_equal_weights_in_programs_that_differ(save, tmp_path):
    for name, eps in (("a", 1e-5), ("b", 1e-5), ("c", 1e-3)):
        model = net()
        model.norm.eps = eps
        save(model, tmp_path / f"{name}.pt2")
    assert compare_state(tmp_path / "a.pt2", tmp_path / "b.pt2").verdict == "identical"
    assert not compare_state(tmp_path / "a.pt2", tmp_path / "c.pt2").passed


def test_packed_weights_in_a_pickled_module(diff, tmp_path):
    first, second = (torch.ao.quantization.quantize_dynamic(net(), {nn.Linear}) for _ in "ab")
    assert diff(first, second).verdict == "identical"
    assert compare_state(first, tmp_path / "b.pt").verdict == "inconclusive"
    assert compare_state(first, tmp_path / "b.pt", trust=True).verdict == "identical"
    second.hidden = torch.ao.quantization.quantize_dynamic(net(1), {nn.Linear}).hidden
    assert diff(first, second).verdict == "different"
