"""Products and lookups whose float64 form is another kernel."""

import itertools
from typing import Any

import torch
from torch import Tensor

from closecall.host.allocation import sparse_zeros
from closecall.shadow.call import Call
from closecall.shadow.rules.table import InLayoutOf, rule


@rule("embedding_dense_backward")
def _embedding_gradient(wide: Call, real: Call) -> Any:
    """A batch uses few rows of a large table, and the rest of the gradient need not be held."""
    upstream, indices = wide["grad_output"], wide["indices"]
    if not upstream.is_cpu or upstream.is_complex() or indices.numel() >= wide["num_weights"]:
        return wide.run()
    rows, places = indices.unique(return_inverse=True)
    used = wide.replace(indices=places, num_weights=len(rows), padding_idx=-1).run()
    used[rows == wide["padding_idx"]] = 0
    return sparse_zeros(wide["num_weights"], used.shape[1]).index_copy_(0, rows.long(), used)


@rule("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(wide: Call, real: Call) -> Any:
    """Only the maximum chooses anything; the other tables differ with the dtype's fast path."""
    output, _, _, chosen = wide.run()
    return output, None, None, chosen if wide["mode"] == 2 else None


@rule("_sparse_mm_reduce_impl")
def _reducing_product(wide: Call, real: Call) -> Any:
    """It says which terms it chose only if a gradient is wanted."""
    wanted = any(operand.requires_grad for operand in real.tensors())
    return wide.replace(other=wide["other"].detach().requires_grad_(wanted)).run()


@rule("_grouped_mm")
def _grouped_product(wide: Call, real: Call) -> Any:
    return InLayoutOf(grouped_product(wide, wide["self"], wide["mat2"]))


def grouped_product(wide: Call, left: Tensor, right: Tensor) -> Tensor:
    """The experts of a mixture. `offs` cuts whichever operand is not already one per group."""
    if wide["bias"] is not None:
        raise NotImplementedError
    if wide["offs"] is None:
        return left @ right
    cuts = [slice(*ends) for ends in itertools.pairwise([0, *wide["offs"].tolist()])]
    if left.ndim == right.ndim:
        return torch.stack([left[:, cut] @ right[cut] for cut in cuts])
    if left.ndim == 2:
        parts = [left[cut] @ matrix for cut, matrix in zip(cuts, right, strict=True)]
    else:
        parts = [matrix @ right[:, cut] for cut, matrix in zip(cuts, left, strict=True)]
    return torch.cat(parts, dim=left.ndim - 2)
