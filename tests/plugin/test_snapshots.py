"""Golden tests, made in one process and checked in others."""

import shutil

import pytest

pytestmark = pytest.mark.slow

GOLDEN = """
import os, pytest, torch
from torch import nn

CHANGED = "CHANGED" in os.environ

def seeded(dtype="float32", seed=0):
    torch.manual_seed(seed)
    norm = nn.LayerNorm(32, eps=1e-3 if CHANGED else 1e-5)
    model = nn.Sequential(nn.Linear(16, 32), norm, nn.GELU(), nn.Linear(32, 4))
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3)
    return model.to(getattr(torch, dtype)), torch.randn(64, 16).to(getattr(torch, dtype))

@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_forward(closecall_snapshot, dtype):
    model, x = seeded(dtype)
    with closecall_snapshot() as run:  # the user's line
        run.keep(output=model(x))

def test_made_inside(closecall_snapshot, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closecall_snapshot() as run:
        model, x = seeded()
        loss = model(x).square().mean()
        loss.backward()
        run.keep(loss=loss)

@pytest.mark.xdist_group("renames the test")
class TestFunctions:
    def test_two(self, closecall_snapshot):
        torch.manual_seed(0)
        x = torch.randn(64, 64)
        with closecall_snapshot("softmax") as run:
            run.keep(y=(x @ x.T / 8).softmax(-1))
        with closecall_snapshot("../gelu") as run:
            run.keep(y=nn.functional.gelu(x, approximate="tanh" if CHANGED else "none"))
"""


def stored(pytester):
    files = (pytester.path / "tests" / "snapshots").rglob("*.*")
    return {path: path.read_bytes() for path in files}


def test_a_snapshot_survives_another_cpu_but_not_another_formula(pytester, run_pytest):
    pytester.makepyfile(**{"first/test_golden": GOLDEN})
    made = run_pytest("first", "--closecall-update", "-n", "2", "--dist", "loadgroup")
    made.assert_outcomes(passed=5)
    assert sum(line.startswith("snapshot made: ") for line in made.outlines) == 6
    shutil.move(pytester.path / "first", pytester.path / "tests")
    shutil.rmtree(pytester.path / "tests" / "__pycache__", ignore_errors=True)
    before = stored(pytester)
    assert {path.parent.name for path in before} == {"test_golden"}

    run_pytest(ATEN_CPU_CAPABILITY="default").assert_outcomes(passed=5)

    changed = run_pytest("--closecall-report", "out", ATEN_CPU_CAPABILITY="default", CHANGED="1")
    changed.assert_outcomes(failed=5)
    changed.stdout.fnmatch_lines(
        [
            ">*with closecall_snapshot() as run:  # the user's line",
            "E*AssertionError: DIFFERENT*",
            "E*Starts in * 1 (forward), aten.native_layer_norm",
            "E*is meant: pytest --closecall-update 'tests/test_golden.py::test_forward?float32?'",
        ]
    )
    changed.stdout.no_fnmatch_line("*closecall/pytest_plugin/*")
    assert len(list((pytester.path / "out").glob("*.html"))) == 5
    assert stored(pytester) == before


UNHAPPY = """
import os, pytest, torch

STAGE = os.environ["STAGE"]
x = torch.linspace(1, 2, 50)

@pytest.fixture
def take(closecall_snapshot):
    def take(fails_inside=False):
        with closecall_snapshot() as run:
            run.keep(y=x.sin() if STAGE == "good" else x.cos())
            assert not fails_inside
    return take

@pytest.fixture
def fails_later():
    yield
    assert STAGE != "bad"

def test_passes(take):
    take()

def test_fails_inside(take):
    take(fails_inside=STAGE == "bad")

def test_fails_after(take):
    take()
    assert STAGE != "bad"

def test_fails_in_teardown(fails_later, take):
    take()

def test_fails_in_a_subtest(take, subtests):
    take()
    with subtests.test():
        assert STAGE != "bad"

@pytest.mark.xfail(STAGE == "bad", reason="known")
def test_fails_as_expected(take):
    take()
"""


def test_only_a_test_that_passes_rewrites_its_snapshot(pytester, run_pytest):
    pytester.makepyfile(**{"tests/test_unhappy": UNHAPPY})
    run_pytest("--closecall-update", STAGE="good").assert_outcomes(passed=6)
    before = stored(pytester)
    assert len(before) == 6
    result = run_pytest("--closecall-update", STAGE="bad")
    (rewritten,) = (path for path, content in stored(pytester).items() if content != before[path])
    assert rewritten.name.startswith("test_passes-")
    assert f"snapshot rewritten: {rewritten}" in result.outlines

    # One more process meets a lost file, a damaged one, a stale one and a folder it cannot make.
    lost, damaged = (next(p for p in before if end in p.name) for end in ("inside-", "after-"))
    lost.unlink()
    damaged.write_bytes(before[damaged][:-9])
    chosen = "passes or inside or after or teardown"
    result = run_pytest("-k", chosen, "--closecall-report", f"{damaged}/reports", STAGE="new")
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines(
        [
            f"E*There is no snapshot {lost}.",
            "E*To make it: pytest --closecall-update tests/test_unhappy.py::test_fails_inside",
            f"E*Error: *{damaged.name}*",
            "E*--closecall-update*fails_after",
            "E*AssertionError: DIFFERENT*",
            "Cannot create*reports*",
        ]
    )
    assert not lost.exists()


MISUSED = """
import torch

def test_no_with(closecall_snapshot):
    closecall_snapshot()

def test_a_tensor_for_a_name(closecall_snapshot):
    closecall_snapshot(torch.ones(3))

def test_one_name_twice(closecall_snapshot):
    for _ in range(2):
        with closecall_snapshot() as run:
            run.keep(y=torch.ones(3).exp())

def test_nothing_kept(closecall_snapshot):
    with closecall_snapshot():
        torch.ones(3).exp()

def test_allows_too_much(closecall_snapshot):
    closecall_snapshot(allow="inconclusive")

def test_inconclusive(closecall_snapshot):
    with closecall_snapshot(allow="imprecise") as run:
        run.keep(y=(-torch.ones(3)).log())
"""


def test_misuse_fails_and_stores_nothing(pytester, run_pytest):
    pytester.makepyfile(**{"tests/test_misused": MISUSED})
    result = run_pytest("--closecall-update")
    result.assert_outcomes(passed=1, errors=1, failed=5)
    result.stdout.fnmatch_lines(
        [
            "closecall: A snapshot was never taken*",
            "E*name is text, not a Tensor*",
            "E*already has a snapshot named ''*",
            "E*Nothing was recorded*",
            "E*allow is 'inconclusive'*",
            "E*AssertionError: INCONCLUSIVE*",
        ]
    )
    assert not stored(pytester)


LIMITED = """
import copy, torch, closecall

def test_export():
    model = torch.nn.Linear(4, 4)
    closecall.assert_same(model, copy.deepcopy(model).requires_grad_(False), torch.ones(4))

def test_whole():
    closecall.assert_same(torch.sin, torch.sin, torch.ones(4))

def test_step(closecall_snapshot):
    model = torch.nn.Linear(4, 4)
    with closecall_snapshot():
        model(torch.ones(4)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
"""


def test_a_passing_run_lists_what_was_left_out(pytester, run_pytest):
    pytester.makepyfile(test_limited=LIMITED)
    result = run_pytest("-q", "--closecall-update", "-n", "1")
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(
        ["*::test_step passed. Covers step 0.", "*::test_export passed. Forward only:*"]
    )
    result.stdout.no_fnmatch_line("*test_whole*")
