"""Recordings made in other processes: scripts, another instruction set, and ranks."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import closecall
from closecall.cli import app
from tests.recordings import ranks_script
from tests.recordings.programs import mlp, one_pass, record

SCRIPT = """
import itertools, os, signal, sys
import torch
from torch import nn

class Centre(nn.Module):
    def forward(self, x):
        return x - 0.5

class Data(torch.utils.data.IterableDataset):
    def __iter__(self):
        generator, centre = torch.Generator().manual_seed(1), Centre()
        while True:
            yield centre(torch.rand(16, generator=generator))

options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(Data(), 80, num_workers=int(options.get("--workers", 0)))
for step, batch in enumerate(loader):
    model[1].eps = 1e-6 if str(step) == options.get("--steps") else 1e-5
    optimizer.zero_grad()
    try:
        model(batch).square().mean().backward()
        optimizer.step()
    except Exception:
        continue
    print("step", step)
    eval(options.get("--then", "None"))
"""


def run(*arguments, cwd, **variables):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600, check=False
    )


def record_apart(folder, name, *arguments, **variables):
    return run("-m", "closecall", "record", "-o", name, *arguments, cwd=folder, **variables)


def diff(*arguments):
    return CliRunner().invoke(app, ["diff", *map(str, arguments)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("scripts")
    (path / "my script.py").write_text(SCRIPT)
    done = record(path, "here.closecall", "my script.py")
    assert (done.exit_code, done.stdout) == (0, "step 0\nstep 1\n"), done.stderr
    return path


@pytest.mark.slow
def test_an_endless_script_on_another_instruction_set_is_rounding(folder):
    record_apart(folder, "there", "my script.py", "--workers", "1", ATEN_CPU_CAPABILITY="default")
    done = diff(folder / "here.closecall", folder / "there")
    assert done.exit_code == 0, done.stdout + done.stderr
    for words in ("3 outputs", "over 3 steps", "stopped after 3 steps", "ATEN_CPU_CAPABILITY"):
        assert words in " ".join(done.stdout.split())


@pytest.mark.slow
def test_a_fault_at_a_later_step_is_placed(folder):
    # The second --steps is the script's own.
    arguments = "--steps", "2", "my script.py", "--steps", "1"
    record(folder, "late.closecall", *arguments)
    report = closecall.compare_recordings(folder / "here.closecall", folder / "late.closecall")
    assert report.verdict == "different", report
    assert (report.culprit.step, report.culprit.module) == (1, "1")


@pytest.mark.slow
def test_a_script_that_fails_or_is_killed_leaves_the_earlier_file(folder):
    before, arguments = (folder / "here.closecall").read_bytes(), ("here.closecall", "my script.py")
    for then, words in (("1 / 0", "ZeroDivisionError"), ("sys.exit(3)", "exited with 3")):
        done = record(folder, *arguments, "--then", then)
        assert (done.exit_code, words in done.stderr) == (2, True), done.stderr
    killed = record_apart(folder, *arguments, "--then", "os.kill(os.getpid(), 9)")
    assert killed.returncode == -signal.SIGKILL
    assert (folder / "here.closecall").read_bytes() == before


@pytest.mark.slow
def test_a_script_may_end_itself(folder):
    assert record(folder, "short.closecall", "my script.py", "--then", "sys.exit()").exit_code == 0
    report = closecall.compare_recordings(folder / "here.closecall", folder / "short.closecall")
    assert report.verdict == "inconclusive"
    assert "only the reference has output at step 1" in report.cause


def test_bad_scripts_are_named(tmp_path):
    (tmp_path / "plain.py").write_text("import torch; torch.ones(2).exp()")
    for name, script, words in (
        ("run.closecall", "plain.py", "called no torch.nn.Module"),
        ("run.closecall", "absent.py", "no file absent.py"),
        ("plain.py", "plain.py", "would overwrite"),
    ):
        done = record(tmp_path, name, script)
        assert (done.exit_code, words in done.stderr) == (2, True), done.stderr


def test_a_script_without_an_optimizer_is_bounded_too(tmp_path):
    lines = (
        "import torch",
        "model = torch.nn.Linear(2, 2)",
        "while True: print(model(torch.ones(2)).ndim)",
    )
    (tmp_path / "serve.py").write_text("\n".join(lines))
    done = record(tmp_path, "run.closecall", "--steps", "2", "serve.py")
    assert (done.exit_code, done.stdout) == (0, "1\n1\n"), done.stderr


def test_diff_takes_recordings_and_explains_bad_ones(tmp_path):
    good, cut = tmp_path / "good.bin", tmp_path / "cut.bin"
    one_pass(good, mlp())
    cut.write_bytes(good.read_bytes()[:-100])
    assert json.loads(diff(good, good, "--json").stdout)["verdict"] == "identical"
    for arguments, words in (
        ((good, cut), "is damaged"),
        ((good, __file__), "no closecall recording"),
        ((good, good, "--key", "ema"), "Leave it out"),
    ):
        result = diff(*arguments)
        assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


@pytest.mark.slow
def test_distilgpt2(tmp_path):
    (tmp_path / "step.py").write_text(
        """
import sys, torch, transformers, closecall
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
ids = torch.randint(50257, (2, 128), generator=torch.Generator().manual_seed(0))
for name, eps in zip(sys.argv[1:], (1e-5, 1e-6)):
    model.zero_grad()
    model.transformer.h[3].ln_2.eps = eps
    with closecall.record(name) as run:
        loss = model(ids, labels=ids).loss
        loss.backward()
        run.keep(loss=loss)
"""
    )
    for names, variables in (("a", {}), ("bc", {"ATEN_CPU_CAPABILITY": "default"})):
        done = run("step.py", *names, cwd=tmp_path, **variables)
        assert done.returncode == 0, done.stderr
    assert (tmp_path / "a").stat().st_size < 10e6
    same, changed = (closecall.compare_recordings(tmp_path / "a", tmp_path / n) for n in "bc")
    assert same.passed, same
    assert "76 gradients" in str(same)
    assert (changed.verdict, changed.culprit.module) == ("different", "transformer.h.3.ln_2")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    path = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    addresses = "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"
    launch = "-m", "torch.distributed.run", "--nproc-per-node=2", *addresses
    done = run(*launch, Path(ranks_script.__file__), path, cwd=path)
    assert done.returncode == 0, done.stderr
    ranks_script.train(path / "alone.closecall", ranks_script.build(), shared_out=False)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "tensor_parallel"])
def test_right_ranks_are_safe(ranks, strategy):
    report = closecall.compare_recordings(
        ranks / "alone.closecall", ranks / f"{strategy}.closecall"
    )
    assert report.passed, report
    assert len(report.tensors) >= 2 * (2 + 6 + 6)


@pytest.mark.slow
@pytest.mark.parametrize("reference", ["alone", "ddp"])
@pytest.mark.parametrize(
    ("fault", "phase", "rank"),
    [
        ("eps_on_rank_1", "forward", 1),
        ("weight_on_rank_1", "state", 1),
        ("sum_for_mean", "update", 0),
        ("no_all_reduce", "backward", 0),
    ],
)
def test_a_fault_has_its_rank(ranks, reference, fault, phase, rank):
    result = diff(ranks / f"{reference}.closecall", ranks / f"{fault}.closecall", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verdict"]) == (1, "different")
    assert (report["culprit"]["phase"], report["culprit"]["rank"]) == (phase, rank)


def test_missing_and_stale_ranks_are_named(tmp_path, monkeypatch):
    def as_rank(number, port):
        for name, value in (("RANK", number), ("WORLD_SIZE", "2"), ("MASTER_PORT", port)):
            monkeypatch.setenv(name, value)
        one_pass(path, mlp())

    path = tmp_path / "run[1].closecall"
    as_rank("0", "1")
    with pytest.raises(closecall.Error, match="Rank 1 of 2 is missing"):
        closecall.compare_recordings(path, path)
    as_rank("1", "2")
    with pytest.raises(closecall.Error, match="from another run"):
        closecall.compare_recordings(path, path)
    as_rank("1", "1")
    assert closecall.compare_recordings(path, tmp_path / "run[1].rank1.closecall").passed
