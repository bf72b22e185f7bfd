"""The fused attention kernels of GPUs, none of which has a float64 form."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from closecall.shadow.call import Call
from closecall.shadow.rules.table import InLayoutOf, rule

_KERNELS = (
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
)
# These kernels are used where all the scores do not fit in memory. This many take 256 MiB.
_SCORES_AT_ONCE = 2**25


class _Attention:
    """Operands are (batch, head, position, feature)."""

    def __init__(self, call: Call) -> None:
        if call["dropout_p"] or "q_descale" in call.plan.arguments:
            raise NotImplementedError("the kernel draws or quantises out of sight")
        self.query = call["query"]
        self.group = self.query.size(1) // call["key"].size(1)
        self.key = call["key"].repeat_interleave(self.group, 1)
        self.value = call["value"].repeat_interleave(self.group, 1)
        self.scale = self.query.size(-1) ** -0.5 if call["scale"] is None else call["scale"]
        self.shape = (*self.query.shape[:3], self.key.size(2))
        self._bias, self._causal = call["attn_bias"], call["is_causal"]
        # Flash attention lines the last query up with the last key; the others, the first.
        self._lead = self.shape[3] - self.shape[2] if "flash" in call.plan.family else 0

    def blocks(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some queries, their weights, and the logarithm of what those were divided by."""
        batch, heads, queries, keys = self.shape
        step = max(_SCORES_AT_ONCE // (batch * heads * keys), 1)
        positions = torch.arange(max(queries, keys), device=self.query.device)
        for start in range(0, queries, step):
            rows = slice(start, min(start + step, queries))
            scores = self.query[:, :, rows] @ self.key.mT * self.scale
            if self._bias is not None:
                scores += self._bias.expand(self.shape)[:, :, rows]
            if self._causal:
                future = positions[:keys] > positions[rows, None] + self._lead
                scores.masked_fill_(future, -torch.inf)
            total = scores.logsumexp(-1)
            # A query that may see no key gets zeros.
            yield rows, scores.softmax(-1).masked_fill_(total.isneginf()[..., None], 0), total


@rule(*_KERNELS)
def _forward(wide: Call, real: Call) -> Any:
    attention = _Attention(wide)
    parts = [(weights @ attention.value, total) for _, weights, total in attention.blocks()]
    outputs, totals = zip(*parts, strict=True)
    return torch.cat(outputs, 2), InLayoutOf(torch.cat(totals, 2))


@rule(*(f"{kernel}_backward" for kernel in _KERNELS))
def _backward(wide: Call, real: Call) -> Any:
    """From the saved output too, as the kernels do: a caller may pass one merged from shards."""
    attention, upstream = _Attention(wide), wide.args[0]
    query, key, value = map(torch.zeros_like, (attention.query, attention.key, attention.value))
    wanted = wide["grad_input_mask"]
    bias = upstream.new_zeros(attention.shape) if wanted and wanted[3] else None
    saved = wide["logsumexp"].flatten(2)
    for rows, own_weights, total in attention.blocks():
        share = (total - saved[:, :, rows]).exp().where(total.isfinite(), 0)
        weights, slope = own_weights * share[..., None], upstream[:, :, rows]
        mean = (slope * wide["out"][:, :, rows]).sum(-1, keepdim=True)
        scores = weights * (slope @ attention.value.mT - mean)
        value += weights.mT @ slope
        query[:, :, rows] = scores @ attention.key * attention.scale
        key += scores.mT @ attention.query[:, :, rows] * attention.scale
        if bias is not None:
            bias[:, :, rows] = scores
    key, value = (shared.unflatten(1, (-1, attention.group)).sum(2) for shared in (key, value))
    if bias is None:
        return query, key, value
    return query, key, value, bias.sum_to_size(wide["attn_bias"].shape)
