"""The checks for a GGUF file, which llama.cpp tokenizes for and runs."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from closecall.backends.llama_cpp import FILE_KIND
from closecall.backends.llama_cpp.file import GgufFile
from closecall.checkpoints.findings import combined
from closecall.checkpoints.parts import choose_parts
from closecall.checkpoints.readers import Contents, contents_of
from closecall.checkpoints.settings import Change, changes
from closecall.checkpoints.tensors import compare_parts
from closecall.judge.comparison import Options
from closecall.language_models import running, tokenizers
from closecall.language_models.checks import is_fault
from closecall.language_models.expected import control_logits, rounding_of
from closecall.language_models.files import FileChecks, results_of
from closecall.language_models.loading import Model
from closecall.language_models.measures import Scores
from closecall.language_models.prompts import CONVERSATIONS, Prompt
from closecall.language_models.settings import judged_changes
from closecall.language_models.weights import merged_weights
from closecall.types.coverage import Coverage
from closecall.types.errors import Error
from closecall.types.finding import Finding
from closecall.types.precision import FLOAT16, coarsest, precision_of
from closecall.types.roles import CANDIDATE, ROLES
from closecall.types.wording import count
from closecall.workers.spec import Process

_TOKENS, _TEMPLATE = "tokenizer.ggml.tokens", "tokenizer.chat_template"


class GgufChecks(FileChecks):
    def __init__(self, reference: Model, path: Path, texts: Sequence[str], options: Options):
        super().__init__(reference, path, texts, options)
        FILE_KIND.require(ROLES[CANDIDATE])
        if not reference.is_causal:
            raise Error(
                "A GGUF file is judged by its logits. Give a causal model as the reference."
            )
        self._side = GgufFile(path)
        self._file = self._side.contents
        # By a prompt's tokens: the rows of llama.cpp's logits that the measures need.
        self._logits: dict[tuple[int, ...], Tensor] = {}
        self._settings = {keys[-1]: value for keys, value in self._file.values.items()}
        self._config = reference.config.to_dict()
        skipped = "llama.cpp's cache and batching: to check them, give a llama-server's URL"
        self.coverage |= Coverage(skipped=(skipped,))
        if _TOKENS not in self._settings:
            self.coverage |= Coverage(scope=("No tokenizer to compare: the file has none.",))

    def settings(self) -> Finding:
        from closecall.checkpoints.gguf.settings import compare_config

        finding = compare_config(self._config, self._settings, file_first=False)
        ends = [
            self.reference.base.generation_config.eos_token_id,
            self.shared_tokenizer.eos_token_id,
        ]
        ends = [one for own in ends for one in (own if isinstance(own, list) else [own])]
        stored = self._settings.get(key := "tokenizer.ggml.eos_token_id")
        wrong = stored is not None and stored not in ends and ends[-1] is not None
        return combined([finding, judged_changes([Change((key,), ends[-1], stored)] * wrong)])

    def tokenizer(self) -> Finding | None:
        if _TOKENS not in self._settings:
            return None
        own = self.shared_tokenizer
        finding = tokenizers.compare_encoding(own, self._encoded.__getitem__, self.texts)
        if is_fault(finding):
            return finding
        # The converter respells added tokens, which the texts have tried, and pads the list.
        added, stored = own.added_tokens_decoder, dict(enumerate(self._settings[_TOKENS]))
        wanted = {number: name for name, number in own.get_vocab().items() if number not in added}
        found = changes(wanted, {number: stored.get(number) for number in wanted}, ("vocab",))
        return combined([finding, judged_changes(found)])

    def chat_template(self) -> Finding | None:
        if _TOKENS not in self._settings:
            return None
        own = self.shared_tokenizer
        finding = tokenizers.compare_chats(own, self._chat_tokens)
        if finding is None or is_fault(finding) or not isinstance(own.chat_template, str):
            return finding
        found = changes(own.chat_template, self._settings[_TEMPLATE], (_TEMPLATE,))
        return combined([finding, judged_changes(found)])

    def _chat_text(self, messages: tokenizers.Messages) -> str | None:
        template = self._settings.get(_TEMPLATE)
        return tokenizers.chat_text(self.shared_tokenizer, messages, template) if template else None

    def _chat_tokens(self, messages: tokenizers.Messages) -> list[int] | None:
        if not (text := self._chat_text(messages)):
            return None
        ids, start = self._encoded[text], self._settings.get("tokenizer.ggml.bos_token_id")
        # llama.cpp drops the template's own start token if the tokenizer adds one.
        adds = self._encoded["a"][:1] == [start]
        return ids[1:] if adds and ids[:2] == [start, start] else ids

    @cached_property
    def _encoded(self) -> dict[str, list[int]]:
        """Every text that the checks ask for, from one run of the worker."""
        texts = ["a", *tokenizers.test_texts(self.shared_tokenizer, self.texts)]
        texts += filter(None, map(self._chat_text, CONVERSATIONS))
        target = f"{Path(__file__).with_name('llama_tokenizer.py')}:tokenizer"
        worker = Process(target, options={"path": str(self.path.absolute())}, arrays="numpy")
        ids = results_of(worker, *(torch.tensor([*t.encode()], dtype=torch.uint8) for t in texts))
        return {text: own.tolist() for text, own in zip(texts, ids, strict=True)}

    def weights(self) -> Finding | None:
        from closecall.checkpoints.gguf import compare_with_original
        from closecall.checkpoints.gguf.layout import ARCHITECTURES

        if self._settings.get("general.architecture") not in ARCHITECTURES:
            skipped = "weights that the prompts do not reach: the file's layout is not known"
            self.coverage |= Coverage(skipped=(skipped,))
            return None

        def compared(sides: tuple[Contents, Contents]) -> list[Finding]:
            parts = choose_parts(sides, ("the reference", self.path.name), (None, None))
            return [compare_parts(*parts, None)]

        original = contents_of(merged_weights(self.reference))
        # Any prompt reads all of a layer's matrix, so the judge checks those with the logits.
        matrices = [
            keys
            for keys in self._file.quantised
            if keys[0].startswith("blk.") and self._file.tensors[keys].ndim == 2
        ]
        finding = compare_with_original(
            original, self._file, self._config, compared, left_out=matrices
        )
        what = count(len(self._file.tensors) - len(matrices), "tensor")
        checked = (f"{what}, and {len(matrices):,} more with the logits" if matrices else what,)
        return dataclasses.replace(
            finding, coverage=dataclasses.replace(finding.coverage, checked=checked)
        )

    def logits(self) -> Finding:
        def judged(prompt: Prompt) -> Finding:
            reference = partial(_all_logits, self.reference.module)
            finding = self.judged(reference, self._side, torch.tensor([prompt.ids]))
            if (logits := self._side.logits) is not None:
                self._logits[(*prompt.ids,)] = logits[:, -running.KEPT :].clone()
            return finding

        return self.on_every_prompt(judged)

    def scores(self) -> Iterator[Scores]:
        # llama.cpp keeps keys and values in float16, whatever the file holds.
        stored = (precision_of(tensor.dtype) for tensor in self._file.tensors.values())
        precision = coarsest((FLOAT16, *stored))
        for prompt in self.continued_prompts:
            ids = torch.tensor([prompt.ids])
            with running.plainly(self.reference.role):
                wanted = running.full_pass(self.reference.module, ids)[0].cpu()
            known = self._logits.get((*prompt.ids,))
            got = (results_of(self._side, ids)[0] if known is None else known)[0, -len(wanted) :]
            # For a quantised file the judge has the better control, with the file's own grids.
            control = (
                None
                if self._file.quantised
                else control_logits(self.reference, ids, rounding_of(precision))
            )
            yield Scores(prompt, wanted, got, control)


def _all_logits(module: Any, ids: Tensor) -> dict[str, Tensor]:
    return {"logits": running.full_pass(module, ids, kept=ids.shape[1])}
