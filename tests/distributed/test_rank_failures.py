"""Whatever goes wrong on a rank is a clear error that names it, and leaves no process behind."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import closecall
from closecall.backends.distributed.side import DistributedSide
from closecall.backends.distributed.waiting import Wait, deadlocked

TARGET = f"{Path(__file__).with_name('rank_targets.py')}:troubled"
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def pids(tmp_path):
    (tmp_path / "pids").touch()
    return tmp_path / "pids"


def alive(pids):
    assert len(pids.read_text().split()) == 2
    return [pid for pid in pids.read_text().split() if Path(f"/proc/{pid}/fd/1").exists()]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def troubled(how, pids):
    return closecall.Distributed(TARGET, world_size=2, options={"how": how, "pids": pids})


@linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "on rank 1 raised: ValueError: no such luck"),
        ("die", "on rank 1, .* exited with code 7"),
        ("skip", r"rank 0 waits at .*rank_targets.py:\d+, .*; rank 1 has finished"),
    ],
)
def test_a_failure_names_its_rank(pids, how, message):
    with pytest.raises(closecall.Error, match=message):
        closecall.compare(torch.clone, troubled(how, pids), torch.ones(3))
    assert alive(pids) == []


@linux
@pytest.mark.slow
def test_a_slow_rank_is_waited_for_until_the_timeout(pids, monkeypatch):
    # Twice what a deadlock is given, and only once the ranks are up, as that can take any time.
    def hurried(self, request):
        for worker in self._group._workers:
            worker.timeout = 8
        return run(self, request)

    run = DistributedSide.run
    monkeypatch.setattr(DistributedSide, "run", hurried)
    with pytest.raises(closecall.Error, match=r"on rank 1, .* gave no answer in 8 s"):
        closecall.compare(torch.clone, troubled("sleep", pids), torch.ones(3))
    assert alive(pids) == []


@linux
@pytest.mark.slow
@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_ranks_end_with_their_caller(pids, blow, monkeypatch):
    # A killed caller cannot remove the folder in which its ranks met.
    monkeypatch.setenv("TMPDIR", str(pids.parent))
    script = (
        "import closecall, signal, torch; signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"options = dict(how='sleep', pids={str(pids)!r});"
        f"side = closecall.Distributed({TARGET!r}, world_size=2, options=options);"
        "closecall.compare(torch.clone, side, torch.ones(3))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as caller:
        try:
            wait_until(lambda: len(pids.read_text().split()) == 2)
            assert len(alive(pids)) == 2
            caller.send_signal(blow)
            caller.wait(60)
        finally:
            caller.kill()
    wait_until(lambda: not alive(pids))


def test_only_ranks_that_all_wait_at_once_are_deadlocked():
    long, late = Wait("here", 0, 60), Wait("there", 59, 60)
    assert deadlocked([long, long], since=0)
    assert not deadlocked([long, None], since=0)
    assert not deadlocked([long, late], since=0)
    # Another rank has only just answered, so this report may be out of date.
    assert not deadlocked([long], since=59)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"world_size": 0}, "world_size is 0"),
        ({"world_size": 2.0}, "world_size is 2.0"),
        ({"world_size": True}, "world_size is True"),
        ({"world_size": 2, "combine": "stack"}, "Choose from: replicated, cat, sum, mean"),
        ({"world_size": 2, "options": [1]}, "options must map names"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(closecall.Error, match=message):
        closecall.Distributed(TARGET, **settings)


def test_verbs_that_need_the_model_itself_refuse(pids):
    side, model = troubled("raise", pids), torch.nn.Linear(1, 1)
    with pytest.raises(closecall.Error, match="Distributed"):
        closecall.compare_state(model, side)
    with pytest.raises(closecall.Error, match="Distributed"):
        closecall.compare_training(
            model, side, [torch.ones(1)], loss=lambda m, x: m(x), optimizer=torch.optim.SGD
        )
