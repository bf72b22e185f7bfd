"""The fused attention kernels of GPUs, none of which has a float64 form."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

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
_OPERANDS = ("query", "key", "value")
# Dropout is drawn inside the kernel; the others change what the operands mean.
_NOT_MODELLED = (
    *("dropout_p", "dropout_mask", "q_descale", "k_descale", "v_descale"),
    *("seqused_k", "seqlen_k", "block_table", "alibi_slopes", "window_size"),
)
# These kernels are used where all the scores do not fit in memory. This many take 256 MiB.
_SCORES_AT_ONCE = 2**25
# The efficient kernel's `custom_mask_type` for a causal mask that starts at the last key.
_FROM_BOTTOM_RIGHT = 2


class _Window(NamedTuple):
    """How many keys a query sees on each side of its own. None is no limit."""

    before: int | None
    after: int | None
    # Whether the last query is lined up with the last key, or the first with the first.
    from_the_end: bool


def _window(call: Call) -> _Window:
    """Raises for a call that no rule covers."""
    if any(isinstance(call[name], Tensor) or call[name] for name in _NOT_MODELLED):
        raise NotImplementedError("the kernel draws, quantises or gathers out of sight")
    limits = call["window_size_left"], call["window_size_right"]
    before, after = (None if limit is None or limit < 0 else limit for limit in limits)
    causal = call["is_causal"] or call["custom_mask_type"]
    from_the_end = "flash" in call.plan.family or call["custom_mask_type"] == _FROM_BOTTOM_RIGHT
    return _Window(before, 0 if causal else after, from_the_end)


class _Attention:
    """Operands are (batch, head, position, feature)."""

    def __init__(self, call: Call, operands: list[Tensor], bias: Tensor | None) -> None:
        self._window, self._bias = _window(call), bias
        self._query, key, value = operands
        self._group = self._query.size(1) // key.size(1)
        self._key, self._value = (t.repeat_interleave(self._group, 1) for t in (key, value))
        self._scale = self._query.size(-1) ** -0.5 if call["scale"] is None else call["scale"]
        self._shape = (*self._query.shape[:3], key.size(2))

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, and the logarithm of what each query's weights were divided by."""
        parts = [(weights @ self._value, total) for _, weights, total in self._blocks()]
        outputs, totals = zip(*parts, strict=True)
        return torch.cat(outputs, 2), torch.cat(totals, 2)

    def backward(
        self, upstream: Tensor, output: Tensor, totals: Tensor, *, for_bias: bool
    ) -> list[Tensor]:
        """From the saved output, as the kernels do: a caller may pass one merged from shards."""
        query, key, value = map(torch.zeros_like, (self._query, self._key, self._value))
        bias = upstream.new_zeros(self._shape) if for_bias else None
        for rows, own_weights, total in self._blocks():
            share = (total - totals[:, :, rows]).exp().where(total.isfinite(), 0)
            weights, slope = own_weights * share[..., None], upstream[:, :, rows]
            mean = (slope * output[:, :, rows]).sum(-1, keepdim=True)
            scores = weights * (slope @ self._value.mT - mean)
            value += weights.mT @ slope
            query[:, :, rows] = scores @ self._key * self._scale
            key += scores.mT @ self._query[:, :, rows] * self._scale
            if bias is not None:
                bias[:, :, rows] = scores
        key, value = (shared.unflatten(1, (-1, self._group)).sum(2) for shared in (key, value))
        if bias is None or self._bias is None:
            return [query, key, value]
        return [query, key, value, bias.sum_to_size(self._bias.shape)]

    def _blocks(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some queries, their weights, and the logarithm of what those were divided by."""
        (batch, heads, queries, keys), (before, after, from_the_end) = self._shape, self._window
        step = max(_SCORES_AT_ONCE // max(batch * heads * keys, 1), 1)
        positions = torch.arange(max(queries, keys), device=self._query.device)
        for start in range(0, max(queries, 1), step):
            rows = slice(start, min(start + step, queries))
            scores = self._query[:, :, rows] @ self._key.mT * self._scale
            if self._bias is not None:
                scores += self._bias.expand(self._shape)[:, :, rows]
            ahead = positions[:keys] - positions[rows, None] - (keys - queries) * from_the_end
            if after is not None:
                scores.masked_fill_(ahead > after, -torch.inf)
            if before is not None:
                scores.masked_fill_(ahead < -before, -torch.inf)
            total = scores.logsumexp(-1)
            # A query that may see no key gets zeros.
            yield rows, scores.softmax(-1).masked_fill_(total.isneginf()[..., None], 0), total


@rule(*_KERNELS)
def _forward(wide: Call, real: Call) -> Any:
    output, totals = _Attention(wide, [wide[n] for n in _OPERANDS], wide["attn_bias"]).forward()
    return output, InLayoutOf(totals)


@rule(*(f"{kernel}_backward" for kernel in _KERNELS))
def _backward(wide: Call, real: Call) -> Any:
    attention = _Attention(wide, [wide[name] for name in _OPERANDS], wide["attn_bias"])
    wanted, totals = wide["grad_input_mask"], wide["logsumexp"].flatten(2)
    return attention.backward(
        wide.args[0], wide["out"], totals, for_bias=bool(wanted and wanted[3])
    )


@rule("_scaled_dot_product_attention_math_for_mps")
def _apple_forward(wide: Call, real: Call) -> Any:
    """It takes any number of batch axes. Its second result is often left unwritten."""
    query, mask = wide["query"], wide["attn_mask"]

    def batched(tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, *tensor.shape[-3:])

    if mask is not None:
        mask = mask.double().log() if mask.dtype is torch.bool else mask
        mask = batched(mask.expand(*query.shape[:-1], wide["key"].size(-2)))
    output, _ = _Attention(wide, [batched(wide[name]) for name in _OPERANDS], mask).forward()
    return (output.reshape(*query.shape[:-1], -1),)


# The kernels below are those behind nested tensors, `varlen_attn` and `causal_lower_right`. Their
# operands are (batch, position, head, feature), or many sequences packed end to end.


def _heads_first(tensor: Tensor) -> Tensor:
    """A view. Flash attention gives packed sequences no batch axis."""
    return (tensor if tensor.ndim == 4 else tensor[None]).transpose(1, 2)


def _sequences(call: Call) -> Iterator[tuple[_Attention, slice, slice]]:
    """Each sequence with the positions of its queries and keys, or else the whole batch."""
    prefix = "cum_seq" if "flash" in call.plan.family else "cu_seqlens"

    def cuts(starts: Tensor | None) -> list[slice]:
        if starts is None:
            return [slice(None)]
        return [slice(*ends) for ends in itertools.pairwise(starts.tolist())]

    if call["bias"] is not None and call[f"{prefix}_q"] is not None:
        raise NotImplementedError("a bias for packed sequences")
    query, key, value = (_heads_first(call[name]) for name in _OPERANDS)
    for rows, columns in zip(cuts(call[f"{prefix}_q"]), cuts(call[f"{prefix}_k"]), strict=True):
        operands = [query[:, :, rows], key[:, :, columns], value[:, :, columns]]
        yield _Attention(call, operands, call["bias"]), rows, columns


@rule("_flash_attention_forward", "_efficient_attention_forward")
def _packed_forward(wide: Call, real: Call) -> Any:
    query, totals = wide["query"], []
    output = query.new_zeros(*query.shape[:-1], wide["value"].size(-1))
    for attention, rows, _ in _sequences(wide):
        _heads_first(output)[:, :, rows], total = attention.forward()
        totals.append(total)
    if query.ndim == 3:
        return output, InLayoutOf(torch.cat(totals, 2)[0])
    longest = max(total.size(2) for total in totals)
    padded = [torch.nn.functional.pad(total, (0, longest - total.size(2))) for total in totals]
    return output, InLayoutOf(torch.cat(padded))


@rule("_flash_attention_backward", "_efficient_attention_backward")
def _packed_backward(wide: Call, real: Call) -> Any:
    gradients, saved = [torch.zeros_like(wide[name]) for name in _OPERANDS], wide["logsumexp"]
    of_bias: list[Tensor] = []
    for index, (attention, rows, columns) in enumerate(_sequences(wide)):
        if wide["query"].ndim == 3:
            totals = saved[None, :, rows]
        else:
            totals = saved if rows.start is None else saved[index, None]
        upstream, output = (_heads_first(t)[:, :, rows] for t in (wide.args[0], wide["out"]))
        parts = attention.backward(upstream, output, totals, for_bias=wide["bias_requires_grad"])
        for gradient, cut, part in zip(gradients, (rows, columns, columns), parts, strict=False):
            _heads_first(gradient)[:, :, cut] = part
        of_bias = parts[3:]
    return *gradients, *of_bias
