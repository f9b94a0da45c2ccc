"""Spectral normalisation keeps its weight's top singular vectors as buffers, which must follow the weight."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

# Enough for the singular value to settle, from vectors that belong to a weight nearby.
_POWER_ITERATIONS = 30


@torch.no_grad()
def refit_spectral_norms(model: nn.Module) -> None:
    """Fit the vectors of every spectral norm to its present weight, for both of torch's interfaces."""
    for module in model.modules():
        first = module[0] if isinstance(module, ParametrizationList) else None
        if isinstance(first, _SpectralNorm) and hasattr(first, "_u"):  # A vector is normalised without any.
            _iterate(first._reshape_weight_to_matrix(module.get_parameter("original")), first._u, first._v)
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                weight, left, right = (getattr(module, f"{hook.name}_{part}") for part in ("orig", "u", "v"))
                _iterate(hook.reshape_weight_to_matrix(weight), left, right)


def _iterate(matrix: Tensor, left: Tensor, right: Tensor) -> None:
    for _ in range(_POWER_ITERATIONS):
        left.copy_(F.normalize(matrix @ right, dim=0))
        right.copy_(F.normalize(matrix.T @ left, dim=0))
