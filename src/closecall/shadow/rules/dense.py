"""Convolutions, products and lookups whose float64 form is another kernel."""

import itertools
from typing import Any

import torch
from torch import Tensor

from closecall.shadow.call import Call
from closecall.shadow.rules.table import InLayoutOf, rule


@rule("_nnpack_spatial_convolution", "mkldnn_convolution")
def _convolution(wide: Call, real: Call) -> Any:
    settings = wide["stride"], wide["padding"], wide["dilation"] or [1]
    return torch.convolution(
        wide.args[0], wide["weight"], wide["bias"], *settings, False, [0], wide["groups"] or 1
    )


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
