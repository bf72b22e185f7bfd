"""The check for a `Dump` of what a sampler drew, and of the log-probabilities that it gave them."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from closecall.backends.dump import Dump, read_dump
from closecall.judge.comparison import Options
from closecall.judge.damage import relative_error
from closecall.judge.steps.measuring import Measured
from closecall.language_models import running
from closecall.language_models.checks import Checks
from closecall.language_models.expected import (
    DEFAULT_PRECISION,
    in_nats,
    measure_logprobs,
    rms,
    rounding_of,
)
from closecall.language_models.loading import Model
from closecall.language_models.measures import PASSAGES_SHOWN, Measures, Scores, passage
from closecall.language_models.prompts import Prompt
from closecall.language_models.weights import drawn_at_random
from closecall.measure import sizes
from closecall.types.coverage import Coverage
from closecall.types.errors import Error
from closecall.types.finding import Damage, Finding
from closecall.types.wording import count, some

_IDS, _MASK, _TEMPERATURE = "input_ids", "attention_mask", "temperature"


class SamplerChecks(Checks):
    def __init__(self, reference: Model, dump: Dump, options: Options) -> None:
        super().__init__(reference, (), options)
        if not reference.is_causal:
            raise Error("A sampler's dump is judged against a causal model. Give one first.")
        self._precision = options.precision or DEFAULT_PRECISION
        tensors = read_dump(dump.path)
        self._rows = list(_rows(dump, dict(tensors)))
        temperature = tensors.get(_TEMPERATURE, torch.ones(())).double().flatten()
        if len(temperature) != 1 or not 0 < temperature < torch.inf:
            raise Error(f"{_TEMPERATURE} in {dump.path} must be one positive number.")
        self._temperature = float(temperature)
        if not self._rows:
            raise Error(
                f"{dump.output} in {dump.path} scores no token. Check {_MASK}, and its NaNs."
            )
        scope = f"Only the sampled tokens' log-probabilities, held to {self._precision}."
        self.coverage |= Coverage(scope=(scope,)) | drawn_at_random(reference)

    @cached_property
    def given_prompts(self) -> list[Prompt]:
        return [prompt for prompt, _ in self._rows]

    @cached_property
    def _measured(self) -> Measured:
        """Of all rows in one vector, without the tokens that the sampler gave nothing for."""
        given = torch.cat([values[~values.isnan()] for _, values in self._rows])
        results = partial(_sampled, rows=self._rows, temperature=self._temperature)
        rounding = rounding_of(self._precision)
        return measure_logprobs(self.reference, results, {"logprobs": given}, rounding)[0]

    def logits(self) -> Finding:
        finding = in_nats(self._measured, self._precision)
        ratios = (self._measured.exact - self._measured.step.values).exp()
        low, high = (f"{float(own):.3g}" for own in torch.aminmax(ratios))
        note = f"importance ratios, reference over candidate, lie between {low} and {high}"
        advice = f"if the sampler divided its logits, store the divisor as {_TEMPERATURE}"
        finding = dataclasses.replace(
            finding, notes=(note,), advice=(*finding.advice, *[advice] * (not finding.passed))
        )
        what = f"{count(len(ratios), 'sampled token')} in {count(len(self._rows), 'row')}"
        return finding.covering(Coverage(checked=(what,)))

    def scores(self) -> Iterator[Scores]:
        return iter(())

    def measures(self) -> Measures:
        exact, noise, given = self._measured.exact, self._measured.noise, self._measured.step.values
        damage = Damage(
            output="the sampled log-probabilities",
            error=relative_error(given, exact),
            expected_error=sizes.relative(noise, exact),
            kl=_estimated_kl(exact - given),
            # The noise has no sign.
            expected_kl=_estimated_kl(torch.cat([noise, -noise])),
            log_ratio=rms(exact - given),
            expected_log_ratio=rms(noise),
        )
        tokenizer, passages = self.reference.tokenizer, []
        gaps = (given - exact).split([int((~own.isnan()).sum()) for _, own in self._rows])
        for (prompt, values), own in zip(self._rows[:PASSAGES_SHOWN], gaps, strict=False):
            if tokenizer:
                spread = values.masked_scatter(~values.isnan(), own)
                passages.append(passage(prompt, len(prompt.ids) - len(values), spread, tokenizer))
        return Measures(damage, None, 0, tuple(passages))


def _sampled(
    module: Any, *, rows: list[tuple[Prompt, Tensor]], temperature: float
) -> dict[str, Tensor]:
    found = []
    for prompt, given in rows:
        logits = running.full_pass(module, torch.tensor([prompt.ids[:-1]]), kept=len(given))[0]
        logprobs = (logits.float() / temperature).log_softmax(-1).cpu()
        sampled = torch.tensor(prompt.ids[-len(given) :])
        found.append(logprobs.gather(1, sampled[:, None])[~given.isnan(), 0])
    return {"logprobs": torch.cat(found)}


def _estimated_kl(log_ratios: Tensor) -> float:
    """The estimator from samples that is never negative, known as k3."""
    return float((log_ratios.expm1() - log_ratios).mean())


def _rows(dump: Dump, tensors: dict[str, Tensor]) -> Iterator[tuple[Prompt, Tensor]]:
    """Each row without its padding, and the values for its last tokens."""
    if missing := [name for name in (_IDS, dump.output) if name not in tensors]:
        raise Error(f"{dump.path} has no tensor {missing[0]!r}. It holds {some(tensors)}.")
    ids, given = (torch.atleast_2d(tensors[name]) for name in (_IDS, dump.output))
    mask = torch.atleast_2d(tensors.get(_MASK, torch.ones_like(ids))).bool()
    fits = ids.ndim == given.ndim == 2 and len(ids) == len(given) and mask.shape == ids.shape
    if not fits or ids.is_floating_point() or given.shape[1] > ids.shape[1]:
        raise Error(
            f"{dump.path} must hold {_IDS} as integers of shape [rows, tokens], and {dump.output} "
            "with one value for each of the last tokens. For whole logits use compare."
        )
    padding = ids.shape[1] - given.shape[1], 0
    given = torch.nn.functional.pad(given.double(), padding, value=torch.nan)
    for index, (row, values, real) in enumerate(zip(ids, given, mask, strict=True)):
        # Nothing comes before the first token, so nothing predicts it.
        if len(scored := (~values[real][1:].isnan()).nonzero()):
            own = values[real][1 + int(scored[0]) :]
            yield Prompt(f"row {index}", row[real].tolist(), len(own)), own
