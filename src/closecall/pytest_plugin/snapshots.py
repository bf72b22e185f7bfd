"""Golden tests: a block of a test against its stored recording."""

from __future__ import annotations

import shlex
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

import pytest

import closecall
from closecall.host.atomic import make_folder, write_atomically
from closecall.pytest_plugin.names import as_argument, file_stem, name_in_file
from closecall.pytest_plugin.summary import note_written

if TYPE_CHECKING:
    from closecall.recordings import Recorder

UPDATE_FLAG = "--closecall-update"


class Snapshots:
    """The snapshots of one test. Call it for a context manager that is like `closecall.record`."""

    def __init__(self, item: pytest.Item, scratch: Path) -> None:
        self._item, self._scratch = item, scratch
        self._blocks: dict[str, _Block] = {}
        self._test_failed = False

    def __call__(self, name: str = "", *, allow: str = "rounding", **options: Any) -> _Block:
        """`name` tells several snapshots of one test apart. The rest is as for `assert_same`."""
        __tracebackhide__ = True
        from closecall.comparison import check_allow
        from closecall.recordings.files.ranks import SUFFIX

        check_allow(allow)
        if not isinstance(name, str):
            raise closecall.Error(
                f"A snapshot's name is text, not a {type(name).__name__}. Compute the results "
                "inside `with closecall_snapshot() as run:`, and pass them to `run.keep`."
            )
        if name in self._blocks:
            raise closecall.Error(
                f"This test already has a snapshot named {name!r}. "
                'Give each its own name: `closecall_snapshot("decoder")`.'
            )
        file = file_stem(name_in_file(self._item), name) + SUFFIX
        stored = self._item.path.parent / "snapshots" / self._item.path.stem / file
        block = self._blocks[name] = _Block(
            self._item, stored, self._scratch / file, allow, options
        )
        return block

    def follow(self, outcome: pytest.TestReport) -> None:
        """New snapshots are stored only once every phase of the test has passed."""
        self._test_failed |= outcome.failed or hasattr(outcome, "wasxfail")
        if self._test_failed:
            return
        try:
            if outcome.when == "teardown":
                for block in self._blocks.values():
                    block.finish(outcome)
        except closecall.Error as error:
            outcome.outcome, outcome.longrepr = "failed", f"closecall: {error}"


class _Block:
    def __init__(
        self, item: pytest.Item, stored: Path, fresh: Path, allow: str, options: dict[str, Any]
    ) -> None:
        self._stored, self._fresh, self._allow, self._options = stored, fresh, allow, options
        self._updating = item.config.getoption(UPDATE_FLAG)
        self._update_command = shlex.join(("pytest", UPDATE_FLAG, as_argument(item)))
        self._entered = self._passed = False

    def __enter__(self) -> Recorder:
        __tracebackhide__ = True
        self._entered = True
        if not self._updating and not self._stored.exists():
            raise AssertionError(
                f"There is no snapshot {self._stored}.\nTo make it: {self._update_command}"
            )
        self._recording = closecall.record(self._fresh)
        return self._recording.__enter__()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        __tracebackhide__ = True
        from closecall.comparison import require

        self._recording.__exit__(kind, error, traceback)
        if error is not None:
            return
        # A new snapshot is compared with itself, so that none is stored that could never pass.
        reference = self._fresh if self._updating else self._stored
        hints = () if self._updating else (f"If the change is meant: {self._update_command}",)
        try:
            report = closecall.compare_recordings(reference, self._fresh, **self._options)
        except closecall.Error as failure:
            raise closecall.Error("\n".join((str(failure), *hints))) from None
        require(report, self._allow, *hints)
        self._passed = True

    def finish(self, outcome: pytest.TestReport) -> None:
        if not self._entered:
            raise closecall.Error(
                "A snapshot was never taken. Write `with closecall_snapshot() as run:`."
            )
        if self._updating and self._passed:
            what = "snapshot rewritten" if self._stored.exists() else "snapshot made"
            make_folder(self._stored.parent)
            write_atomically(self._stored, self._fresh.read_bytes())
            note_written(outcome, what, self._stored)
