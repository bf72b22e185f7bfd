"""What the field reads: KL divergence, top-1 agreement, and the first token that differs."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from closecall.judge.damage import measure_damage
from closecall.judge.generation import fork_of
from closecall.language_models.prompts import Prompt
from closecall.types.finding import Damage, Finding, Fork
from closecall.types.pictures import Passage, Token

# The noise of a margin is measured among so many of the likeliest tokens.
_RIVALS = 8
# More passages than this make a page that nobody scrolls through.
PASSAGES_SHOWN = 8
# Enough tokens before a token to spell it right: a character has at most four bytes.
_CONTEXT = 6
# Of the tokens before the first that was scored.
_UNSCORED_SHOWN = 128


class Scores(NamedTuple):
    """Logits as [positions, vocabulary]. The last row is that of the prompt's last token."""

    prompt: Prompt
    reference: Tensor
    candidate: Tensor
    control: Tensor | None
    # For a server: the entries that it gave. Its rows end a token earlier, as it does not read the
    # last token that it writes.
    given: Tensor | None = None

    @property
    def first(self) -> int:
        """The position of the token that the first row predicts."""
        return len(self.prompt.ids) - len(self.reference) + (self.given is None)


@dataclass(frozen=True)
class Measures:
    damage: Damage | None
    fork: Fork | None
    generated: int
    passages: tuple[Passage, ...]

    def added_to(self, finding: Finding, *, as_text: bool) -> Finding:
        pictures = dataclasses.replace(finding.pictures, passages=self.passages)
        finding = dataclasses.replace(finding, pictures=pictures, prediction=None)
        if not as_text:
            return finding
        same = f"all {self.generated:,} generated tokens are the same" if self.generated else None
        fork = self.fork
        if fork and not finding.passed and not self.damage:
            # Without a control the noise was measured between the sides, and holds the fault.
            fork = dataclasses.replace(fork, noise=None, near_tie=None)
        damage = finding.damage or self.damage
        return dataclasses.replace(
            finding,
            damage=damage if damage and damage.error else None,
            fork=fork,
            prediction=same if finding.passed and not fork else None,
        )


def measured(every: Iterable[Scores], tokenizer: Any) -> Measures | None:
    damages, passages, fork, generated = [], [], None, 0
    for scores in every:
        if scores.reference.shape != scores.candidate.shape:
            return None
        if scores.control is not None:
            damages.append((_damage(scores, scores.control), len(scores.reference)))
        fork = fork or _fork(scores, tokenizer)
        generated += scores.prompt.generated
        ids = torch.tensor(scores.prompt.ids[scores.first :])[:, None]
        old, new = (own[: len(ids)].double().log_softmax(-1).gather(1, ids) for own in scores[1:3])
        passages.append(passage(scores.prompt, scores.first, (new - old)[:, 0], tokenizer))
    shown = tuple(passages[:PASSAGES_SHOWN])
    return Measures(mean_damage(damages), fork, generated, shown) if shown else None


def _damage(scores: Scores, control: Tensor) -> Damage:
    damage = measure_damage("logits", scores.reference[None], scores.candidate[None], control[None])
    if scores.given is None:
        return damage
    given = (own[scores.given] for own in (scores.reference, scores.candidate, control))
    top = measure_damage("the top log-probabilities", *given)
    return dataclasses.replace(
        damage, output=top.output, error=top.error, expected_error=top.expected_error
    )


def mean_damage(weighted: Sequence[tuple[Damage, int]]) -> Damage | None:
    if not weighted:
        return None
    total = sum(weight for _, weight in weighted)
    means: dict[str, Any] = {
        name: sum(getattr(damage, name) * weight for damage, weight in weighted) / total
        for name, value in vars(weighted[0][0]).items()
        if isinstance(value, float)
    }
    return dataclasses.replace(weighted[0][0], **means)


def _fork(scores: Scores, tokenizer: Any) -> Fork | None:
    """Up to the first step where the likeliest tokens differ, both sides write the same text."""
    prompt = scores.prompt
    start = len(prompt.ids) - prompt.generated - scores.first
    steps = slice(start, start + prompt.generated)
    old, new = (own[steps].argmax(-1) for own in (scores.reference, scores.candidate))
    if not len(unequal := (old != new).nonzero()):
        return None
    step = int(unequal[0])
    tokens, row = (int(old[step]), int(new[step])), scores.reference[start + step].double()
    noisy = scores.candidate if scores.control is None else scores.control
    rivals = scores.reference.topk(min(_RIVALS, len(row))).indices
    errors = (noisy.double() - scores.reference.double()).gather(1, rivals).var(-1)
    # A margin is the difference of two scores. Some positions are far noisier than the rest.
    noise = math.sqrt(2 * max(float(errors.mean()), float(errors[start + step])))
    fork = fork_of(step, tokens, float(row[tokens[0]] - row[tokens[1]]), noise)
    old_text, new_text = (tokenizer.decode([token]) for token in tokens)
    # Parts of a character all look alike, and are shown by their ids.
    texts = None if old_text == new_text else (old_text, new_text)
    return dataclasses.replace(fork, texts=texts, within=prompt.title)


def passage(prompt: Prompt, first: int, gaps: Tensor, tokenizer: Any) -> Passage:
    """`gaps` are those of the log-probabilities of the tokens from position `first` on."""
    ids, tokens, done = prompt.ids, [], max(first - _UNSCORED_SHOWN, 0)
    by_position = dict(enumerate(gaps.tolist(), first))
    for position in range(done, len(ids)):
        start = max(done - _CONTEXT, 0)
        before, after = (tokenizer.decode(ids[start:end]) for end in (done, position + 1))
        # A character may take several tokens. It is shown with the last of them.
        unfinished = after.endswith("\ufffd") and position - done < _CONTEXT
        done = done if unfinished else position + 1
        text = "" if unfinished else after[len(before) :]
        generated = position >= len(ids) - prompt.generated
        tokens.append(Token(text, by_position.get(position), generated))
    return Passage(prompt.title, tuple(tokens))
