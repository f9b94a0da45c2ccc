"""The top eigenpairs of several tasks' summed Hessians, as k orthogonal rows R with RᵀR for the sum."""

import torch
from torch import Tensor

from avalanche_subspace.core.tensors import at_least_float32, zero_padded
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.curvature.eigenbasis import Gain
from avalanche_subspace.curvature.hessian import krylov
from avalanche_subspace.curvature.hessian.sampling import ObjectiveSampler
from avalanche_subspace.curvature.hessian.spectrum import top_pairs
from avalanche_subspace.methods.filters import LowRankFilter

# R, cut into one block for each parameter.
Rows = dict[str, Tensor]

_TOLERANCE = 1e-3
# Rows that are shorter than this share of the longest are rounding errors.
_SHORTEST_ROW = 1e-2


def with_task(old: Rows, sampler: ObjectiveSampler, weights: Weights, k: int) -> Rows:
    pairs = top_pairs(sampler, k, _TOLERANCE)
    values = pairs.values.clamp(min=0)
    lengths = (values * pairs.vectors.shape[1] / values.sum()).nan_to_num(0.0).sqrt()
    new = weights.by_group(pairs.by_parameter())
    shapes = {name: block.shape[1:] for name, block in (old | new).items()}
    stacked = lengths[:, None] * _as_rows(new, shapes).to(lengths)
    if old:
        stacked = torch.cat([stacked, _as_rows(old, shapes).to(stacked)])
    blocks = _orthogonal(stacked, k).split([shape.numel() for shape in shapes.values()], dim=1)
    return {
        name: block.reshape(len(block), *shape).clone()
        for (name, shape), block in zip(shapes.items(), blocks, strict=True)
    }


def make_filter(kept: Rows, weights: Weights, k: int, gain: Gain) -> LowRankFilter | None:
    groups = {n: g for n, g in weights.groups().items() if any(p.requires_grad for p in g[0])}
    if not (blocks := {name: block for name, block in kept.items() if name in groups}):
        return None
    parameters = [parameter for name in blocks for parameter in groups[name][0]]
    rows = _as_rows(blocks, {name: groups[name][1] for name in blocks}).to(at_least_float32(parameters[0]))
    if len(blocks) < len(kept):
        rows = _orthogonal(rows, k)
    lengths = rows.norm(dim=1)
    real = lengths > _SHORTEST_ROW * lengths.max()
    rows, lengths = rows[real], lengths[real]
    return LowRankFilter(parameters, rows / lengths[:, None], gain(lengths.square()))


def _orthogonal(rows: Tensor, count: int) -> Tensor:
    """The best ``count`` orthogonal rows R for which RᵀR is rowsᵀ·rows."""
    return krylov.descending_eigh(rows @ rows.T)[1][:count] @ rows


def _as_rows(blocks: dict[str, Tensor], shapes: dict[str, torch.Size]) -> Tensor:
    """Side by side in these shapes, with zeros for what the blocks lack."""
    first = next(iter(blocks.values()))
    columns = (
        zero_padded(blocks[name], (len(first), *shape))
        if name in blocks
        else first.new_zeros(len(first), *shape)
        for name, shape in shapes.items()
    )
    return torch.cat([column.reshape(len(first), -1) for column in columns], dim=1)
