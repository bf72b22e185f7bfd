"""The script as a whole: writing it, and running it in a fresh process."""

import importlib.metadata
import platform
import re
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import torch

from closecall.host.atomic import write_atomically
from closecall.shrinking import assertion, data, kernels, source
from closecall.shrinking.running import Outcome
from closecall.shrinking.trials import SECONDS_TO_RUN
from closecall.types.finding import Finding
from closecall.types.wording import printable, size

# About ten lines of numbers; more would bury the ops.
_INLINE_CHARACTERS = 1000
_ONE_SCREEN = 40
# A cause can list many ops. The script's own show the same.
_CAUSE_SHOWN = 130
# The script exits with this only if its last line is what failed.
_FAILED_AT_THE_END = 73
_CHECK = f"""
import runpy, sys, traceback
path, line = sys.argv[1], int(sys.argv[2])
try:
    runpy.run_path(path, run_name="__main__")
except AssertionError as error:
    own = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
    if own == [line] and ("Mismatched elements" in str(error) or "Scalars are" in str(error)):
        sys.exit({_FAILED_AT_THE_END})
    raise
"""


@dataclass(frozen=True)
class Script:
    text: str
    data: bytes

    @property
    def lines(self) -> int:
        return self.text.count("\n")

    def save(self, path: Path) -> list[Path]:
        """The data goes first, so that a script is never there without it."""
        beside = [path.with_suffix(data.SUFFIX)] if self.data else []
        for file in beside:
            write_atomically(file, self.data)
        write_atomically(path, self.text.encode())
        return [path, *beside]

    def problem(self) -> str | None:
        """None if, in a fresh process and an empty folder, it fails at its last assertion."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "reproducer.py"
            self.save(path)
            command = [sys.executable, "-c", _CHECK, str(path), str(self.lines)]
            try:
                done = subprocess.run(
                    command,
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    errors="replace",
                    timeout=SECONDS_TO_RUN,
                    check=False,
                )
            except subprocess.TimeoutExpired:
                return f"it ran for over {SECONDS_TO_RUN} s"
        if done.returncode == _FAILED_AT_THE_END:
            return None
        last_words = done.stderr.strip().splitlines()[-1:] or [f"exit code {done.returncode}"]
        return f"it ended with {last_words[0]}" if done.returncode else "its assertion held"


def write_script(outcome: Outcome, finding: Finding, notes: list[str]) -> Script:
    inline, filed = (_script(outcome, finding, notes, room) for room in (_INLINE_CHARACTERS, 0))
    # With a file anyway, more numbers in the script would only make it longer.
    return filed if inline.data or filed.lines <= _ONE_SCREEN < inline.lines else inline


def _script(outcome: Outcome, finding: Finding, notes: list[str], room: int) -> Script:
    snippet = outcome.snippet
    default = torch.float64 if snippet.wide else torch.float32
    inputs, stored = data.spelled(snippet.tensors(), default, room)
    imports = (
        ["from functools import partial"] if snippet.runner and snippet.runner.gradient else []
    )
    imports += ["from pathlib import Path"] if stored else []
    setup = ["aten = torch.ops.aten"]
    if snippet.wide:
        setup.append("torch.set_default_dtype(torch.float64)  # so that rounding cannot be why")
    ops = (step.op for program in snippet.programs for step in program.steps)
    rtol = float(f"{outcome.tolerance:.1g}")
    atol = float(f"{rtol * assertion.typical(outcome.expected, outcome.actual):.1g}")
    options = f"rtol={rtol}, atol={atol}"
    options += ", equal_nan=True" if bool(outcome.expected.isnan().any()) else ""
    options += ", check_dtype=False" if outcome.expected.dtype != outcome.actual.dtype else ""
    options += ", check_device=False" if outcome.expected.device != outcome.actual.device else ""
    last_line = f"torch.testing.assert_close(actual, expected, {options})"
    top = [_header(outcome, finding, notes), "\n".join(imports), "import torch", "\n".join(setup)]
    blocks = [
        "\n\n".join(filter(None, top)),
        kernels.registrations(ops, compiled=snippet.runner is not None),
        source.definitions(snippet),
        "\n".join(filter(None, (inputs, source.calls(snippet), last_line))),
    ]
    return Script("\n\n\n".join(filter(None, blocks)) + "\n", stored)


def _header(outcome: Outcome, finding: Finding, notes: list[str]) -> str:
    culprit, runner = finding.culprit, outcome.snippet.runner
    place = culprit and (culprit.module or culprit.tensor or culprit.function)
    where = f" in {place}" if place else ""
    where += f" ({culprit.phase})" if culprit and culprit.phase else ""
    versions = [f"torch {torch.__version__}", f"Python {platform.python_version()}"]
    if runner and runner.kind == "onnx":
        versions[1:1] = [f"{p} {_version(p)}" for p in ("onnx", "onnxscript", "onnxruntime")]
    noise = "" if outcome.snippet.wide else f", rounding about {size(outcome.noise)}"
    cause = textwrap.shorten(finding.cause or "", _CAUSE_SHOWN, placeholder="..")
    sentences = [
        f"closecall: {finding.verdict}{where}" + (f": {cause}." if cause else "."),
        f"Relative gap here {size(outcome.gap)}{noise}."
        + "".join(f" Note: {note}." for note in notes),
        f"{', '.join(versions)}, {platform.system()} {platform.machine()}",
    ]
    lines = (line for s in sentences for line in textwrap.wrap(printable(s), source.WIDTH - 2))
    # Python would take a "coding:" in the first two lines for the file's encoding.
    return "\n".join("# " + re.sub("coding([:=])", r"coding \1", line) for line in lines)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(unknown version)"
