"""The pytest plugin. pytest loads it in every run, so nothing here may import torch."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from closecall.host import passes
from closecall.pytest_plugin.failures import attach_reports
from closecall.pytest_plugin.snapshots import UPDATE_FLAG, Snapshots
from closecall.pytest_plugin.summary import Summary, note_limits

_REPORT_FOLDER = pytest.StashKey[Path | None]()
_LIMITS = pytest.StashKey[dict[str, None]]()
_SNAPSHOTS = pytest.StashKey[Snapshots]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("closecall")
    group.addoption(
        "--closecall-report",
        metavar="DIR",
        help="save the report of each failed comparison in DIR, as HTML",
    )
    group.addoption(
        UPDATE_FLAG,
        action="store_true",
        help="write the snapshots of the tests that pass, in place of comparing with them",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_REPORT_FOLDER] = _report_folder(config)
    limits = config.stash[_LIMITS] = {}
    config.add_cleanup(passes.subscribe(limits.setdefault))
    config.pluginmanager.register(Summary(), "closecall-summary")


@pytest.fixture
def closecall_snapshot(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Snapshots:
    """Compare a block with its stored recording, which --closecall-update writes.

    with closecall_snapshot() as run:
        run.keep(output=model(x))
    """
    snapshots = Snapshots(request.node, tmp_path_factory.mktemp("closecall"))
    request.node.stash[_SNAPSHOTS] = snapshots
    return snapshots


# The old style of wrapper, because the new one would stop pytest 7 from starting.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, None]:
    outcome = (yield).get_result()
    if outcome.failed and call.excinfo:
        attach_reports(outcome, call.excinfo.value, item, item.config.stash[_REPORT_FOLDER])
    limits = item.config.stash[_LIMITS]
    if outcome.passed:
        note_limits(outcome, list(limits))
    limits.clear()
    if _SNAPSHOTS in item.stash:
        item.stash[_SNAPSHOTS].follow(outcome)


def _report_folder(config: pytest.Config) -> Path | None:
    if (given := config.getoption("closecall_report")) is None:
        return None
    # Absolute, because a test may change the working directory.
    folder = config.invocation_params.dir / Path(given).expanduser()
    if folder.exists() and not folder.is_dir():
        raise pytest.UsageError(f"--closecall-report: {folder} is a file. Give a folder.")
    return folder
