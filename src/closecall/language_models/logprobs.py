"""The checks for a server, which shows only its likeliest tokens and their log-probabilities."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from closecall.checkpoints.findings import of_coverage
from closecall.judge.comparison import Options
from closecall.judge.steps.measuring import Measured
from closecall.language_models import prompts, running, tokenizers
from closecall.language_models.checks import Checks, is_fault
from closecall.language_models.expected import (
    DEFAULT_PRECISION,
    control_logits,
    in_nats,
    measure_logprobs,
    rounding_of,
)
from closecall.language_models.loading import Model
from closecall.language_models.measures import Scores
from closecall.language_models.prompts import Prompt
from closecall.language_models.server import Refused, Server, Step
from closecall.language_models.weights import drawn_at_random
from closecall.types.coverage import Coverage, Gap
from closecall.types.errors import Error, SideError
from closecall.types.finding import Finding, rank
from closecall.types.precision import FLOAT16, Precision, precision_of
from closecall.types.steps import Rounding
from closecall.types.wording import count

# A server scores only what it generates, so each prompt is also sent cut off at these shares.
_CUTS = (1.0, 0.4)
# GGUF's formats spend about this much per weight on their scales.
_BITS_FOR_SCALES = 0.5


class _Reply(NamedTuple):
    # With the generated tokens.
    prompt: Prompt
    # For each of those: the log-probabilities that the server gave, by token.
    tops: list[dict[int, float]]

    @property
    def ids(self) -> Tensor:
        """What the server has read."""
        return torch.tensor([self.prompt.ids[:-1]])

    @property
    def places(self) -> tuple[list[int], list[int]]:
        rows = [row for row, top in enumerate(self.tops) for _ in top]
        return rows, [token for top in self.tops for token in top]

    @property
    def values(self) -> Tensor:
        return torch.tensor([v for top in self.tops for v in top.values()], dtype=torch.float64)

    def first_step(self) -> "_Reply":
        title, ids, generated = self.prompt
        return _Reply(Prompt(title, ids[: len(ids) - generated + 1], 1), self.tops[:1])


class ServerChecks(Checks):
    def __init__(self, reference: Model, server: Server, texts: Sequence[str], options: Options):
        super().__init__(reference, texts, options)
        if not reference.is_causal:
            raise Error("A server is judged by the text that it generates. Give a causal model.")
        self._server, self._precision = server, options.precision or _precision_of(server)
        # llama.cpp computes with quantised weights in float16 or better.
        arithmetic = FLOAT16 if server.bits_per_weight else DEFAULT_PRECISION
        self._rounding = rounding_of(self._precision, arithmetic)
        # No server says which half precision it has.
        self._is_guessed = not options.precision and self._precision == DEFAULT_PRECISION
        self.coverage |= drawn_at_random(reference)
        # The largest number of log-probabilities that the server has given for one step.
        self._most = 0

    def tokenizer(self) -> Finding | None:
        own, encode = self.shared_tokenizer, self._server.tokenize
        return _if_shown("tokenizer", lambda: tokenizers.compare_encoding(own, encode, self.texts))

    def chat_template(self) -> Finding | None:
        own, render = self.shared_tokenizer, self._server.chat_tokens
        return _if_shown("chat template", lambda: tokenizers.compare_chats(own, render))

    def logits(self) -> Finding:
        """The first token comes from the prompt's own pass, and the others from the cache."""
        measured = self._measured(self._alone)
        if self._is_guessed and measured and all(map(_fits_float16, measured)):
            finer = self._measured(self._alone, Rounding(FLOAT16))
            if not any(own.failed for own in finer):
                measured, self._precision, self._rounding = finer, FLOAT16, Rounding(FLOAT16)
        finding = self._concluded(self._alone, measured)
        if is_fault(finding) and self._judged([own.first_step() for own in self._alone]).passed:
            note = "each first token alone would pass, so look at decoding with the cache"
            finding = dataclasses.replace(finding, notes=(note, *finding.notes))
        scope = f"Only the server's top {self._most} log-probabilities, held to {self._precision}."
        return finding.covering(Coverage(scope=(scope,)))

    def batch(self) -> Finding:
        rows = self._cut_prompts[: len(_CUTS)]
        finding = self._judged(self._replies(rows))
        coverage = dataclasses.replace(finding.coverage, checked=(f"{len(rows)} prompts at once",))
        return dataclasses.replace(finding, coverage=coverage)

    def scores(self) -> Iterator[Scores]:
        for reply in self._alone:
            ids, kept = reply.ids, len(reply.tops)
            with running.plainly(self.reference.role):
                plain = running.full_pass(self.reference.module, ids, kept=kept)[0].cpu()
            control = control_logits(self.reference, ids, self._rounding, kept)
            exact, control = (own.double().log_softmax(-1) for own in (plain, control))
            served, given = torch.zeros_like(exact), torch.zeros_like(exact, dtype=torch.bool)
            served[reply.places], given[reply.places] = reply.values, True
            yield Scores(reply.prompt, exact, _filled(served, given, exact), control, given)

    @cached_property
    def _cut_prompts(self) -> list[Prompt]:
        return [
            Prompt(
                title if cut == 1 else f"the start of {title}", ids[: max(int(len(ids) * cut), 1)]
            )
            for title, ids, _ in self.given_prompts
            for cut in _CUTS
        ]

    @cached_property
    def _alone(self) -> list[_Reply]:
        replies = [reply for prompt in self._cut_prompts for reply in self._replies([prompt])]
        for prompt in self.long_prompts:
            try:
                replies += self._replies([prompt])
            except Refused as refusal:
                what = f"the server refused {prompt.title}: {refusal.reason}"
                self.coverage |= Coverage(gaps=(Gap(what, "start it with a longer context"),))
        return replies

    def _judged(self, replies: list[_Reply]) -> Finding:
        return self._concluded(replies, self._measured(replies))

    def _measured(self, replies: list[_Reply], rounding: Rounding | None = None) -> list[Measured]:
        """Each reply by itself, so that a fault on the long prompt is not averaged away."""
        given = {f"reply{number}": reply.values for number, reply in enumerate(replies)}
        results, rounding = partial(_top_logprobs, replies=replies), rounding or self._rounding
        return measure_logprobs(self.reference, results, given, rounding) if replies else []

    def _concluded(self, replies: list[_Reply], measured: list[Measured]) -> Finding:
        if not replies:
            gap = Gap("the server returned no log-probabilities", "give a prompt that it continues")
            return of_coverage(Coverage(gaps=(gap,)))
        findings = [in_nats(own, self._precision) for own in measured]
        worst = max(findings, key=lambda finding: (rank(finding), finding.detection_limit or 0.0))
        steps = sum(len(reply.tops) for reply in replies)
        what = f"{count(steps, 'generated token')}, with the server's cache"
        return worst.covering(Coverage(checked=(what,)))

    def _replies(self, sent: list[Prompt]) -> list[_Reply]:
        answers = self._server.generate([prompt.ids for prompt in sent], prompts.GENERATED)
        replies = (self._reply(*pair) for pair in zip(sent, answers, strict=True))
        found = [reply for reply in replies if reply]
        if found and len(found) < len(sent):
            self.coverage |= Coverage(skipped=("a prompt of the batch, which got an empty reply",))
        return found

    def _reply(self, prompt: Prompt, steps: list[Step]) -> _Reply | None:
        """The reference reads the server's tokens, so every step has the same text before it."""
        size = self.reference.module.get_input_embeddings().weight.shape[0]
        tokens, tops = [], []
        for step in steps:
            top = {self._id(token): value for token, value in step.top.items()}
            if (token := self._id(step.token)) is None or token not in top:
                break
            if any(own is not None and not 0 <= own < size for own in top):
                raise SideError(
                    f"The server has tokens beyond the reference's {size:,}. Check the URL."
                )
            self._most = max(self._most, len(top))
            tokens.append(token)
            tops.append({own: value for own, value in top.items() if own is not None})
        if not tokens:
            return None
        return _Reply(Prompt(prompt.title, prompt.ids + tokens, len(tokens)), tops)

    def _id(self, token: int | str) -> int | None:
        return token if isinstance(token, int) else self._ids_by_text.get(token)

    @cached_property
    def _ids_by_text(self) -> dict[str, int]:
        """SGLang names tokens by their text, which several may share."""
        tokenizer = self.shared_tokenizer
        texts = tokenizer.batch_decode([[number] for number in range(len(tokenizer))])
        counts = Counter(texts)
        return {text: number for number, text in enumerate(texts) if counts[text] == 1}


def _precision_of(server: Server) -> Precision:
    bits = (server.bits_per_weight or math.inf) - _BITS_FOR_SCALES
    # A file that is mostly in eight bits keeps some tensors in floats.
    if not 1 < bits < 12:
        return DEFAULT_PRECISION
    return precision_of(f"int{min(max(int(bits), 2), 8)}")


def _fits_float16(measured: Measured) -> bool:
    """It was held to the default precision, and is so close that the finer one is worth a try."""
    return measured.excess < FLOAT16.roundoff / DEFAULT_PRECISION.roundoff


def _top_logprobs(module: Any, *, replies: list[_Reply]) -> dict[str, Tensor]:
    found = {}
    for number, reply in enumerate(replies):
        logits = running.full_pass(module, reply.ids, kept=len(reply.tops))[0]
        found[f"reply{number}"] = logits.float().log_softmax(-1).cpu()[reply.places]
    return found


def _filled(logprobs: Tensor, given: Tensor, exact: Tensor) -> Tensor:
    """The probability that is left is shared as the reference shares it, which adds no KL."""
    left = (1 - logprobs.exp().where(given, 0).sum(-1, keepdim=True)).clamp(min=1e-12)
    rest = exact.masked_fill(given, -torch.inf).log_softmax(-1) + left.log()
    # No token that was left out may become the likeliest.
    most = logprobs.where(given, -torch.inf).amax(-1, keepdim=True)
    return logprobs.where(given, torch.minimum(rest, most - 1e-6))


def _if_shown(what: str, check: Callable[[], Finding | None]) -> Finding | None:
    try:
        return check()
    except Refused as refusal:
        gap = Gap(f"the server does not show its {what} ({refusal.status})", "enable its /tokenize")
        return of_coverage(Coverage(gaps=(gap,)))
