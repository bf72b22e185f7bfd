"""The ways to run a model on tokens. Each is a function that the judge can take as a side."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from closecall.types.errors import Error, SideError

# Rows of logits that are kept of one prompt: its last ones, which depend on all before them.
KEPT = 256
# Tokens that are enough to check padding, and a cache that has no window to slide.
SHORT = 16
# A question answerer's results have one number for each token.
_SPAN_ENDS = ("start_logits", "end_logits")
# Whatever the model's own generation settings say, take exactly the steps that are asked for.
_STEP_BY_STEP = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "eos_token_id": None,
    "stop_strings": None,
    "max_time": None,
    "pad_token_id": 0,
    "use_cache": True,
    "disable_compile": True,
    "return_dict_in_generate": True,
}


@contextlib.contextmanager
def plainly(role: str) -> Iterator[None]:
    """For a run outside the judge."""
    try:
        with torch.no_grad():
            yield
    except Error:
        raise
    except Exception as error:
        raise SideError(f"The {role} raised: {type(error).__name__}: {error}") from error


def main_result(result: Any) -> Tensor:
    while not isinstance(result, Tensor):
        result = next(iter(result.values())) if isinstance(result, Mapping) else result[0]
    return result


def full_pass(module: Any, ids: Tensor, *, kept: int = KEPT, **inputs: Tensor) -> Tensor:
    """A causal model's logits. `ids` is [batch, tokens]."""
    options: dict[str, Any] = {name: tensor.to(module.device) for name, tensor in inputs.items()}
    if "logits_to_keep" in inspect.signature(type(module).forward).parameters:
        options["logits_to_keep"] = kept
    result = module(input_ids=ids.to(module.device), use_cache=False, **options)
    return main_result(result)[:, -kept:]


def encoded(module: Any, ids: Tensor, **inputs: Tensor) -> dict[str, Tensor]:
    """Every result of an encoder, such as its hidden state and its pooler's output."""
    moved = {name: tensor.to(module.device) for name, tensor in inputs.items()}
    result = module(input_ids=ids.to(module.device), return_dict=True, **moved)
    return {name: own for name, own in result.items() if isinstance(own, Tensor)}


def logits(module: Any, ids: Tensor, **inputs: Tensor) -> dict[str, Tensor]:
    if module.can_generate():
        return {"logits": full_pass(module, ids, kept=KEPT, **inputs)}
    return encoded(module, ids, **inputs)


def segments(configs: Iterable[Any], ids: Tensor) -> dict[str, Tensor]:
    """For encoders that take a pair of texts, the second half of the tokens is the second text."""
    if not all((getattr(config, "type_vocab_size", None) or 0) > 1 for config in configs):
        return {}
    second = torch.arange(ids.shape[1]) >= ids.shape[1] / 2
    return {"token_type_ids": second.long().repeat(len(ids), 1)}


def padded(rows: Sequence[Sequence[int]], filler: int, *, left: bool) -> tuple[Tensor, Tensor]:
    """The ids and the attention mask."""
    width = max(map(len, rows))
    ids, mask = torch.full((len(rows), width), filler), torch.zeros(len(rows), width).long()
    for index, row in enumerate(rows):
        own = slice(width - len(row), None) if left else slice(len(row))
        ids[index, own], mask[index, own] = torch.tensor(row), 1
    return ids, mask


def greedy(module: Any, ids: list[int], steps: int) -> list[int]:
    prompt = torch.tensor([ids], device=module.device)
    made = module.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=steps,
        **_STEP_BY_STEP,
    )
    return list(made.sequences[0, len(ids) :].tolist())


def decoded(module: Any, ids: Tensor, mask: Tensor, *, steps: int) -> dict[str, Tensor]:
    """The last `steps` rows of logits, from the model's own `generate`, which is fed `ids`."""
    ids, mask = ids.to(module.device), mask.to(module.device)
    start = ids.shape[1] - steps + 1

    def next_of_ids(so_far: Tensor, scores: Tensor) -> Tensor:
        wanted = ids[:, min(so_far.shape[1], ids.shape[1] - 1), None]
        return torch.zeros_like(scores).scatter(1, wanted, 1.0)

    made = module.generate(
        input_ids=ids[:, :start],
        attention_mask=mask[:, :start],
        max_new_tokens=steps,
        logits_processor=[next_of_ids],
        output_logits=True,
        **_STEP_BY_STEP,
    )
    return {"logits": torch.stack(made.logits, 1)}


def one_by_one(module: Any, ids: Tensor, mask: Tensor, *, steps: int) -> dict[str, Tensor]:
    """What `decoded` should give: a full pass over each row alone, without its padding."""
    rows = [full_pass(module, row[None], kept=steps) for row in unpadded(ids, mask)]
    # `generate` hands its logits out in float32.
    return {"logits": torch.cat(rows).float()}


def unpadded(ids: Tensor, mask: Tensor) -> list[Tensor]:
    return [row[own.bool()] for row, own in zip(ids, mask, strict=True)]


def real_positions(results: Mapping[str, Tensor], mask: Tensor) -> dict[str, Tensor]:
    """Without the padding, in the results that have an entry for each token."""
    return {
        name: own[mask.to(own.device).bool()] if own.ndim == 3 or name in _SPAN_ENDS else own
        for name, own in results.items()
    }


def encoded_together(module: Any, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
    return real_positions(encoded(module, ids, attention_mask=mask), mask)


def encoded_one_by_one(module: Any, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
    rows = (row[None] for row in unpadded(ids, mask))
    alone = [real_positions(encoded(module, row), torch.ones_like(row)) for row in rows]
    return {name: torch.cat([own[name] for own in alone]) for name in alone[0]}
