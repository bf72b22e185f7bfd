"""Why a padded batch differs from single prompts. Each cause is tried as an experiment."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from closecall.judge.damage import relative_error
from closecall.language_models import running
from closecall.language_models.loading import Model
from closecall.types.finding import Finding

# An experiment explains a gap if it leaves less than this share of it.
_LEFT_OVER = 0.25

Batched = Callable[[Tensor, Tensor], dict[str, Tensor]]


def unequal_rows(ids: list[int], least: int) -> list[list[int]]:
    """Two prompts, of which the second needs padding."""
    ids = ids * -(-2 * least // len(ids))
    return [ids, ids[len(ids) // 2 :]]


def filler(model: Model) -> int:
    """Encoders such as RoBERTa find the padding by its id."""
    return max(getattr(model.config, "pad_token_id", None) or 0, 0)


def explained(
    finding: Finding, models: Sequence[Model], batched: Batched, ids: Tensor, mask: Tensor
) -> Finding:
    """`batched` is the faulty run. Its last row is the padded one."""
    cause = _cause(models, batched, ids, mask)
    return dataclasses.replace(finding, cause=cause, explanation=None) if cause else finding


def _cause(models: Sequence[Model], batched: Batched, ids: Tensor, mask: Tensor) -> str | None:
    with running.plainly("padded batch"):
        got = running.main_result(batched(ids, mask))
        refilled = running.main_result(batched(ids.where(mask.bool(), ids[0, -1]), mask))
        if relative_error(refilled, got) > 0:
            return "the padding is attended to: results change with the token that fills it"
        row = running.unpadded(ids, mask)[-1][None]
        shift, got = ids.shape[1] - row.shape[1], got[-1:]
        positions = torch.arange(row.shape[1])[None] + shift
        for model in (model for model in models if model.is_causal):
            alone, shifted = (
                running.full_pass(model.module, row, kept=got.shape[1], position_ids=own)
                for own in (positions - shift, positions)
            )
            if relative_error(got, shifted) < _LEFT_OVER * relative_error(got, alone):
                return (
                    f"positions count the padding: after {shift} tokens of left padding, a prompt "
                    f"starts at position {shift} and not at 0"
                )
    return None
