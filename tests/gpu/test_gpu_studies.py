"""The other verbs, on tensors that live on a GPU."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import closecall
from closecall.comparison.cases import load_case_file, run_case
from tests.core.models import mlp
from tests.gpu.models import GPU, blocks, place, randn

EXAMPLES = Path(__file__).parents[2] / "examples"


def faulty_blocks(dtype=torch.float32):
    model, port, x = blocks(dtype)
    port[1].after.eps = 1e-6
    return model, port, x


@pytest.mark.parametrize("suffix", ["json", "md", "html"])
def test_a_report_can_be_saved(tmp_path, suffix):
    closecall.compare(*faulty_blocks(torch.bfloat16)).save(path := tmp_path / f"report.{suffix}")
    assert "1.after" in path.read_text()


def test_an_audit():
    _, port, x = blocks(torch.bfloat16)
    assert closecall.audit(port, x).passed
    unstable = closecall.audit(lambda x: (x + 1e4).square().mean(-1) - 1e8, randn(8, 64))
    assert unstable.verdict == "imprecise"


@pytest.mark.parametrize("way", ["foreach", "fused", "capturable"])
def test_the_ways_of_one_optimizer(way):
    model = mlp().to(GPU)
    train = partial(
        closecall.compare_training,
        *(model, model, [randn(24, 16).detach() for _ in range(6)]),
        loss=lambda model, x: model(x).square().mean(),
    )
    plain, other = (partial(torch.optim.AdamW, **o) for o in ({"foreach": False}, {way: True}))
    report = train(optimizer=(plain, other))
    assert report.passed, report
    report = train(optimizer=(plain, partial(other, eps=1e-7)))
    assert (report.verdict, report.culprit.phase) == ("different", "update")


def test_training_against_the_cpu():
    model = mlp()
    port = copy.deepcopy(model).to(GPU)
    train = partial(
        closecall.compare_training,
        *(model, port, [torch.randn(24, 16) for _ in range(6)]),
        loss=lambda model, x: model(x.to(model.up.weight.device)).square().mean(),
        optimizer=torch.optim.AdamW,
    )
    assert train().verdict == "rounding"
    port.norm.eps = 1e-6
    assert place(train()) == ("different", "norm", "forward")


def test_recordings_from_two_devices(tmp_path):
    def recorded(model, x, device):
        model, x = copy.deepcopy(model).to(device), x.detach().to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.closecall"
        with closecall.record(path) as run:
            for _ in range(2):
                optimizer.zero_grad()
                loss = model(x).square().mean()
                loss.backward()
                optimizer.step()
                run.keep(loss=loss)
        return path

    model, x = mlp(), torch.randn(24, 16)
    laptop, server = (recorded(model, x, device) for device in ("cpu", GPU))
    assert closecall.compare_recordings(server, recorded(model, x, GPU)).verdict == "identical"
    report = closecall.compare_recordings(laptop, server)
    assert report.verdict == "rounding", report
    model.norm.eps = 1e-6
    report = closecall.compare_recordings(laptop, recorded(model, x, GPU))
    assert place(report) == ("different", "norm", "forward")


def test_checkpoints(tmp_path):
    model = mlp(width=512)
    moved = copy.deepcopy(model).to(GPU)
    torch.save(moved.state_dict(), path := tmp_path / "weights.pt")
    assert closecall.compare_state(moved, path).verdict == "identical"
    assert closecall.compare_state(model, copy.deepcopy(moved).bfloat16()).verdict == "rounding"
    moved.up.weight.data = moved.up.weight.data.flip(0)
    report = closecall.compare_state(model, moved)
    assert (report.verdict, report.culprit.tensor) == ("different", "up.weight")


@pytest.mark.parametrize("kind", ["torch.save", "safetensors", "torchscript", "torch.export"])
def test_round_trips(kind):
    stages = {kind: closecall.round_trip(kind)}
    report = closecall.compare_stages(mlp().to(GPU).eval(), stages, randn(24, 16).detach())
    assert report.passed, report


def test_shrinking():
    reproducer = closecall.shrink(*faulty_blocks(), budget=40)
    assert reproducer.verified
    assert "1e-06" in reproducer.script


def product(rows):
    layer = nn.Linear(256, 256).to(GPU)
    return {"reference": layer, "candidate": layer, "args": randn(rows, 256)}


def test_a_sweep_finds_tf32():
    axes = {"rows": [64, 128], **closecall.switches("tf32", "cudnn_benchmark")}
    assert closecall.sweep(product, axes).conditions["imprecise"] == "tf32"


@pytest.mark.parametrize(("fault", "verdict"), [(None, "rounding"), ("bias", "different")])
def test_ranks(fault, verdict):
    case = load_case_file(EXAMPLES / "tensor_parallel_mlp.py").case(fault, device=GPU)
    assert run_case(case).verdict == verdict


def sharded(model, way):
    from torch.distributed.fsdp import fully_shard

    model = model.to(GPU)
    return fully_shard(model) if way == "fsdp" else nn.parallel.DistributedDataParallel(model)


@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_one_rank_on_nccl(way):
    model, port, x = blocks()
    options = {"model": port, "way": way}
    candidate = closecall.Distributed(f"{__file__}:sharded", world_size=1, options=options)
    report = closecall.compare(model, candidate, x)
    assert report.verdict == "rounding", report
    assert "every op has a float64 shadow" in str(report)


def moved(model):
    return model.to(GPU)


def test_another_process():
    model, port, x = faulty_blocks()
    candidate = closecall.Process(f"{__file__}:moved", options={"model": port})
    assert place(closecall.compare(model, candidate, x)) == ("different", "1.after", "forward")
