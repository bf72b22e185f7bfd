"""Sweeps whose cells run in other processes."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import closecall
from closecall.host.flags import read_flags
from closecall.host.global_state import seeded_and_restored
from tests.sweep import cases

slow = pytest.mark.slow
# Ample on a busy machine, and never reached unless something is broken.
PATIENCE = 120
LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
    "threads_per_worker": 1,
    "processes": True,
}


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@contextlib.contextmanager
def unusual_flags():
    # Importing PyTorch's test helpers freezes the public setters.
    with seeded_and_restored(0), getattr(torch.backends, "__allow_nonbracketed_mutation")():
        torch.backends.mkldnn.enabled = False
        torch.backends.mha.set_fastpath_enabled(False)
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        torch.backends.cuda.matmul.allow_fp16_accumulation = True
        yield read_flags()


@slow
def test_the_callers_flags_reach_a_dask_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(n_workers=1, local_directory=str(tmp_path), **LOOPBACK) as cluster,
        distributed.Client(cluster) as client,
        unusual_flags() as flags,
    ):
        result = closecall.sweep(
            lambda n: cases.pair(read_flags() != flags), {"n": [1]}, executor=client.get_executor()
        )
    assert result.passed, result


def test_a_closure_runs_in_one_worker_with_the_callers_settings():
    here = os.getpid()

    def case(n):
        assert os.getpid() != here
        assert read_flags() == flags
        print("chatter")
        return cases.pair(n > 1)

    with unusual_flags() as flags:
        result = closecall.sweep(case, {"n": range(4)})
    assert result.conditions == {"different": "n >= 2", "identical": "n <= 1"}, str(result)


@slow
def test_the_sweep_outlives_a_segfault_and_a_hang():
    result = closecall.sweep(cases.unruly, {"act": ["segfault", "hang", "raise", "ok"]}, timeout=5)
    assert [cell.verdict for cell in result.cells] == ["crashed", "hung", "raised", "identical"]
    assert result.conditions["crashed"] == "act == 'segfault'"
    assert "SIGSEGV" in result.cells[0].summary
    assert "cases.py" in result.cells[1].summary


@slow
def test_only_the_candidate_gets_the_variable_in_a_worker_that_is_reused(tmp_path):
    case = functools.partial(cases.environment, log=tmp_path / "pids")
    axes = {"size": [2, 3, 4], "read": ["import", "build", "call"]}
    result = closecall.sweep(case, axes, env={"SWEEP_MODE": [None, "wrong"]})
    assert result.conditions["different"] == "size >= 3 and SWEEP_MODE == 'wrong'"
    assert result.conditions.keys() == {"different", "identical"}
    pids = set(map(int, lines(tmp_path / "pids")))
    assert len(pids) == 2
    assert not any(map(is_running, pids))


@slow
def test_other_random_draws_in_the_candidates_process_are_no_difference(tmp_path):
    case = functools.partial(cases.environment, size=8, log=tmp_path / "pids")
    env = {"ATEN_CPU_CAPABILITY": [None, "default"]}
    assert closecall.sweep(case, env=env).passed


@slow
def test_a_candidate_that_crashes_in_its_environment(tmp_path):
    case = functools.partial(cases.environment, size=8, log=tmp_path / "pids")
    result = closecall.sweep(case, env={"SWEEP_MODE": ["usual", "crash"]})
    assert [cell.verdict for cell in result.cells] == ["identical", "crashed"]


@slow
def test_a_process_side_keeps_its_worker(tmp_path):
    def case(size):
        target, options = f"{cases.__file__}:scaling", {"log": tmp_path / "pids"}
        side = closecall.Process(target, options=options, arrays="numpy")
        return cases.pair(False, size) | {"candidate": side}

    result = closecall.sweep(case, {"size": [2, 3, 4]}, env={"SWEEP_SCALE": [2, 3]})
    assert result.conditions["different"] == "SWEEP_SCALE == 3"
    assert len(set(lines(tmp_path / "pids"))) == 2


@slow
def test_threads_as_executor():
    with ThreadPoolExecutor(2) as executor:
        axes = {"size": range(80, 86), "bias": [True, False]}
        result = closecall.sweep(cases.threshold, axes, executor=executor)
    assert result.conditions["different"] == "size >= 83 and not bias"
    with pytest.raises(closecall.Error, match="The executor failed"):
        closecall.sweep(cases.threshold, axes, executor=executor)


def command(*arguments):
    return [sys.executable, "-m", "closecall", "sweep", *map(str, arguments)]


def closecall_sweep(*arguments):
    return subprocess.run(command(*arguments), capture_output=True, text=True, check=False)


@pytest.fixture
def case_file(tmp_path):
    def write(name, axes):
        path = tmp_path / "my case.py"
        folder = os.path.dirname(cases.__file__)
        path.write_text(
            f"import sys\nsys.path.append({folder!r})\nimport cases\nprint('chatter')\n"
            f"AXES = {axes!r}\ndef case(**point):\n    return cases.{name}(**point)\n"
        )
        return path

    return write


@slow
def test_a_killed_sweep_loses_no_finished_cell(case_file, tmp_path):
    log, resume, saved = (tmp_path / name for name in ("log", "cells.jsonl", "sweep.md"))
    path = case_file("logged", {"size": range(24), "log": [str(log)]})
    with subprocess.Popen(command(path, "--resume", resume), stdout=subprocess.DEVNULL) as first:
        wait_for(lambda: len(lines(resume)) > 5)
        first.kill()
    finished = resume.read_text().count("\n") - 1
    done = closecall_sweep(path, "--resume", resume, "--json", "--output", saved)
    data = json.loads(done.stdout)
    assert (done.returncode, data["conditions"]["different"]) == (1, "size >= 20")
    assert len(data["cells"]) == 24
    assert all(lines(log).count(str(size)) == 1 for size in range(finished))
    assert "size >= 20" in saved.read_text()


@slow
@pytest.mark.parametrize(("axes", "code"), [({"act": ["ok"]}, 0), ({"act": ["ok", "raise"]}, 2)])
def test_exit_codes(case_file, axes, code):
    done = closecall_sweep(case_file("unruly", axes))
    assert done.returncode == code
    assert done.stdout.startswith("INCONCLUSIVE" if code else "IDENTICAL")


@slow
def test_a_dask_cluster_that_loses_a_worker(case_file, tmp_path):
    distributed = pytest.importorskip("distributed")
    log, killed = tmp_path / "log", []
    path = case_file("logged", {"size": range(40), "log": [str(log)]})
    with (
        distributed.LocalCluster(n_workers=2, local_directory=str(tmp_path), **LOOPBACK) as cluster,
        distributed.Client(cluster) as client,
    ):
        victim = min(client.run(os.getpid).values())

        def kill_midway():
            wait_for(lambda: len(lines(log)) >= 8)
            os.kill(victim, signal.SIGKILL)
            killed.append(len(lines(log)))

        killer = threading.Thread(target=kill_midway)
        killer.start()
        done = closecall_sweep(path, "--scheduler", cluster.scheduler_address, "--json")
        killer.join()
    data = json.loads(done.stdout)
    assert killed[0] < 40
    assert data["conditions"] == {"different": "size >= 20", "identical": "size <= 19"}
    assert len(data["cells"]) == 40


@slow
def test_a_script_with_its_own_op_and_no_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import closecall, torch\n"
        "def case(n):\n"
        "    return dict(reference=lambda x: x * 2, candidate=candidate, args=torch.randn(n))\n"
        "candidate = lambda x: x + x\n"
        "print(closecall.sweep(case, {'n': [2]}).to_dict()['notes'])\n"
        "@torch.library.custom_op('mine::twice', mutates_args=())\n"
        "def twice(x: torch.Tensor) -> torch.Tensor:\n"
        "    return x * 2\n"
        "candidate = lambda x: torch.ops.mine.twice(x)\n"
        "print(closecall.sweep(case, {'n': [2]}))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("[]\nIDENTICAL")
    assert "defines custom ops" in done.stdout
