"""Rounding a layer's weight to 16 bits, so that the errors cancel on the old task's inputs.

Both endpoints lie on the grid of their type, so rounding to the nearest value would undo a small move between
them. Instead, each slice of columns makes up for the errors so far, as in GPTQ (Frantar et al., 2023).
"""

import torch
from torch import Tensor

from avalanche_subspace.core.tensors import zero_padded
from avalanche_subspace.curvature.blocks.kronecker import KroneckerBlock

# More slices cancel more of the error, and each costs a few small matrix products.
_SLICES = 64
# The errors are cancelled along this many of the inputs' leading directions.
_RANK = 32


class CompensatedRounding:
    """Rounds the weight of one layer, whose inputs have the second moment R·Rᵀ + ρ·I."""

    def __init__(self, layer: KroneckerBlock, damping: float) -> None:
        layer = layer.restricted({layer.layout.weight})
        inputs = layer.input_factor.normalised().low_rank(_RANK)
        self._layout = layer.layout
        self._root = inputs.root[:, :, -_RANK:]
        self._isotropic = inputs.isotropic + damping

    def __call__(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        [name] = self._layout.names
        matrix = self._layout.join({name: weight})
        groups, _, rank = self._root.shape
        root = zero_padded(self._root, (groups, matrix.shape[2], rank))  # The layer may have gained inputs.
        return self._layout.split(_rounded(matrix, dtype, root, self._isotropic), {name: weight})[name]


def _rounded(matrix: Tensor, dtype: torch.dtype, root: Tensor, isotropic: Tensor) -> Tensor:
    """``matrix`` is groups × outputs × inputs.

    With E the error so far along the columns of R, the columns still to come are shifted by the ridge
    regression that cancels E best. Only the first slice of that shift is applied, and then rounded.
    """
    width = -(-matrix.shape[2] // _SLICES)
    slices = matrix.split(width, dim=2)
    roots = root.split(width, dim=1)
    # For each slice, RᵀR + ρ·I over the rows of R from that slice on.
    remaining = torch.stack([part.mT @ part for part in reversed(roots)]).cumsum(dim=0).flip(0)
    remaining.diagonal(dim1=2, dim2=3).add_(isotropic[:, None])
    error = matrix.new_zeros(*matrix.shape[:2], root.shape[2])
    results = []
    for exact, part, inverse in zip(slices, roots, torch.linalg.inv(remaining), strict=True):
        rounded = (exact - error @ (inverse @ part.mT)).to(dtype)
        error += (rounded - exact) @ part
        results.append(rounded)
    return torch.cat(results, dim=2)
