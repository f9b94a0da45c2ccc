"""Substitutes for torch functions whose second derivative is missing or wrong."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_subspace.core.graphs import Replacements


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    result = F.hardtanh(input + 3, 0, 6) / 6
    return input.copy_(result) if inplace else result


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _embedding(input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    return F.embedding(input, weight, **options | {"sparse": False})


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    **options: Any,
) -> Tensor:
    """``F.embedding_bag`` as a lookup followed by a reduction over each bag's rows."""
    tokens = input.flatten()
    positions = torch.arange(len(tokens), device=tokens.device)
    if offsets is None:
        bag_count = len(input)
        bags = positions // input.shape[1]
    else:
        bag_count = len(offsets) - 1 if include_last_offset else len(offsets)
        bags = torch.bucketize(positions, offsets, right=True) - 1
    rows = _embedding(tokens, weight, **options)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    # Padding tokens go into an extra bag, which is dropped at the end.
    if padding_idx is not None:
        bags = bags.masked_fill(tokens == padding_idx % len(weight), bag_count)
    reduction = "amax" if mode == "max" else mode
    totals = rows.new_zeros(bag_count + 1, rows.shape[1]).scatter_reduce(
        0, bags[:, None].expand_as(rows), rows, reduction, include_self=False
    )
    return totals[:bag_count]


TWICE_DIFFERENTIABLE: Replacements = {
    F.hardsigmoid: _hardsigmoid,
    torch._weight_norm: _weight_norm,
    F.embedding: _embedding,
    F.embedding_bag: _embedding_bag,
}
