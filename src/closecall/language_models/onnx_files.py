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
from closecall.types.coverage import Coverage, Gap
from closecall.types.errors import Error
from closecall.types.finding import Finding
from closecall.types.precision import precision_of
from closecall.types.roles import CANDIDATE, ROLES
from closecall.types.wording import some

# Exports of sentence-transformers add this output, which is not the model's pooler.
_SENTENCE = "sentence_embedding"


class OnnxChecks(FileChecks):
    def __init__(self, reference: Model, path: Path, texts: Sequence[str], options: Options):
        super().__init__(reference, path, texts, options)
        self.coverage |= Coverage(scope=("The graph only: it holds no settings or tokenizer.",))

    @cached_property
    def _graph(self) -> tuple[list[Any], list[str]]:
        """Its inputs, and the names of its outputs."""
        FILE_KIND.require(ROLES[CANDIDATE])
        from closecall.backends.onnx.file import OnnxFile
        from closecall.backends.onnx.runtime import OnnxRuntime

        runtime = OnnxRuntime(OnnxFile(self.path))
        return runtime.ports, list(runtime.model.body.outputs)

    @property
    def _ports(self) -> list[Any]:
        return self._graph[0]

    @cached_property
    def _paired_outputs(self) -> dict[str, int]:
        """By the model's name for a result, which of the graph's outputs holds it."""
        if self.reference.is_causal:
            return {"logits": 0}
        with running.plainly(self.reference.role):
            ids = torch.tensor([self.given_prompts[0].ids[: running.SHORT]])
            names = list(running.encoded(self.reference.module, ids))
        outputs = self._graph[1]
        paired = {name: outputs.index(name) for name in names if name in outputs}
        # Exporters make up the names that they are not given, and keep the order.
        unnamed = (n for n, own in enumerate(outputs) if own not in (*paired, _SENTENCE))
        paired |= zip((name for name in names if name not in paired), unnamed, strict=False)
        if lacking := [name for name in names if name not in paired]:
            self.coverage |= Coverage(skipped=(f"{some(lacking)}, which the graph leaves out",))
        if extra := [own for n, own in enumerate(outputs) if n not in paired.values()]:
            what = f"the graph also returns {some(extra)}, which the model does not"
            advice = "pass the file and a function that computes all its outputs to compare"
            self.coverage |= Coverage(gaps=(Gap(what, advice),))
        return paired

    def _inputs(self, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """By the names that exporters give them. The first input takes the ids."""
        known = {
            "attention_mask": mask,
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
            "token_type_ids": torch.zeros_like(ids),
        } | running.segments([self.reference.config], ids)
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
        if "token_type_ids" in inputs:
            extra |= running.segments([self.reference.config], ids)
        reference = partial(_reference, module, self._ports[0].name, mask, extra)
        select = partial(_real_positions, self._paired_outputs, mask)
        return self.judged(reference, self.path, select=select, **inputs)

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
        results = results_of(self.path, **self._inputs(ids, mask))
        if self.reference.is_causal:
            return {"logits": results[0][:, -1:]}
        return _real_positions(self._paired_outputs, mask, results)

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
) -> dict[str, Tensor]:
    ids, given = inputs[name], extra | {"attention_mask": mask}
    if module.can_generate():
        return {"logits": running.full_pass(module, ids, kept=ids.shape[1], **given)}
    return running.encoded(module, ids, **given)


def _real_positions(paired: dict[str, int], mask: Tensor, result: Any) -> dict[str, Tensor]:
    """Of the model's results, which have names, or of the graph's."""
    results: Any = (result,) if isinstance(result, Tensor) else result
    named = {name: results[name if isinstance(result, dict) else n] for name, n in paired.items()}
    return running.real_positions(named, mask)
