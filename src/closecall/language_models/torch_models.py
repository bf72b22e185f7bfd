"""The checks for a candidate that transformers runs, as it does the reference."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from closecall.checkpoints.findings import combined
from closecall.checkpoints.library_defaults import tokenizer_settings
from closecall.checkpoints.settings import changes
from closecall.judge.comparison import Options
from closecall.language_models import padding, prompts, running, tokenizers
from closecall.language_models.checks import Checks, is_fault
from closecall.language_models.expected import control_logits, rounding_of
from closecall.language_models.loading import Model
from closecall.language_models.measures import Scores
from closecall.language_models.pooling import compare_pooling
from closecall.language_models.settings import compare_configs, judged_changes
from closecall.language_models.weights import compare_weights, drawn_at_random, is_quantised
from closecall.types.coverage import Coverage
from closecall.types.errors import Error
from closecall.types.finding import Finding, rank
from closecall.types.precision import coarsest
from closecall.types.wording import count

# The prompt's own pass, a step that reads what it cached, and one that reads what a step cached.
_STEPS = 3


class TorchChecks(Checks):
    def __init__(
        self, reference: Model, candidate: Model, texts: Sequence[str], options: Options
    ) -> None:
        super().__init__(reference, texts, options)
        if reference.is_causal != candidate.is_causal:
            kinds = " and ".join(type(model.base).__name__ for model in (reference, candidate))
            raise Error(
                f"Only one of {kinds} generates text. Check `architectures` in config.json."
            )
        self.candidate = candidate
        self.coverage |= Coverage(gaps=candidate.gaps) | drawn_at_random(candidate)
        if alone := [model.role for model in self.models if model.tokenizer is None]:
            self.coverage |= Coverage(scope=(f"No tokenizer to compare: the {alone[0]} has none.",))

    @property
    def models(self) -> tuple[Model, ...]:
        return self.reference, self.candidate

    def settings(self) -> Finding:
        return compare_configs(self.reference, self.candidate)

    def tokenizer(self) -> Finding | None:
        old, new = self.reference.tokenizer, self.candidate.tokenizer
        if old is None or new is None:
            return None
        finding = tokenizers.compare_encoding(old, new.encode, self.texts)
        return finding if is_fault(finding) else self._with_files(finding, template=False)

    def chat_template(self) -> Finding | None:
        old, new = self.reference.tokenizer, self.candidate.tokenizer
        if old is None or new is None:
            return None
        finding = tokenizers.compare_chats(old, partial(tokenizers.chat_tokens, new))
        if finding is None or is_fault(finding):
            return finding
        return self._with_files(finding, template=True)

    def _with_files(self, finding: Finding, *, template: bool) -> Finding:
        """A few texts cannot reach every entry of a vocabulary, or every branch of a template."""
        own: list[Any] = [model.tokenizer for model in self.models]
        old, new = (
            {"chat_template": one.chat_template} if template else tokenizer_settings(one)
            for one in own
        )
        found = (c for c in changes(old, new) if template or "chat_template" not in c.name)
        return combined([finding, judged_changes(found)])

    def pooling(self) -> Finding | None:
        old, new = (model.pooling for model in self.models)
        if old and new:
            return compare_pooling(old, new)
        if old or new:
            role = (self.reference if old else self.candidate).role
            scope = (
                f"Not compared: the pooling of sentence-transformers, which only the {role} has."
            )
            self.coverage |= Coverage(scope=(scope,))
        return None

    def weights(self) -> Finding | None:
        return compare_weights(self.reference, self.candidate)

    def logits(self) -> Finding:
        sides = [partial(running.logits, model.module) for model in self.models]
        configs = [model.config for model in self.models]

        def judged(prompt: prompts.Prompt) -> Finding:
            ids = torch.tensor([prompt.ids])
            return self.judged(*sides, ids, **running.segments(configs, ids))

        return self.on_every_prompt(judged)

    def cache(self) -> Finding | None:
        if not self.reference.is_causal:
            return None
        ids = self.continued_prompts[0].ids[: running.SHORT]
        windows = [own.length for model in self.models for own in prompts.thresholds(model)]
        if windows and not any(map(prompts.rescales_with_length, self.models)):
            longest = max(
                (own.ids for own in (*self.continued_prompts, *self.long_prompts)), key=len
            )
            ids = longest if min(windows) < len(longest) else ids
        what = f"{_STEPS} steps of generate, up to token {len(ids):,}"
        return self._against_itself([ids], what)

    def batch(self) -> Finding:
        rows = padding.unequal_rows(self.continued_prompts[0].ids[: running.SHORT], _STEPS)
        side = "left" if self.reference.is_causal else "right"
        return self._against_itself(rows, f"{count(len(rows), 'prompt')}, padded on the {side}")

    def _against_itself(self, rows: list[list[int]], what: str) -> Finding:
        """The candidate, and the reference too if that runs other code."""
        causal = self.reference.is_causal
        ids, mask = running.padded(rows, padding.filler(self.reference), left=causal)
        ways = (
            [partial(way, steps=_STEPS) for way in (running.one_by_one, running.decoded)]
            if causal
            else [partial(running.encoded_one_by_one), partial(running.encoded_together)]
        )
        findings = []
        for model in {type(model.base): model for model in self.models}.values():
            finding = self.judged(*(partial(way, model.module) for way in ways), ids, mask)
            if is_fault(finding):
                batched = partial(ways[1], model.module)
                if len(rows) > 1:
                    finding = padding.explained(finding, self.models, batched, ids, mask)
                note = f"both runs are of the {model.role}; the second is {what}"
                finding = dataclasses.replace(finding, notes=(note, *finding.notes))
            findings.append(finding)
        worst = max(reversed(findings), key=rank)
        coverage = Coverage(checked=(what,), gaps=worst.coverage.gaps)
        return dataclasses.replace(worst, coverage=coverage, damage=None)

    def scores(self) -> Iterator[Scores]:
        own = [model.precision for model in self.models]
        precision = self.options.precision or coarsest(own)
        # The judge has the better control for a quantised model: one with the model's own grids.
        quantised = any(map(is_quantised, self.models))
        for prompt in self.continued_prompts if self.reference.is_causal else ():
            ids, results = torch.tensor([prompt.ids]), []
            for model in self.models:
                with running.plainly(model.role):
                    results.append(running.full_pass(model.module, ids)[0].cpu())
            control = (
                None if quantised else control_logits(self.reference, ids, rounding_of(precision))
            )
            yield Scores(prompt, results[0], results[1], control)
