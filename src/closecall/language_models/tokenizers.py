"""Whether two sides turn the same text, and the same conversation, into the same tokens."""

from collections.abc import Callable, Sequence
from typing import Any

from closecall.language_models.checks import agreed
from closecall.language_models.prompts import CONVERSATIONS, TOKENIZER_TEXTS
from closecall.types.finding import Finding, Verdict
from closecall.types.wording import count

Messages = list[dict[str, str]]

# Tokens and letters shown from where the sides part.
_TOKENS_SHOWN, _LETTERS_SHOWN = 4, 40
# Some vocabularies reserve thousands of special tokens.
_SPECIAL_TOKENS = 32


def test_texts(tokenizer: Any, prompts: Sequence[str]) -> list[str]:
    added = [str(token) for token in tokenizer.added_tokens_decoder.values() if token.special]
    special = "".join(f"a{token}b {token} c\n" for token in added[:_SPECIAL_TOKENS])
    return [*TOKENIZER_TEXTS, *filter(None, [special]), *prompts]


def compare_encoding(
    tokenizer: Any, encode: Callable[[str], list[int]], prompts: Sequence[str]
) -> Finding:
    """`tokenizer` is the reference's, and `encode` is the candidate's way to make tokens."""
    texts = test_texts(tokenizer, prompts)
    for text in texts:
        if (wanted := tokenizer.encode(text)) != (got := encode(text)):
            return _different(_framing(tokenizer, wanted, got) or _split(tokenizer, wanted, got))
    return agreed(f"{count(len(texts), 'text')}, with digits, spaces, scripts and special tokens")


def chat_text(tokenizer: Any, messages: Messages, template: str | None = None) -> str | None:
    """None if there is no template, or if it refuses this conversation."""
    try:
        return str(
            tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=True
            )
        )
    except Exception:
        # A template is a program, and raises what it likes for a role that it does not know.
        return None


def chat_tokens(tokenizer: Any, messages: Messages) -> list[int] | None:
    text = chat_text(tokenizer, messages)
    return None if text is None else list(tokenizer.encode(text, add_special_tokens=False))


def compare_chats(tokenizer: Any, render: Callable[[Messages], list[int] | None]) -> Finding | None:
    compared = 0
    for messages in CONVERSATIONS:
        if (wanted := chat_tokens(tokenizer, messages)) is None:
            continue
        roles = ", ".join(message["role"] for message in messages)
        if (got := render(messages)) is None:
            return _different(f"the candidate has no chat template for these turns: {roles}")
        if got != wanted:
            cause = _framing(tokenizer, wanted, got) or _reworded(tokenizer, wanted, got)
            return _different(f"{cause} (turns: {roles})")
        compared += 1
    return agreed(count(compared, "conversation")) if compared else None


def _different(cause: str) -> Finding:
    return Finding(verdict=Verdict.DIFFERENT, summary="", cause=cause)


def _framing(tokenizer: Any, wanted: list[int], got: list[int]) -> str | None:
    """One side has one more token at the start or at the end."""
    for role, longer, shorter in (("candidate", got, wanted), ("reference", wanted, got)):
        for end, at, rest in (("first", 0, longer[1:]), ("last", -1, longer[:-1])):
            if rest and rest == shorter:
                token = _shown(tokenizer, [longer[at]])
                if shorter[at] == longer[at]:
                    return f"the {role} doubles the {end} token, {token}"
                return f"only the {role} adds {token} as the {end} token"
    return None


def _first_unequal(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (old, new) in pairs if old != new), min(len(first), len(second)))


def _split(tokenizer: Any, wanted: list[int], got: list[int]) -> str:
    at = _first_unequal(wanted, got)
    old, new = (_shown(tokenizer, ids[at : at + _TOKENS_SHOWN]) for ids in (wanted, got))
    before = tokenizer.decode(wanted[:at])[-_LETTERS_SHOWN:]
    where = f"after {before!r}" if before else "at the start"
    return f"{where} the reference has the tokens {old}, and the candidate {new}"


def _reworded(tokenizer: Any, wanted: list[int], got: list[int]) -> str:
    old, new = (tokenizer.decode([n for n in ids if n < len(tokenizer)]) for ids in (wanted, got))
    if old == new:
        return _split(tokenizer, wanted, got)
    at = _first_unequal(old, new)
    before, rest = old[:at][-_LETTERS_SHOWN:], slice(at, at + _LETTERS_SHOWN)
    where = f"after {before!r}" if before else "at the start"
    told = f"the reference's chat template writes {old[rest]!r}, and the candidate's {new[rest]!r}"
    return f"{where} {told}"


def _shown(tokenizer: Any, ids: list[int]) -> str:
    """As the reference's vocabulary spells them."""
    names = (f"{tokenizer.decode([n])!r} ({n})" if n < len(tokenizer) else f"({n})" for n in ids)
    return " ".join(names) or "nothing"
