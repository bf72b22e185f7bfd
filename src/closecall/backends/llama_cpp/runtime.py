"""llama.cpp as a runtime of the bridge: from token ids to logits."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from closecall.backends.bridge import Runtime
from closecall.backends.job import Job
from closecall.backends.llama_cpp.file import GgufFile
from closecall.backends.process.array_records import ArrayStep
from closecall.backends.process.opening import load_target, payloads
from closecall.shadow import private, pytrees
from closecall.types.arrays import from_numpy
from closecall.types.errors import Error
from closecall.types.precision import precision_of
from closecall.types.steps import Intermediates, Tap
from closecall.types.trace import State
from closecall.workers.spec import Process
from closecall.workers.worker import start_worker

_IDS, _MASK = "input_ids", "attention_mask"


class Output(NamedTuple):
    logits: Tensor


class _Worker(Process):
    def __repr__(self) -> str:
        return f"llama.cpp on {Path(self.options['path']).name}"


class LlamaCpp(Runtime):
    label = "llama.cpp"

    def __init__(self, role: str, file: GgufFile, stack: contextlib.ExitStack) -> None:
        options = {"path": str(file.path.absolute()), "threads": torch.get_num_threads()}
        target = f"{Path(__file__).with_name('engine.py')}:Engine"
        # A large model on a CPU takes as long as it takes, and the reference has no limit either.
        spec = _Worker(target, options=options, arrays="numpy", timeout=None)
        self._file, self._worker = file, stack.enter_context(start_worker(role, spec))
        greeting = load_target(self._worker, spec)
        self._worker.call("start", role, *payloads(role, spec, Job(args=(), kwargs={}), greeting))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], weights: list[Tensor]) -> Any:
        given = {**dict(zip((_IDS, _MASK), args, strict=False)), **kwargs}
        tensors = {n: v for n, v in given.items() if pytrees.children(v) or hasattr(v, "shape")}
        ids, mask = (pytrees.as_tensor(tensors.pop(name, None)) for name in (_IDS, _MASK))
        if ids is None or ids.is_floating_point() or ids.ndim not in (1, 2) or not ids.numel():
            raise Error(
                f"{self._file.path.name} takes token ids. Pass them as the first argument or as "
                "input_ids, in an integer tensor of shape [batch, tokens]."
            )
        with private.unwatched():
            padded = mask is not None and not bool(mask.all())
        if tensors or len(args) > 2 or padded:
            extra = "padding" if padded else next(iter(tensors), "further arguments")
            raise Error(f"llama.cpp takes no {extra}. Give it only token ids, of equal length.")
        return Output(*self.apply([ids]))

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        _, arrays = self._worker.call("forward", False, {0: inputs[0].cpu()})
        self._file.logits = from_numpy(arrays[0])
        return [self._file.logits]

    def tapped_forward(
        self, inputs: list[Tensor], reference: State
    ) -> tuple[list[Tensor], Intermediates]:
        steps: dict[str, ArrayStep] = self._worker.call("steps", False, {0: inputs[0].cpu()})
        logits = from_numpy(steps.popitem()[1].value)
        positions: dict[int | str, int] = {name: index for index, name in enumerate(steps)}
        settings: list[dict[str, Any]] = [dict(step.settings) for step in steps.values()]
        taps = [
            Tap(
                told["name"],
                from_numpy(step.value),
                precision_of(told["precision"]),
                tuple(positions[name] for name in step.inputs or ()),
                told["reads"],
            )
            for step, told in zip(steps.values(), settings, strict=True)
        ]
        file = self._file
        if file.weights is None and any(told["quantised"] for told in settings):
            from closecall.backends.llama_cpp.quantised import quantised_weights

            file.weights = quantised_weights(file.contents, reference)
        weights = file.weights or Intermediates()
        return [logits], dataclasses.replace(weights, taps=taps, main_output_only=True)
