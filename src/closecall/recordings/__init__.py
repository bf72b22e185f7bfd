"""Runs that cannot share a process: record each, and compare the files."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType

from closecall.align.names import Names
from closecall.comparison.arguments import make_options
from closecall.judge.driver import drive
from closecall.recordings.capture.hooks import hooked
from closecall.recordings.capture.scope import users_frame
from closecall.recordings.capture.script import run_script
from closecall.recordings.capture.session import Session
from closecall.recordings.capture.threads import marking_other_threads
from closecall.recordings.files.ranks import names_a_recording, path_of, read_ranks
from closecall.recordings.files.writing import write_recording
from closecall.recordings.judging import judge_recordings
from closecall.recordings.records import Recording
from closecall.report.report import Report
from closecall.shadow import private
from closecall.types.errors import Error


class Recorder:
    """What `record` returns."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._session: Session | None = None
        self._running = ExitStack()

    def __enter__(self) -> "Recorder":
        session = Session(users_frame())
        with ExitStack() as starting:
            starting.enter_context(hooked(session))
            starting.enter_context(session.watching())
            starting.enter_context(
                marking_other_threads(session.outcomes.sources.computed_elsewhere)
            )
            self._running = starting.pop_all()
        self._session = session
        return self

    def keep(self, /, **results: object) -> None:
        """Mark tensors, or containers of them, as the results. They are read as they are now."""
        if self._session is None or not private.is_active(self._session.mode):
            raise Error("Call keep() inside `with closecall.record(path) as run:`, on its thread.")
        if not results:
            raise Error("keep() was given nothing. Name each result: keep(loss=loss).")
        with private.unwatched():
            for name, value in results.items():
                self._session.outcomes.keep(name, value)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        session, self._session = self._session, None
        self._running.close()
        finished = error is None or (isinstance(error, SystemExit) and error.code in (None, 0))
        if session is not None and finished:
            _save(
                self._path,
                session.finish(),
                "Compute the results inside the block, and pass them to keep(name=tensor).",
            )


def record(path: str | os.PathLike[str]) -> Recorder:
    """Record what runs inside the block, to compare it with a run made elsewhere.

        with closecall.record("laptop.closecall") as run:
            loss = model(x).square().mean()
            loss.backward()
            run.keep(loss=loss)

    Gradients and the changes to weights are recorded too. If nothing is kept, the outputs of the
    top-level modules are the results. If the block raises, no file is written.
    """
    return Recorder(_writable(path))


def record_script(
    script: Path, arguments: Sequence[str], path: Path, steps: int, skip: int = 0
) -> Path:
    """Records `steps` steps after the first `skip`. Returns the file that was written."""
    target = _writable(path)
    if target == script.absolute() or (
        target.exists() and script.exists() and target.samefile(script)
    ):
        raise Error(f"--output would overwrite {script}. Choose another file.")
    hint = f"{script} called no torch.nn.Module. For other code use closecall.record in it."
    return _save(target, run_script(script, arguments, steps, skip), hint)


def compare_recordings(
    reference_path: str | os.PathLike[str],
    candidate_path: str | os.PathLike[str],
    *,
    names: Names | None = None,
    min_effect: float = 0.0,
) -> Report:
    """Tell whether two recorded runs differ by rounding or by a bug, and where that starts.

    The files of a distributed run's ranks go by the one path that `record` was given.
    `names` and `min_effect` are as for `compare`.
    """
    options = make_options(backward=None, names=names, min_effect=min_effect)
    paths = [_path(path) for path in (reference_path, candidate_path)]
    return Report(drive(judge_recordings(list(map(read_ranks, paths)), options)))


def is_recorded(path: str) -> bool:
    """Whether `diff` should take the path for a recording's."""
    return bool(path) and names_a_recording(Path(path))


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise Error(f"{path!r:.80} is no path. Give the name of a recording's file.")
    return Path(path)


def _writable(path: object) -> Path:
    """Checked before the run, which may be long and may change the working folder."""
    target = _path(path).absolute()
    if target.exists() and not target.is_file():
        raise Error(f"{target} is no ordinary file. Give the name of a file to write.")
    if not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise Error(
            f"Cannot write {target}. Choose a folder that exists and that you can write to."
        )
    return target


def _save(path: Path, recording: Recording, hint: str) -> Path:
    if all(recording.nodes[outcome.node].origin.stored for outcome in recording.outcomes):
        raise Error(f"Nothing was recorded, so {path.name} was not written. {hint}")
    target = path_of(path, recording.rank)
    write_recording(target, recording)
    return target
