"""The built-in texts, and the token sequences that both sides are given."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from closecall.language_models import running
from closecall.language_models.loading import Model
from closecall.types.errors import Error

# Prose, numbers, code and another language. It stops where several words could follow.
PASSAGE = (
    "The ferry left at 7:45 with 212 passengers, and reached the island before the fog did.\n"
    "def fare(age):\n    return 0 if age < 6 else 12.5\n"
    "Le retour est prévu pour demain. On the way back, the captain told us a story about"
)
# What tokenizers get wrong: digits, runs of whitespace, other scripts, and Unicode forms.
TOKENIZER_TEXTS = (
    "Hello, world! It's well-known that they'll say \"DON'T\".",
    "In 1987 it cost 1234567.89, or 3/4 of 10,000 (0x1F, 2e-5).",
    " one  two   three\tfour\n\nfive \r\n        six ",
    "Привет, мир. 你好\uff0c世界。こんにちは。안녕하세요. مرحبا بالعالم. नमस्ते दुनिया",
    "Caf\u00e9, cafe\u0301, \ufb01n, x\u00b2, no\u00a0break, \U0001f642\U0001f44d\U0001f3fd",
    "for (i=0; i<n; ++i) { a[i] += b_c->d; } // https://example.com/a?b=c",
)
_QUESTION = {"role": "user", "content": "How long is the crossing?"}
CONVERSATIONS = (
    [_QUESTION],
    [{"role": "system", "content": "Answer in one line."}, _QUESTION],
    [
        _QUESTION,
        {"role": "assistant", "content": "About 50 minutes."},
        {"role": "user", "content": " And in winter?\n"},
    ],
)

GENERATED = 24
# The long prompt goes this far past its threshold, so that whole rows of scores depend on it.
_PAST_THRESHOLD = 32
# Weights times tokens, and attention scores in one layer. Within these a float64 run takes about
# a minute of one core, and a few gigabytes.
_MOST_PRODUCTS, _MOST_SCORES = 6e11, 2e8


class Prompt(NamedTuple):
    title: str
    ids: list[int]
    # How many of the last ids were generated.
    generated: int = 0


class Threshold(NamedTuple):
    """A length past which a model computes in another way."""

    length: int
    name: str


def checked_prompts(prompts: object) -> tuple[str, ...]:
    if prompts is None:
        return (PASSAGE,)
    texts = (prompts,) if isinstance(prompts, str) else prompts
    if not (isinstance(texts, Sequence) and texts and all(t and isinstance(t, str) for t in texts)):
        raise Error("A prompt is empty, or no text. Give one or more texts, or leave prompts out.")
    return tuple(texts)


def encoded(model: Model, tokenizer: Any, texts: Sequence[str]) -> list[Prompt]:
    room = context_length(model) - GENERATED * model.is_causal
    prompts = []
    for number, text in enumerate(texts, 1):
        ids, title = tokenizer.encode(text), f"prompt {number}"
        if text is PASSAGE:
            ids, title = ids[: max(room, 1)], "the built-in prompt"
        elif not 0 < len(ids) <= room:
            raise Error(f"Prompt {number} has {len(ids):,} tokens. Give it from 1 to {room:,}.")
        prompts.append(Prompt(title, ids))
    return prompts


def continued(model: Model, prompt: Prompt) -> Prompt:
    """With the model's greedy continuation. Both sides are fed that, whatever they would pick."""
    if not model.is_causal:
        return prompt
    with running.plainly(model.role):
        tokens = running.greedy(model.module, prompt.ids, GENERATED)
    return Prompt(prompt.title, prompt.ids + tokens, len(tokens))


def context_length(model: Model) -> int:
    # Encoders such as RoBERTa keep two positions for themselves.
    return int(getattr(model.config, "max_position_embeddings", None) or 2**31) - 2


def thresholds(model: Model) -> Iterator[Threshold]:
    settings = model.config.to_dict()
    for name in ("sliding_window", "attention_chunk_size", "window_size", "local_attention"):
        length = settings.get(name)
        used = settings.get("use_sliding_window", True)
        if used and isinstance(length, int) and 0 < length < context_length(model):
            yield Threshold(length, name)
    for rotary in (settings, *_rotary(model)):
        if isinstance(length := rotary.get("original_max_position_embeddings"), int):
            yield from [Threshold(length, "rotary scaling")] * (length < context_length(model))
        if rotary.get("rope_type") == "dynamic":
            yield Threshold(settings["max_position_embeddings"], "dynamic rotary scaling")


def rescales_with_length(model: Model) -> bool:
    """Then cached keys keep older frequencies than a full pass gives them, by design."""
    return any(rotary.get("rope_type") in ("dynamic", "longrope") for rotary in _rotary(model))


def _rotary(model: Model) -> list[dict[str, Any]]:
    """One set of parameters, or one for each kind of layer."""
    found = getattr(model.config, "rope_parameters", None) or {}
    return [found, *(own for own in found.values() if isinstance(own, dict))]


def long_prompt(
    model: Model, tokenizer: Any, wanted: set[Threshold], most: float
) -> tuple[Prompt | None, list[Threshold]]:
    """A prompt that passes every threshold that is affordable, and the ones that it does not."""
    weights = sum(weight.numel() for weight in model.module.parameters())
    heads = getattr(model.config, "num_attention_heads", 1)
    affordable = min(most, _MOST_PRODUCTS / weights, (_MOST_SCORES / heads) ** 0.5)
    missed = sorted(threshold for threshold in wanted if threshold.length > affordable)
    if not (reached := wanted.difference(missed)):
        return None, missed
    last = max(reached)
    length = last.length + _PAST_THRESHOLD
    if last.length < context_length(model):
        length = min(length, context_length(model))
    # Numbered, since in a text that repeats, the far tokens add nothing to the near ones.
    lines = (f"\nDay {day * 37 % 1009}: {PASSAGE[day * 13 % 150 :]}" for day in itertools.count(1))
    ids = tokenizer.encode(PASSAGE)
    while len(ids) < length:
        ids += tokenizer.encode(next(lines), add_special_tokens=False)
    title = f"the long prompt ({length:,} tokens, past {last.name} at {last.length:,})"
    return Prompt(title, ids[:length]), missed
