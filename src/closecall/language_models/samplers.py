"""The check for a `Dump` of what a sampler drew, and of the log-probabilities that it gave them."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from closecall.backends.dump import Dump, read_dump
from closecall.judge.comparison import Options
from closecall.judge.damage import relative_error
from closecall.language_models import running
from closecall.language_models.checks import Checks
from closecall.language_models.control import control_logits
from closecall.language_models.loading import Model
from closecall.language_models.measures import PASSAGES_SHOWN, Measures, Scores, passage
from closecall.language_models.picked import DEFAULT_PRECISION, Picked, judge_picked, rms
from closecall.language_models.prompts import Prompt
from closecall.language_models.weights import drawn_at_random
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
    def _picked(self) -> list[Picked]:
        """For each row, with NaN where the sampler gave nothing."""
        found = []
        for prompt, given in self._rows:
            ids, sampled = torch.tensor([prompt.ids[:-1]]), torch.tensor(prompt.ids[-len(given) :])
            with running.plainly(self.reference.role):
                exact = running.full_pass(self.reference.module, ids, kept=len(given))[0].cpu()
                control = control_logits(self.reference, ids, self._precision, len(given))
                old, expected = (
                    (own.double() / self._temperature)
                    .log_softmax(-1)
                    .gather(1, sampled[:, None])[:, 0]
                    for own in (exact, control)
                )
            found.append(Picked(old, given.double(), expected))
        return found

    @cached_property
    def _all(self) -> Picked:
        joined = Picked(*map(torch.cat, zip(*self._picked, strict=True)))
        return Picked(*(own[~joined.candidate.isnan()] for own in joined))

    def logits(self) -> Finding:
        finding = judge_picked(self._all, self._precision)
        ratios = (self._all.reference - self._all.candidate).exp()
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
        exact, given, control = self._all
        damage = Damage(
            output="the sampled log-probabilities",
            error=relative_error(given, exact),
            expected_error=relative_error(control, exact),
            kl=_estimated_kl(exact - given),
            expected_kl=_estimated_kl(exact - control),
            log_ratio=rms(exact - given),
            expected_log_ratio=rms(exact - control),
        )
        tokenizer = self.reference.tokenizer
        passages = (
            passage(
                prompt,
                len(prompt.ids) - len(own.reference),
                own.candidate - own.reference,
                tokenizer,
            )
            for prompt, own in zip(self.given_prompts[:PASSAGES_SHOWN], self._picked, strict=False)
        )
        return Measures(damage, None, 0, tuple(passages) if tokenizer else ())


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
