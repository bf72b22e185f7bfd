"""A side that has already run, in any language and on any machine, and left its tensors behind."""

import contextlib
import dataclasses
import difflib
import os
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from closecall.backends.bridge import Runtime
from closecall.backends.job import Job
from closecall.backends.runtime_side import RuntimeSide
from closecall.checkpoints.readers import read_path
from closecall.types.errors import Error
from closecall.types.roles import CANDIDATE, ROLES
from closecall.types.steps import Intermediates, Tap
from closecall.types.trace import Capability, Side, State
from closecall.types.wording import some


class Dump:
    """Named tensors that a program wrote while it ran on the same input as the reference.

        closecall.compare(model, closecall.Dump("engine.safetensors", output="logits"), ids)

    Args:
        path: A safetensors file, an .npz file, or a folder of .npy files.
        output: The name of its result. The other tensors are intermediates, matched by value.
    """

    def __init__(self, path: str | os.PathLike[str], *, output: str) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise Error(f"path is {path!r}. Give the dump's file or folder.")
        if not isinstance(output, str):
            raise Error(f"output is {output!r}. Give the name of one tensor in the dump.")
        self.path, self.output = Path(path).expanduser().absolute(), output

    def __repr__(self) -> str:
        return f"Dump({str(self.path)!r}, output={self.output!r})"


class _Dumped(Runtime):
    label = "the dump"

    def __init__(self, dump: Dump) -> None:
        self._tensors = dict(read_dump(dump.path))
        if dump.output not in self._tensors:
            names = difflib.get_close_matches(dump.output, self._tensors) or self._tensors
            raise Error(f"{dump.path} has no tensor {dump.output!r}. It holds {some(names)}.")
        self._output = self._tensors.pop(dump.output)

    @property
    def capabilities(self) -> Capability:
        return Capability.INTERMEDIATES

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return [self._output.clone()]

    def tapped_forward(
        self, inputs: list[Tensor], reference: State
    ) -> tuple[list[Tensor], Intermediates]:
        taps = [Tap(name, values) for name, values in self._tensors.items()]
        return self.forward(inputs), Intermediates(taps=taps, main_output_only=True)


def read_dump(path: Path) -> Mapping[str, Tensor]:
    if not path.is_dir():
        return {".".join(keys) or path.stem: t for keys, t in read_path(path).tensors.items()}
    files = sorted(path.rglob("*.npy"))
    if not files:
        raise Error(f"{path} holds no .npy file. Give the dump's own file, or its folder of .npy.")
    return {
        file.relative_to(path).with_suffix("").as_posix(): tensor
        for file in files
        for tensor in read_path(file).tensors.values()
    }


def try_open(role: str, given: object, job: Job, stack: contextlib.ExitStack) -> Side | None:
    if not isinstance(given, Dump):
        return None
    if role != ROLES[CANDIDATE]:
        raise Error(
            f"{given!r} is the {role}. A dump cannot run again, so pass it as the candidate."
        )
    # `select` picks the reference's part that the dump's result stands for.
    return RuntimeSide(role, _Dumped(given), dataclasses.replace(job, select=None))
