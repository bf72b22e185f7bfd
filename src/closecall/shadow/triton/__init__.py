"""The shadow inside Triton kernels, and the checks of their memory accesses.

A launch is interpreted with NumPy, with real and exact values in step. Its real results come from
the GPU if its tensors are there, and from the interpreter otherwise. Start in `launches`.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from closecall.shadow.observer import Observer
from closecall.shadow.places import Places
from closecall.shadow.triton.call import Call
from closecall.types.faults import MemoryFault
from closecall.types.trace import RunRequest, Trace

T = TypeVar("T")

# Earlier versions cannot undo the patches of their interpreter.
_OLDEST_TRITON = 3, 6
# Which configuration of an autotuner runs where there is no GPU to time them on.
CONFIGURATION = ContextVar("CONFIGURATION", default=0)
# If a list is set, it collects how many configurations each such autotuner had.
CONFIGURATIONS_SEEN: ContextVar[list[int]] = ContextVar("CONFIGURATIONS_SEEN")


class Kernels:
    """The Triton launches of one call of a side. It never imports Triton itself."""

    def __init__(
        self,
        role: str,
        request: RunRequest,
        observer: Observer | None,
        module_names: Mapping[int, str],
    ) -> None:
        self.role, self.request, self.observer = role, request, observer
        self.places = Places(module_names)
        self.work = 0.0
        # While a tape is recorded: the op for a launch, given the parameters that it writes to.
        self.as_op: Callable[[Call, set[str]], Any] | None = None
        self._fault: MemoryFault | None = None
        self._notes: list[str] = []
        self._scope: list[str] = []

    @contextlib.contextmanager
    def interpreting(self) -> Iterator[None]:
        version = getattr(sys.modules.get("triton"), "__version__", "0.0")
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
            yield
            return
        try:
            with importlib.import_module(f"{__name__}.launches").Launches(self).diverted():
                yield
        finally:
            # A side may catch what its kernel raises, and fall back to other code.
            if self._fault:
                raise self._fault

    def describe(self, trace: Trace) -> None:
        trace.notes += dict.fromkeys(self._notes)
        trace.scope += dict.fromkeys(self._scope)

    def remember(self, fault: MemoryFault) -> MemoryFault:
        self._fault = self._fault or fault
        return fault

    def pick(self, kernel: str, configurations: Sequence[T]) -> T:
        index, total = CONFIGURATION.get() % len(configurations), len(configurations)
        CONFIGURATIONS_SEEN.get([]).append(total)
        if total > 1:
            self._notes.append(f"{kernel} ran with configuration {index + 1} of its {total}")
        return configurations[index]

    def interpreted(self, kernel: str, tf32_line: tuple[str, str] | None) -> None:
        """The interpreter gave the real values too."""
        self._notes.append("Triton kernels ran in an interpreter, not on a GPU")
        if tf32_line:
            line = tf32_line[1].rpartition(":")[2]
            self._notes.append(
                f"on a GPU, tl.dot in {kernel} (line {line}) would round "
                'its float32 operands to TF32; input_precision="ieee" prevents that'
            )

    def summed_padding(self, function: str, source: str) -> None:
        self._notes.append(
            f"the sum in {function} (line {source.rpartition(':')[2]}) includes lanes that the "
            "mask of a load left out, and they are not zero there"
        )

    def not_interpreted(self, kernel: str, why: str) -> None:
        if self.observer:
            self._scope.append(
                f"The Triton kernel {kernel} {why}, so only its results were judged: a fault below "
                "the noise, or in its memory accesses, would not show."
            )
