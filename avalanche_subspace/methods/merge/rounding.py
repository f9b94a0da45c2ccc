"""Rounding a matrix to 16 bits, so that the errors cancel along the inputs that matter.

Both ends of a path lie on the grid of their type, so rounding to the nearest value would undo a small
repair. Each block of columns makes up for the errors so far, as in GPTQ (Frantar et al., 2023).
"""

import torch
from torch import Tensor

_BLOCKS = 64


def rounded(wanted: Tensor, dtype: torch.dtype, roots: Tensor, rest: Tensor) -> Tensor:
    """``wanted`` is groups × outputs × inputs, and the inputs' second moment is roots·rootsᵀ + rest·I."""
    size = -(-wanted.shape[2] // _BLOCKS)
    blocks, parts = wanted.split(size, dim=2), roots.split(size, dim=1)
    remaining = torch.stack([part.mT @ part for part in reversed(parts)]).cumsum(dim=0).flip(0)
    remaining.diagonal(dim1=2, dim2=3).add_(rest[:, None])
    error, results = wanted.new_zeros(*wanted.shape[:2], roots.shape[2]), []
    for block, part, inverse in zip(blocks, parts, torch.linalg.inv(remaining), strict=True):
        results.append((block - error @ (inverse @ part.mT)).to(dtype))
        error += (results[-1] - block) @ part
    return torch.cat(results, dim=2)
