"""The checks for an ONNX file, with the inputs that exporters of language models give it."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from closecall.backends.onnx import FILE_KIND
from closecall.judge.comparison import Options
from closecall.language_models import padding, running
from closecall.language_models.checks import is_fault
from closecall.language_models.expected import control_logits, rounding_of
from closecall.language_models.files import FileChecks, results_of
from closecall.language_models.loading import Model
from closecall.language_models.measures import Scores
from closecall.types.coverage import Coverage
from closecall.types.errors import Error
from closecall.types.finding import Finding
from closecall.types.precision import precision_of
from closecall.types.roles import CANDIDATE, ROLES


class OnnxChecks(FileChecks):
    def __init__(self, reference: Model, path: Path, texts: Sequence[str], options: Options):
        super().__init__(reference, path, texts, options)
        self.coverage |= Coverage(scope=("The graph only: it holds no settings or tokenizer.",))

    @cached_property
    def _ports(self) -> list[Any]:
        FILE_KIND.require(ROLES[CANDIDATE])
        from closecall.backends.onnx.file import OnnxFile
        from closecall.backends.onnx.runtime import OnnxRuntime

        return OnnxRuntime(OnnxFile(self.path)).ports

    def _inputs(self, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """By the names that exporters give them. The first input takes the ids."""
        known = {
            "attention_mask": mask,
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
            "token_type_ids": torch.zeros_like(ids),
        }
        inputs = {self._ports[0].name: ids}
        for port in self._ports[1:]:
            if port.name in known:
                inputs[port.name] = known[port.name]
            elif port.name.startswith("past") and len(port.shape) == 4:
                sizes = (size if isinstance(size, int) else 0 for size in port.shape[1:])
                inputs[port.name] = torch.zeros(len(ids), *sizes, dtype=port.dtype)
                self.coverage |= Coverage(scope=("Its cache inputs were left empty.",))
            else:
                raise Error(
                    f"{self.path} has an input {port}, for which there is no usual value. "
                    "Pass the model, the file and their inputs to closecall.compare."
                )
        return inputs

    def _judged(self, ids: Tensor, mask: Tensor) -> Finding:
        module, inputs = self.reference.module, self._inputs(ids, mask)
        extra = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if not mask.all() else {}
        extra = extra if self.reference.is_causal else {}
        reference = partial(_reference, module, self._ports[0].name, mask, extra)
        return self.judged(reference, self.path, select=partial(_real_positions, mask), **inputs)

    def logits(self) -> Finding:
        return self.on_every_prompt(
            lambda own: self._judged(*running.padded([own.ids], 0, left=True))
        )

    def batch(self) -> Finding | None:
        names, batch = [port.name for port in self._ports], self._ports[0].shape[:1]
        if "attention_mask" not in names or batch == (1,):
            self.coverage |= Coverage(skipped=("a padded batch, which the graph cannot take",))
            return None
        rows = padding.unequal_rows(self.continued_prompts[0].ids[: running.SHORT], 2)
        causal = self.reference.is_causal
        ids, mask = running.padded(rows, padding.filler(self.reference), left=causal)
        finding = self._judged(ids, mask)
        if is_fault(finding):
            finding = padding.explained(finding, self.models, self._last_real_rows, ids, mask)
        what = f"2 prompts, padded on the {'left' if causal else 'right'}"
        return dataclasses.replace(
            finding, coverage=Coverage(checked=(what,), gaps=finding.coverage.gaps)
        )

    def _last_real_rows(self, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
        result = results_of(self.path, **self._inputs(ids, mask))[0]
        causal = self.reference.is_causal
        return {"logits": result[:, -1:] if causal else running.real_positions(result, mask)}

    def scores(self) -> Iterator[Scores]:
        for prompt in self.continued_prompts if self.reference.is_causal else ():
            ids, mask = running.padded([prompt.ids], 0, left=True)
            with running.plainly(self.reference.role):
                wanted = running.full_pass(self.reference.module, ids)[0].cpu()
            got = results_of(self.path, **self._inputs(ids, mask))[0][0, -len(wanted) :]
            precision = self.options.precision or precision_of(got.dtype)
            yield Scores(
                prompt, wanted, got, control_logits(self.reference, ids, rounding_of(precision))
            )


def _reference(
    module: Any, name: str, mask: Tensor, extra: dict[str, Tensor], /, **inputs: Tensor
) -> Tensor:
    ids = inputs[name]
    return running.full_pass(module, ids, kept=ids.shape[1], attention_mask=mask, **extra)


def _real_positions(mask: Tensor, result: Any) -> dict[str, Tensor]:
    return {"logits": running.real_positions(running.main_result(result), mask)}
