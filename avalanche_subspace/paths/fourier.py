"""The per-layer Fourier path of Wen et al., "Optimizing Mode Connectivity for Class Incremental Learning"."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from avalanche_subspace.core.tensors import cast_like, flatten, to_float64
from avalanche_subspace.paths.base import Path


class FourierPath(Path):
    """A curve from ``start`` (v) to ``end`` (w). For each tensor, with ωₙ = (4n + 1)·π/2,

        point(λ) = (1 − λ + Σₙ aₙ cos ωₙλ) · v + (λ + Σₙ bₙ sin ωₙλ) · w

    The endpoints are exactly v and w if each row of a and of b sums to zero. The coefficients start at zero,
    which gives the straight line, and ``step`` keeps those sums.

    Attributes:
        coefficients: a and b, as 2 × tensors × frequencies.
    """

    def __init__(self, start: Sequence[Tensor], end: Sequence[Tensor], *, frequencies: int = 4) -> None:
        if [tensor.shape for tensor in start] != [tensor.shape for tensor in end]:
            raise ValueError("The two endpoints of a path need tensors of the same shapes")
        self._endpoints = torch.stack([flatten(start), flatten(end)])
        self._sizes = [tensor.numel() for tensor in end]
        # These are small, so they stay on the CPU in double precision, which some devices lack.
        self._omega = (4 * torch.arange(frequencies, dtype=torch.float64) + 1) * math.pi / 2
        self.coefficients = torch.zeros(2, len(end), frequencies, dtype=torch.float64)

    def point(self, position: float) -> Tensor:
        return self._combine(self._omega.new_tensor([1 - position, position]), self._basis(position))

    def tangent(self, position: float) -> Tensor:
        angles = self._omega * position
        basis_derivative = self._omega * torch.stack([-angles.sin(), angles.cos()])
        return self._combine(self._omega.new_tensor([-1, 1]), basis_derivative)

    def coefficient_gradient(self, position: float, weight_gradient: Tensor) -> Tensor:
        # For a tensor with gradient g, ∇aₙ = ⟨g, v⟩·cos ωₙλ and ∇bₙ = ⟨g, w⟩·sin ωₙλ.
        pairs = zip(
            self._endpoints.split(self._sizes, dim=1), weight_gradient.split(self._sizes), strict=True
        )
        inner_products = torch.stack([endpoints @ gradient for endpoints, gradient in pairs], dim=1)
        return to_float64(inner_products)[:, :, None] * self._basis(position)[:, None, :]

    def step(self, gradient: Tensor, lr: float, weight_decay: float = 0.0) -> None:
        direction = gradient + weight_decay * self.coefficients
        self.coefficients -= lr * (direction - direction.mean(dim=2, keepdim=True))

    def _basis(self, position: float) -> Tensor:
        """The values cos ωₙλ and sin ωₙλ, as 2 × frequencies."""
        angles = self._omega * position
        return torch.stack([angles.cos(), angles.sin()])

    def _combine(self, line: Tensor, basis: Tensor) -> Tensor:
        """Compute α·v + β·w for each tensor, where (α, β) = line + Σₙ coefficientsₙ·basisₙ."""
        factors = line[:, None] + (self.coefficients * basis[:, None, :]).sum(dim=2)
        factors = cast_like(factors, self._endpoints)
        layers = self._endpoints.split(self._sizes, dim=1)
        return torch.cat([pair @ endpoints for pair, endpoints in zip(factors.T, layers, strict=True)])
