"""What is checked of every candidate. Each kind of candidate says how, or why it cannot be."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, reduce
from operator import or_
from typing import Any

from closecall.backends.trial import Trial
from closecall.checkpoints.findings import of_coverage
from closecall.comparison.arguments import make_job
from closecall.judge.comparison import Options
from closecall.language_models import prompts
from closecall.language_models.loading import Model
from closecall.language_models.measures import Measures, Scores, mean_damage, measured
from closecall.language_models.prompts import Prompt
from closecall.types.coverage import Coverage
from closecall.types.errors import Error
from closecall.types.finding import Finding, Verdict, rank
from closecall.types.wording import count


class Checks(ABC):
    """A check returns None where it does not apply."""

    def __init__(self, reference: Model, texts: Sequence[str], options: Options) -> None:
        self.reference, self.texts, self.options = reference, texts, options
        # For the long prompt, where this kind of candidate has a limit of its own.
        self.most_tokens = math.inf
        # What narrows the verdict, whichever check decides it.
        self.coverage = Coverage(gaps=reference.gaps)

    def settings(self) -> Finding | None:
        return None

    def tokenizer(self) -> Finding | None:
        return None

    def chat_template(self) -> Finding | None:
        return None

    def pooling(self) -> Finding | None:
        return None

    def weights(self) -> Finding | None:
        return None

    @abstractmethod
    def logits(self) -> Finding: ...

    def cache(self) -> Finding | None:
        return None

    def batch(self) -> Finding | None:
        return None

    @abstractmethod
    def scores(self) -> Iterable[Scores]:
        """Both sides' plain results on each prompt, for the measures."""

    def measures(self) -> Measures | None:
        return measured(self.scores(), self.shared_tokenizer)

    @property
    def models(self) -> tuple[Model, ...]:
        return (self.reference,)

    @cached_property
    def shared_tokenizer(self) -> Any:
        """The one that makes the tokens for both sides."""
        for model in self.models:
            if model.tokenizer is not None:
                return model.tokenizer
        raise Error(
            "No tokenizer was found. Save one into the reference's folder, or in Python pass "
            "(model, tokenizer)."
        )

    @cached_property
    def given_prompts(self) -> list[Prompt]:
        return prompts.encoded(self.reference, self.shared_tokenizer, self.texts)

    @cached_property
    def continued_prompts(self) -> list[Prompt]:
        return [prompts.continued(self.reference, prompt) for prompt in self.given_prompts]

    @cached_property
    def long_prompts(self) -> list[Prompt]:
        """One, if the given prompts stop short of a threshold that can be reached."""
        longest = max(len(prompt.ids) for prompt in self.given_prompts)
        found = {t for model in self.models for t in prompts.thresholds(model)}
        wanted = {threshold for threshold in found if threshold.length >= longest}
        prompt, missed = prompts.long_prompt(
            self.reference, self.shared_tokenizer, wanted, self.most_tokens
        )
        scope = (f"Not reached: {name} past {length:,} tokens." for length, name in missed)
        self.coverage |= Coverage(scope=tuple(scope))
        return [prompt] if prompt else []

    def judged(
        self, reference: object, candidate: object, *args: Any, select: Any = None, **kwargs: Any
    ) -> Finding:
        job = make_job(args, kwargs, loss=None, select=select, backward=False, seed=0)
        trial = Trial((reference, candidate), job, self.options)
        return trial.diagnosed(trial.judge())

    def on_every_prompt(self, judge: Callable[[Prompt], Finding]) -> Finding:
        """The first fault, or else the worst finding."""
        findings, given = [], [*self.continued_prompts, *self.long_prompts]
        for prompt in given:
            finding = judge(prompt)
            if is_fault(finding):
                return dataclasses.replace(finding, notes=(f"on {prompt.title}", *finding.notes))
            findings.append(finding)
        damages = [f.damage for f in findings[: len(self.continued_prompts)] if f.damage]
        what = f"{count(sum(len(prompt.ids) for prompt in given), 'token')}"
        what += "".join(f", with {prompt.title}" for prompt in self.long_prompts)
        coverage = reduce(or_, (finding.coverage for finding in findings))
        return dataclasses.replace(
            max(findings, key=lambda own: (rank(own), own.detection_limit or 0.0)),
            damage=mean_damage([(damage, 1) for damage in damages]),
            coverage=dataclasses.replace(coverage, checked=(what, *findings[0].coverage.checked)),
        )


def is_fault(finding: Finding) -> bool:
    return finding.verdict.severity > Verdict.INCONCLUSIVE.severity


def agreed(what: str) -> Finding:
    return of_coverage(Coverage(checked=(what,)))
