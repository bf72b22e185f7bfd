"""Real gloo ranks against the model in one process."""

import linecache

import pytest
import torch
from torch import nn

import closecall
from tests.distributed import rank_targets
from tests.distributed.rank_targets import WIDTH, Transformer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_ranks")]
COMBINES = {"rows": "cat", "swapped rows": "cat", "loss": "mean"}


def spread(way, model, *, ranks=2, combine=None, **settings):
    return closecall.Distributed(
        f"{rank_targets.__file__}:build",
        world_size=ranks,
        options={"way": way, "model": model, **settings},
        combine=combine or COMBINES.get(settings.get("batch"), "replicated"),
    )


def batch(dtype=torch.float32, rows=6):
    return torch.randn(rows, 5, WIDTH).to(dtype).requires_grad_()


def compare(way, *, held=torch.float32, rows=6, hidden=24, options=None, **settings):
    model = Transformer(hidden).to(held)
    with_loss = settings.get("batch") == "loss"
    reference = (lambda x: model(x).square().mean()) if with_loss else model
    candidate = spread(way, model, **settings)
    return closecall.compare(reference, candidate, batch(held, rows), **options or {})


def line(culprit):
    file, _, number = culprit.source.rpartition(":")
    return linecache.getline(file, int(number))


@pytest.mark.parametrize(
    ("way", "settings"),
    [
        ("ddp", {}),
        ("ddp", {"batch": "rows", "rows": 5, "options": {"loss": lambda y: y.square().mean()}}),
        ("ddp", {"batch": "loss", "gradient_as_bucket_view": True, "bucket_cap_mb": 0.002}),
        ("ddp", {"batch": "rows", "held": torch.bfloat16}),
        ("fsdp", {"batch": "loss", "hidden": 23}),
        ("fsdp", {"batch": "rows", "dtype": torch.bfloat16}),
        ("tensor_parallel", {}),
        ("tensor_parallel", {"held": torch.bfloat16}),
        ("by_hand", {"fault": "divided bias", "hidden": 23}),
        ("by_hand", {"fault": "gather"}),
        ("by_hand", {"fault": "bias on rank 0"}),
    ],
)
def test_a_right_strategy_is_safe(way, settings):
    report = compare(way, **settings)
    assert report.passed, report
    checked = " ".join(report.to_dict()["checked"])
    assert "35 gradients, 34 state tensors" in checked
    assert "no float64 shadow" not in checked
    assert "2 ranks of the candidate, whose replicas agree bit for bit" in checked


@pytest.mark.parametrize(
    ("way", "settings", "phase", "module", "cause"),
    [
        ("ddp", {"batch": "loss", "fault": "no sync"}, "backward", "head", "no collective"),
        ("tensor_parallel", {"fault": "no all-reduce"}, "forward", "mlp.down", "no collective"),
        ("by_hand", {"fault": "no all-reduce"}, "forward", "mlp.down", "no collective"),
        ("by_hand", {"fault": "no all-reduce in backward"}, "backward", "mlp.up", "no collective"),
        ("by_hand", {"fault": "bias"}, "forward", "mlp.down", "adds blocks.1.mlp.down.bias"),
        ("by_hand", {"fault": "mean"}, "forward", "mlp.down", "exactly 1/2 of"),
        ("by_hand", {"fault": "reduced twice"}, "backward", "mlp.down", "already holds"),
        ("by_hand", {"fault": "gather order"}, "forward", "mlp.up", "in a wrong order"),
    ],
)
def test_a_fault_of_all_ranks_is_placed(way, settings, phase, module, cause):
    report = compare(way, **settings)
    assert report.verdict == "different"
    culprit = report.culprit
    assert (culprit.phase, culprit.module.removeprefix("blocks.1.")) == (phase, module), report
    assert culprit.rank == 0
    assert "rank_targets.py" in culprit.source
    assert cause in report.to_dict()["cause"]


@pytest.mark.parametrize(("way", "fed"), [("ddp", "rows"), ("fsdp", "loss")])
def test_a_sum_for_a_mean_is_placed_at_the_collective(way, fed):
    report = compare(way, batch=fed, fault="sum")
    assert (report.verdict, report.culprit.phase) == ("different", "backward")
    assert report.culprit.op.startswith("c10d."), report
    assert "exactly 2 times" in report.to_dict()["cause"]
    assert way == "fsdp" or "dist.all_reduce(" in line(report.culprit)


@pytest.mark.parametrize("way", ["tensor_parallel", "by_hand"])
def test_swapped_shards_are_named(way):
    report = compare(way, fault="shard order")
    assert (report.verdict, report.culprit.tensor) == ("different", "blocks.1.mlp.up.weight")
    assert "rank 0 holds the shard that belongs on rank 1" in report.to_dict()["cause"]


def test_a_loss_with_a_reduction_of_its_own_is_no_collective():
    labels = torch.randint(7, (30,))
    options = {"loss": lambda y: nn.functional.cross_entropy(y.flatten(0, 1), labels)}
    report = compare("ddp", batch="rows", fault="no sync", options=options)
    assert report.culprit.module == "head"
    assert "no collective" in report.to_dict()["cause"]


@pytest.mark.parametrize("fault", ["ignored", "no sync"])
def test_a_gradient_that_fsdp_leaves_unreduced_is_named(fault):
    report = compare("fsdp", batch="loss", fault=fault)
    assert report.culprit.tensor.startswith("blocks.0."), report
    assert "no collective" in report.cause, report
    assert fault != "ignored" or report.culprit.tensor == "blocks.0.norm2.weight"


def test_swapped_rows_are_named():
    report = compare("ddp", batch="swapped rows")
    assert (report.verdict, report.culprit.tensor) == ("different", "output")
    assert "not in the order of the ranks" in report.to_dict()["cause"]


@pytest.mark.parametrize(
    ("way", "settings", "phase", "module"),
    [
        ("ddp", {"fault": "drift"}, "state", "norm2"),
        ("fsdp", {"fault": "drift", "batch": "loss"}, "state", "norm2"),
        ("ddp", {"fault": "backward"}, "backward", "mlp.act"),
        ("fsdp", {"fault": "gelu", "batch": "rows"}, "forward", "mlp.act"),
        ("tensor_parallel", {"fault": "eps", "held": torch.bfloat16}, "forward", "norm2"),
        ("by_hand", {"fault": "detached bias"}, "backward", "mlp.down"),
        ("by_hand", {"fault": "frozen"}, "backward", "norm2"),
        ("by_hand", {"fault": "backward"}, "backward", "mlp.act"),
    ],
)
def test_a_fault_of_one_rank_names_it(way, settings, phase, module):
    report = compare(way, **settings)
    culprit = report.culprit
    assert report.verdict == "different"
    assert (culprit.rank, culprit.phase, culprit.module) == (1, phase, f"blocks.1.{module}"), report


def test_a_replica_is_judged_even_if_its_fault_reaches_no_other_rank():
    report = compare("ddp", fault="gelu", options={"backward": False})
    assert (report.verdict, report.culprit.rank) == ("different", 1)
    assert "unequal copies of output" in " ".join(report.to_dict()["notes"])


def test_a_static_graph_can_be_run_again():
    assert compare("ddp", batch="rows", static_graph=True).passed


def test_three_ranks():
    assert compare("ddp", ranks=3, batch="rows", rows=7).passed
    assert compare("by_hand", ranks=3).passed
    assert closecall.compare(
        torch.sin, spread("exchanging", None, ranks=3), batch().detach()
    ).passed
    culprit = compare("by_hand", ranks=3, fault="gelu").culprit
    assert (culprit.rank, culprit.module) == (2, "blocks.1.mlp.act")


def test_shadows_pass_through_every_collective():
    report = closecall.compare(torch.sin, spread("exchanging", None), torch.randn(8, 40))
    assert report.verdict == "rounding", report
    assert report.to_dict()["tensors"][0]["exact_difference"] < 1e-15
    assert "every op has a float64 shadow" in report.to_dict()["checked"]


def test_values_sent_as_bytes_are_a_stated_blind_spot():
    report = closecall.compare(torch.sin, spread("as_bytes", None), torch.randn(8, 40))
    assert "no float64 shadow for a bit cast" in " ".join(report.to_dict()["checked"])


def test_a_reduction_in_half_precision_is_imprecise():
    report = closecall.compare(torch.sin, spread("lossy", None), torch.randn(8, 40))
    assert (report.verdict, report.culprit.rank) == ("imprecise", 0)
    assert ".half()" in line(report.culprit)


def test_a_pipeline_is_followed_across_its_stages():
    model, x = Transformer(), batch().detach()
    assert closecall.compare(model.blocks, spread("pipeline", model), x).passed
    culprit = closecall.compare(model.blocks, spread("pipeline", model, fault="gelu"), x).culprit
    assert (culprit.rank, culprit.module) == (1, "1.mlp.act")


def test_a_forgotten_combine_is_explained():
    assert 'pass combine="cat"' in " ".join(
        compare("ddp", batch="rows", combine="replicated").to_dict()["advice"]
    )


def test_batch_statistics_and_dropout_of_a_share_are_explained():
    norm = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(WIDTH, 2))
    report = closecall.compare(norm, spread("ddp", norm, batch="rows"), batch())
    assert (report.verdict, report.culprit.module) == ("different", "0")
    assert "its own rows alone" in report.to_dict()["cause"]
    model = Transformer()
    model.blocks[0].mlp.act = model.blocks[1].norm1 = nn.Dropout()
    report = closecall.compare(model, spread("tensor_parallel", model), batch())
    assert report.verdict == "inconclusive", report


def test_it_serves_as_the_reference_and_in_other_verbs():
    model, x = Transformer(), batch()
    right, wrong = spread("by_hand", model), spread("by_hand", model, fault="bias")
    assert closecall.compare(right, model, x).verdict == "rounding"
    assert closecall.compare(wrong, model, x).culprit.module == "blocks.1.mlp.down"
    assert closecall.compare_runs(right, x, runs=2).verdict == "identical"
    assert closecall.audit(right, x).passed
    sides = {"one": model, "sharded": spread("fsdp", model)}
    assert closecall.compare_many(sides, x).groups == [["one", "sharded"]]
