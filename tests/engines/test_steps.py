"""The step-by-step test, on dumps and on sides that have an `intermediates` method."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import closecall
from tests.engines.ports import TOKENS, Engine, Model, run_port

IDS = torch.arange(TOKENS)[None]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Model().eval()


@pytest.fixture
def dumped(tmp_path):
    def dump(taps, *only, output="logits"):
        kept = {n: t for n, t in taps.items() if not only or n == output or n.endswith(only)}
        save_file({n: t.contiguous().clone() for n, t in kept.items()}, tmp_path / "dump")
        return closecall.Dump(tmp_path / "dump", output=output)

    return dump


def steps(report):
    return [tensor["name"] for tensor in report.to_dict()["tensors"] if tensor["kind"] == "step"]


@pytest.mark.parametrize(
    ("dtype", "limit"), [(torch.float32, 5e-5), (torch.float16, 1e-2), (torch.bfloat16, 0.08)]
)
def test_a_sound_port_passes_in_its_own_precision(model, dumped, dtype, limit):
    taps = run_port(model, IDS, dtype)
    # Widened on its way out, as NumPy would have it.
    report = closecall.compare(model, dumped({n: t.float() for n, t in taps.items()}), IDS)
    assert report.verdict == "rounding", report
    assert 0 < report.to_dict()["detection_limit"] < limit
    assert {n for n in taps if not n.endswith("before_bias")} - {"logits"} <= set(steps(report))


@pytest.mark.parametrize(
    ("fault", "dtype", "module"),
    [
        ("epsilon", torch.float32, "blocks.1.norm1"),
        ("gelu", torch.float32, "blocks.1"),
        ("base", torch.bfloat16, "blocks.1"),
        ("pairs", torch.float16, "blocks.1"),
        ("norm weight", torch.bfloat16, "blocks.1.norm2"),
        ("other layer", torch.float32, "blocks.1"),
    ],
)
def test_a_fault_is_placed_in_its_step(model, dumped, fault, dtype, module):
    report = closecall.compare(model, dumped(run_port(model, IDS, dtype, fault)), IDS)
    assert report.verdict == "different", report
    assert f"{report.culprit.module}.".startswith(f"{module}."), report


@pytest.mark.parametrize(("fault", "verdict"), [(None, "rounding"), ("gelu", "different")])
def test_a_few_taps_are_enough(model, dumped, fault, verdict):
    report = closecall.compare(model, dumped(run_port(model, IDS, fault=fault), "block"), IDS)
    assert report.verdict == verdict, report
    assert not fault or report.culprit.module == "blocks.1"


def test_a_value_that_only_the_port_has_is_no_fault(model, dumped):
    dump = dumped(run_port(model, IDS), "before_bias", "block")
    report = closecall.compare(model, dump, IDS)
    assert report.verdict == "rounding", report
    assert "Only 3 of 15 intermediates were used" in str(report).splitlines()[0]


def test_right_intermediates_do_not_excuse_a_wrong_result(model, dumped):
    taps = run_port(model, IDS)
    taps["copy"] = taps["logits"].clone()
    taps["logits"][5, 7] += 1e-3
    assert closecall.compare(model, dumped(taps), IDS).verdict == "different"


def test_a_blunt_pass_says_so_in_its_first_line(model, dumped):
    report = closecall.compare(model, dumped(run_port(model, IDS, torch.bfloat16), "none"), IDS)
    assert report.verdict == "rounding"
    assert "could hide" in str(report).partition("Skipped")[0]


def test_intermediates_that_match_nothing_rule_out_a_pass(model, dumped):
    taps = {"logits": run_port(model, IDS)["logits"], "junk": torch.randn(TOKENS, 64)}
    assert closecall.compare(model, dumped(taps), IDS).verdict == "inconclusive"


def test_channels_last_images_from_a_folder(tmp_path):
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.Conv2d(8, 4, 3))
    x = torch.randn(2, 3, 12, 12)
    net(x * 2)
    wrong = copy.deepcopy(net.eval())
    wrong[1].eps = 1e-3
    for port, module in ((net, None), (wrong, "1")):
        for end in (1, 3):
            np.save(tmp_path / f"{end}.npy", port[:end](x).detach().permute(0, 2, 3, 1).numpy())
        np.save(tmp_path / "y.npy", port(x).detach().numpy())
        report = closecall.compare(net, closecall.Dump(tmp_path, output="y"), x)
        assert report.passed == (module is None), report
        assert (report.culprit and report.culprit.module) == module


@pytest.mark.parametrize(("fault", "verdict"), [(None, "rounding"), ("epsilon", "different")])
def test_a_side_with_an_intermediates_method(model, fault, verdict):
    before = copy.deepcopy(model.state_dict())
    report = closecall.compare(model, Engine(model, fault=fault), IDS)
    assert report.verdict == verdict, report
    assert not fault or report.culprit.module == "blocks.1.norm1"
    assert all(torch.equal(before[name], held) for name, held in model.state_dict().items())


def test_a_gradient_that_was_asked_for_is_a_gap(model, dumped):
    report = closecall.compare(model, dumped(run_port(model, IDS)), IDS, backward=True)
    assert report.verdict == "inconclusive"


def test_a_control_leaves_counts_alone(dumped):
    """As a mixture of experts counts its tokens. A count that moved down would be cut to less."""

    class Routed(nn.Linear):
        def forward(self, x):
            counts = torch.histc((x[:, 0] > 0).float(), bins=2, min=0, max=1)
            ends = counts.cumsum(0, dtype=torch.int32)
            return super().forward(x[(torch.arange(len(x)) + ends.sum()) % len(x)])

    torch.manual_seed(0)
    model = Routed(32, 32)
    for seed in range(4):
        x = torch.randn(64, 32, generator=torch.Generator().manual_seed(seed))
        dump = dumped({"logits": model(x).detach().half()})
        assert closecall.compare(model, dump, x).verdict == "rounding"


def test_bad_dumps_are_errors(model, dumped, tmp_path):
    taps = run_port(model, IDS)

    def refused(words, candidate, reference=model):
        with pytest.raises(closecall.Error, match=words):
            closecall.compare(reference, candidate, IDS)

    refused("same input", dumped(run_port(model, IDS + 40)))
    refused(r"shape \[8, 96\]", dumped(run_port(model, IDS[:, :8])))
    refused("no tensor 'logit'.*logits", dumped(taps, output="logit"))
    refused("pass it as the candidate", model, dumped(taps))
    refused("no .npy", closecall.Dump(tmp_path, output="logits"))
    (tmp_path / "dump").write_bytes((tmp_path / "dump").read_bytes()[:-9])
    refused("Cannot read", closecall.Dump(tmp_path / "dump", output="logits"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("as_dump", [False, True])
def test_half_precision_weights_that_nothing_declares(dumped, dtype, as_dump):
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32)), torch.randn(16, 32)
    result = copy.deepcopy(net).to(dtype).float()(x).detach()
    weights = [p.detach().to(dtype).float().numpy() for p in net.parameters()]

    def engine(x):
        return np.tanh(x.numpy() @ weights[0].T + weights[1]) @ weights[2].T + weights[3]

    candidate = dumped({"logits": result}) if as_dump else engine
    report = closecall.compare(net, candidate, x)
    assert report.verdict == "inconclusive", report
    assert f'precision="{str(dtype).removeprefix("torch.")}"' in str(report)
    assert closecall.compare(net, candidate, x, precision=dtype).verdict == "rounding"
    assert closecall.compare(net, candidate, x, precision="float32").verdict == "different"


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.policy, self.value = nn.Linear(8, 32), nn.Linear(32, 6), nn.Linear(32, 5)

    def forward(self, x):
        hidden = self.trunk(x).tanh()
        return {"policy": self.policy(hidden), "value": self.value(hidden)}


@pytest.mark.parametrize(
    ("name", "change", "verdict"),
    [
        ("value", lambda value: value, "rounding"),
        ("v", lambda value: value, "rounding"),
        ("value", lambda value: value.flip(1), "different"),
        ("v", lambda value: value * 1.01, "different"),
        ("v", lambda value: value.flip(1), "inconclusive"),
    ],
)
@torch.no_grad()
def test_a_second_output_in_a_dump_is_judged(dumped, name, change, verdict):
    heads, x = TwoHeads(), torch.randn(12, 8)
    taps = {"hidden": heads.trunk(x).tanh(), "logits": heads(x)["policy"]}
    report = closecall.compare(heads, dumped(taps | {name: change(heads(x)["value"])}), x)
    assert report.verdict == verdict, report
    assert "only the reference returns" not in str(report) or not report.passed
    assert "only the reference returns" in str(closecall.compare(heads, dumped(taps), x))


@torch.no_grad()
def test_a_long_step_is_not_blamed_on_its_start_for_one_stray_tap(dumped):
    layers, x = nn.Sequential(*(nn.Linear(16, 16) for _ in range(5))), torch.randn(12, 16)
    taps = {"first": layers[0](x), "logits": layers[4](-layers[:4](x)), "scratch": torch.randn(50)}
    report = closecall.compare(layers, dumped(taps), x)
    assert not report.passed
    assert report.culprit.module != "1", report


@pytest.mark.parametrize(("fill", "passed"), [(-1e4, True), (-torch.inf, True), (-5, False)])
def test_scores_may_be_masked_with_a_finite_number(dumped, fill, passed):
    def attention(scores, fill=-torch.inf):
        masked = (scores * 2).masked_fill(torch.ones(12, 12).triu(1).bool(), fill)
        return {"masked": masked, "logits": masked.softmax(-1)}

    scores = torch.randn(4, 12, 12)
    dump = dumped(attention(scores, fill))
    assert closecall.compare(lambda x: attention(x)["logits"], dump, scores).passed == passed


@torch.no_grad()
def test_a_folded_norm_is_not_blamed_for_a_later_fault(dumped):
    layers = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.LeakyReLU(0.1)).eval()
    layers[1].running_var.uniform_(0.5, 2)
    layers[1].running_mean.normal_()
    folded, x = nn.utils.fuse_linear_bn_eval(layers[0], layers[1]), torch.randn(16, 32)
    active = nn.functional.leaky_relu(folded(x))
    taps = {"product": x @ folded.weight.T, "sum": folded(x), "active": active}
    layers.append(nn.Linear(32, 8))
    report = closecall.compare(layers, dumped(taps | {"logits": layers[3](active)}), x)
    assert report.culprit.module == "2", report
