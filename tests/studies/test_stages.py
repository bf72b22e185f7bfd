import copy
import tempfile
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from closecall import Error, compare_stages, round_trip
from tests.core.models import batch, mlp

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


def table(report):
    return {name: tuple(row) for name, *row in report.to_dict()["tables"][0]["rows"]}


def zero_bias(model):
    model.down.bias.data.zero_()
    return model


def loaded(state, **options):
    model = mlp()
    model.load_state_dict(state, **options)
    return model


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.tensor(0.5), persistent=False)

    def forward(self, tokens, shift=None):
        hidden = self.norm(self.embed(tokens)) * self.scale
        return {"logits": self.head(hidden if shift is None else hidden + shift)}


def test_the_first_stage_that_breaks_the_model_is_named():
    stages = {"copy": copy.deepcopy, "prune": zero_bias, "save": round_trip("torch.save")}
    report = compare_stages(mlp(), stages, batch())
    assert report.verdict == "different"
    assert (report.culprit.stage, report.culprit.tensor) == ("prune", "down.bias")
    assert "zeroed" in report.cause
    assert [row[1] for row in table(report).values()] == ["identical", "different", "different"]


def test_a_change_of_behaviour_with_equal_tensors_is_located():
    def port(model):
        model.norm.eps = 1e-6
        return model

    report = compare_stages(mlp(), {"copy": copy.deepcopy, "port": port}, batch())
    assert (report.culprit.stage, report.culprit.module) == ("port", "norm")
    assert table(report)["port"][1:3] == ("identical", "different")


@pytest.mark.parametrize("damage", [zero_bias, lambda model: setattr(model.norm, "eps", 0.1)])
def test_damage_to_the_input_is_caught_although_the_result_is_sound(damage):
    def export(model):
        result = copy.deepcopy(model)
        damage(model)
        return result

    model = mlp()
    report = compare_stages(model, {"export": export}, batch())
    assert (report.verdict, report.culprit.stage) == ("different", "export")
    assert "in place" in str(report)
    assert model.down.bias.all()
    assert model.norm.eps == 1e-5


@pytest.mark.parametrize("failure", [None, ValueError, KeyboardInterrupt])
def test_nothing_is_left_behind(failure, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = mlp()
    before, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    def through_the_closure(_):
        zero_bias(model).half().eval()
        torch.rand(3)
        if failure:
            raise failure
        return model

    stages = {"save": round_trip("safetensors"), "meddle": through_the_closure}
    if failure:
        with pytest.raises({ValueError: Error}.get(failure, failure)):
            compare_stages(model, stages, torch.ones(2, 16))
    else:
        assert compare_stages(model, stages, torch.ones(2, 16)).culprit.stage == "meddle"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert stream.equal(torch.get_rng_state())
    assert not list(tmp_path.glob("closecall*"))


def test_a_cast_and_its_undoing_are_rounding_but_a_hidden_one_is_imprecise():
    cast = {"narrow": lambda m: m.bfloat16(), "save": round_trip("torchscript")}
    report = compare_stages(mlp(), cast | {"widen": lambda m: m.float()}, batch())
    assert (report.verdict, report.culprit.stage) == ("rounding", "narrow")
    hidden = compare_stages(mlp(), {"save": lambda m: m.bfloat16().float()}, batch())
    assert hidden.verdict == "imprecise"


def test_folding_changes_the_tensors_and_is_no_fault():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval()
    model[1].running_var.uniform_(0.5, 2)
    stages = {"fold": lambda m: fuse_conv_bn_eval(*m)}
    report = compare_stages(model, stages, torch.randn(2, 3, 8, 8), backward=False)
    assert report.verdict == "rounding"
    assert table(report)["fold"][-1] == "stored in another form"


def test_freezing_a_scripted_model_is_no_loss_of_its_tensors():
    model, stages = torch.jit.script(mlp().eval()), {"freeze": torch.jit.freeze}
    assert compare_stages(model, stages, batch().detach()).passed


def test_a_function_can_be_the_model_only_if_it_holds_nothing():
    model, stages = mlp(), {"negate": lambda function: lambda x: -function(x)}
    assert compare_stages(torch.sin, stages, batch()).culprit.stage == "negate"
    with pytest.raises(Error, match="cannot be copied"):
        compare_stages(lambda x: model(x), stages, batch())


def test_files_and_dicts_pass_between_stages_in_any_form(tmp_path):
    def save(state):
        torch.save(state, tmp_path / "model.pt")
        return tmp_path / "model.pt"

    stages = {
        "convert": lambda m: {k.upper(): v.flip(0) for k, v in m.state_dict().items()},
        "save": save,
        "load": lambda path: loaded({k.lower(): v.flip(0) for k, v in torch.load(path).items()}),
    }
    assert compare_stages(mlp(), stages, batch()).verdict == "identical"
    with pytest.raises(Error, match="Stage 'last' raised"):
        compare_stages(mlp(), stages | {"last": lambda model: 1 / 0}, batch())


def test_a_dict_that_lost_a_tensor_is_blamed_before_the_loader():
    torch.manual_seed(0)
    stages = {
        "filter": lambda m: {k: v for k, v in m.state_dict().items() if k != "up.bias"},
        "load": lambda state: loaded(state, strict=False),
    }
    report = compare_stages(mlp(), stages, batch())
    assert (report.culprit.stage, report.culprit.tensor) == ("filter", "up.bias")


def test_a_model_that_is_never_loaded_does_not_pass_by_sharing_the_seed():
    torch.manual_seed(0)
    model = nn.Linear(16, 4)
    assert (
        compare_stages(model, {"load": lambda _: nn.Linear(16, 4)}, batch()).verdict == "different"
    )


@pytest.mark.parametrize(
    "harm",
    [
        lambda model: setattr(model.head, "weight", nn.Parameter(model.head.weight.clone())),
        lambda model: delattr(model, "spare"),
    ],
)
def test_state_that_these_inputs_do_not_show_still_counts(harm):
    model = Tied().eval()
    model.spare = nn.Linear(2, 2)
    stages = {"load": lambda model: harm(model) or model}
    assert compare_stages(model, stages, torch.arange(4), backward=False).verdict == "different"


def test_the_first_stage_sees_the_callers_layout_in_memory():
    model, offsets = mlp(), []
    weights = list(model.parameters())
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights).detach(), weights)
    model.lock = threading.Lock()
    look = {"look": lambda m: offsets.extend(p.storage_offset() for p in m.parameters()) or m}
    assert compare_stages(model, look, batch()).verdict == "identical"
    assert offsets == [weight.storage_offset() for weight in weights]


def test_without_inputs_only_the_state_is_compared():
    report = compare_stages(mlp(), {"save": round_trip("torch.save"), "prune": zero_bias})
    assert report.culprit.stage == "prune"
    assert compare_stages(mlp().state_dict(), {"copy": dict}).verdict == "identical"


def test_a_result_that_cannot_be_checked_does_not_pass():
    report = compare_stages(mlp(), {"copy": copy.deepcopy, "save": lambda model: None}, batch())
    assert (report.verdict, report.culprit.stage) == ("inconclusive", "save")


def test_a_result_that_no_longer_runs_is_broken():
    report = compare_stages(mlp(), {"swap": lambda m: nn.Sequential(m.down, m.up)}, batch())
    assert (report.verdict, report.culprit.stage) == ("different", "swap")


def test_a_stage_that_raises_is_named_unless_an_earlier_one_broke_the_model():
    with pytest.raises(Error, match="Stage 'load' raised ZeroDivisionError") as caught:
        compare_stages(mlp(), {"load": lambda model: 1 / 0}, batch())
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    stages = {"prune": zero_bias, "load": lambda model: 1 / 0, "move": lambda model: model}
    report = compare_stages(mlp(), stages, batch())
    assert report.culprit.stage == "prune"
    assert [row[-1] for row in table(report).values()] == [None, "raised", "not reached"]


@pytest.mark.parametrize(
    "kind",
    [
        "torch.save",
        "safetensors",
        "torchscript",
        pytest.param("torch.export", marks=pytest.mark.slow),
    ],
)
def test_round_trips_keep_ties_buffers_and_keywords(kind):
    inputs = (torch.arange(4),), {"shift": torch.randn(4)}
    # An exported program comes back with its tied weights apart, which only gradients show.
    backward = kind != "torch.export"
    report = compare_stages(Tied(), {kind: round_trip(kind)}, *inputs, backward=backward)
    assert report.verdict == "identical", report


def test_a_round_trip_shows_what_loading_leaves_unfilled():
    model = mlp()
    model.down._load_from_state_dict = lambda *_: None
    report = compare_stages(model, {"save": round_trip("torch.save")}, batch())
    assert (report.verdict, report.culprit.module) == ("different", "down")


@pytest.mark.slow
def test_an_onnx_file_is_run():
    report = compare_stages(mlp().eval(), {"export": round_trip("onnx")}, batch().detach())
    assert report.passed, report
    assert table(report)["export"][0] == "ONNX file"
    assert table(report)["export"][2] in ("identical", "rounding")


@pytest.mark.parametrize(
    ("model", "stages", "message"),
    [
        (nn.Tanh(), {}, "must map names"),
        (nn.Tanh(), [copy.copy], "must map names"),
        (nn.Tanh(), {"save": "onnx"}, "'save': str"),
        (nn.Tanh, {"copy": copy.copy}, "the class Tanh"),
        (None, {"copy": copy.copy}, "NoneType"),
        (nn.LazyLinear(3), {"copy": copy.copy}, "no values yet"),
        (nn.Linear(3, 3), {"copy": copy.copy}, "The model raised"),
        (nn.Tanh(), {"text": str, "save": round_trip("onnx")}, "needs a module"),
    ],
)
def test_bad_input_is_refused(model, stages, message):
    with pytest.raises(Error, match=message):
        compare_stages(model, stages, batch())


def test_an_unknown_round_trip_lists_the_known_ones():
    with pytest.raises(Error, match="safetensors"):
        round_trip("pickle")


def test_lost_digits_hide_no_later_bug():
    def coarse(model):
        model.act.register_forward_hook(lambda _, __, out: out.half().float())
        return model

    stages = {"coarse": coarse, "copy": copy.deepcopy}
    report = compare_stages(mlp(), stages, batch())
    assert (report.verdict, report.culprit.stage) == ("imprecise", "coarse")
    report = compare_stages(mlp(), stages | {"zero": zero_bias}, batch())
    assert (report.verdict, report.culprit.stage) == ("different", "zero")
    assert report.culprit.tensor == "down.bias"
    assert "before that, stage 'coarse' already loses digits" in report.notes
