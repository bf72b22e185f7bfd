"""Whatever goes wrong in a worker is a clear error, and leaves no process behind."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import closecall

TARGETS = Path(__file__).with_name("array_targets.py")
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can adopt orphans")


def side(name, **settings):
    return closecall.Process(f"{TARGETS}:{name}", arrays="numpy", **settings)


def against_negation(worker):
    return closecall.compare(torch.neg, worker, torch.ones(3))


def survivors(pids):
    def is_running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    listed = pids.read_text().split()
    assert listed
    return list(filter(is_running, listed))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def pids(tmp_path):
    (tmp_path / "pids").touch()
    return tmp_path / "pids"


@linux
@pytest.mark.parametrize(
    ("how", "timeout", "message"),
    [
        ("segfault", 60, "killed by SIGSEGV"),
        ("exit", 60, "exited with code 7"),
        ("raise", 60, "raised ValueError: no such luck"),
        pytest.param("hang", 5, "no answer in 5 s", marks=pytest.mark.slow),
    ],
)
def test_a_failure_is_explained_and_cleared_up(pids, how, timeout, message):
    with pytest.raises(closecall.Error, match=message) as caught:
        against_negation(side("troubled", options={"how": how, "pids": pids}, timeout=timeout))
    assert "my last words" in str(caught.value)
    assert how == "exit" or "array_targets.py" in str(caught.value).partition("last output")[2]
    assert survivors(pids) == []


@linux
def test_success_leaves_no_process_and_no_open_file(pids):
    against_negation(torch.neg)
    files = sorted(os.listdir("/proc/self/fd"))
    assert against_negation(side("troubled", options={"how": None, "pids": pids})).passed
    assert survivors(pids) == []
    assert sorted(os.listdir("/proc/self/fd")) == files


@linux
def test_ctrl_c_ends_a_stuck_worker(pids):
    def interrupt():
        wait_until(pids.read_text)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # A shell starts background jobs with Ctrl-C ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            against_negation(side("troubled", options={"how": "hang", "pids": pids}))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert survivors(pids) == []


@linux
@pytest.mark.slow
def test_a_killed_caller_takes_its_worker_along(pids):
    script = (
        "import closecall, sys; closecall.audit(closecall.Process("
        "sys.argv[1], options={'how': 'hang', 'pids': sys.argv[2]}, arrays='numpy'), 1)"
    )
    with subprocess.Popen([sys.executable, "-c", script, f"{TARGETS}:troubled", pids]) as caller:
        try:
            wait_until(pids.read_text)
            assert survivors(pids)
        finally:
            caller.kill()
    wait_until(lambda: not survivors(pids))


def test_printing_and_reading_do_not_touch_the_channel(capfd):
    assert against_negation(side("noisy")).verdict == "identical"
    assert capfd.readouterr().out == ""


def test_env_sets_and_unsets(monkeypatch):
    monkeypatch.setenv("CLOSECALL_TEST_FACTOR", "5")
    for value in (-1, None):
        worker = side("reads_environment", env={"CLOSECALL_TEST_FACTOR": value})
        assert against_negation(worker).verdict == "identical"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("absent", {}, "defines no function absent"),
        ("returns_nothing", {}, "returned None"),
        ("noisy", {"volume": 3}, "factory noisy.* unexpected keyword argument 'volume'"),
        ("noisy", {"lock": threading.Lock()}, "Cannot send the options to the candidate"),
    ],
)
def test_a_bad_factory(name, options, message):
    with pytest.raises(closecall.Error, match=message):
        against_negation(side(name, options=options))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def build(:", "raised SyntaxError"),
        ("import no_such_package", "No module named 'no_such_package'"),
        pytest.param(
            "import closecall\nclosecall.audit(closecall.Process(__file__ + ':build'))",
            "starts a comparison as it loads",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_bad_file(tmp_path, source, message):
    (tmp_path / "target.py").write_text(source)
    with pytest.raises(closecall.Error, match=message):
        against_negation(closecall.Process(f"{tmp_path}/target.py:build", arrays="numpy"))


@pytest.mark.parametrize(
    ("program", "message"),
    [("#!/bin/sh\necho not python >&2; exit 9", "(?s)code 9.*not python"), ("?", "Cannot start")],
)
def test_a_bad_interpreter(tmp_path, program, message):
    (tmp_path / "python").write_text(program)
    (tmp_path / "python").chmod(0o755)
    with pytest.raises(closecall.Error, match=message):
        against_negation(side("noisy", python=tmp_path / "python"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "model.py"}, 'Give "file.py:name"'),
        ({"target": print}, 'Give "file.py:name"'),
        ({"target": "absent.py:build"}, "does not exist"),
        ({"python": "/absent/python"}, "no program"),
        ({"arrays": "jax"}, "Choose"),
        ({"timeout": 0}, "seconds above 0"),
        ({"options": [1]}, "must map names"),
        ({"env": {"A": 0.5}}, "cannot set 'A'"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, message):
    with pytest.raises(closecall.Error, match=message):
        closecall.Process(**{"target": f"{TARGETS}:noisy", **settings})
