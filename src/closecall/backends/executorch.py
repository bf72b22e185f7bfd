"""An ExecuTorch program. Its delegates show no values, so it is judged on its outputs."""

import contextlib
from pathlib import Path

from torch import Tensor

from closecall.backends.bridge import Runtime
from closecall.backends.files import FileKind
from closecall.backends.job import Job
from closecall.backends.runtime_side import RuntimeSide
from closecall.types.errors import Error
from closecall.types.steps import Intermediates
from closecall.types.trace import Side, State

FILE_KIND = FileKind("ExecuTorch", (".pte",), needs=("executorch.runtime",), extra="executorch")


class _ExecuTorch(Runtime):
    label = "ExecuTorch"

    def __init__(self, path: Path) -> None:
        self._path = path

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        from executorch import runtime

        # Loaded anew, because a call may change the program's buffers.
        try:
            program = runtime.Runtime.get().load_program(self._path)
            method = program.load_method("forward")
        except (RuntimeError, KeyError) as error:
            raise Error(
                f"ExecuTorch cannot load {self._path}: {error}. "
                "Export it again, with a forward method and for a backend that runs here."
            ) from error
        # The runtime reads memory as it lies, and may write to it.
        results = method.execute([tensor.cpu().contiguous().clone() for tensor in inputs])
        return [result.clone() for result in results if isinstance(result, Tensor)]

    def tapped_forward(
        self, inputs: list[Tensor], reference: State
    ) -> tuple[list[Tensor], Intermediates]:
        """With no taps, the whole program is one step."""
        return self.forward(inputs), Intermediates()


def try_open(role: str, given: object, job: Job, stack: contextlib.ExitStack) -> Side | None:
    if (path := FILE_KIND.path_of(given)) is None:
        return None
    FILE_KIND.require(role)
    return RuntimeSide(role, _ExecuTorch(path), job)
