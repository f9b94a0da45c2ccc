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

    The ends are v and w exactly if each row of a and of b sums to zero. They start at zero, the
    straight line, and ``step`` keeps those sums.

    Attributes:
        coefficients: a and b, as 2 × tensors × frequencies.
    """

    def __init__(self, start: Sequence[Tensor], end: Sequence[Tensor], *, frequencies: int = 4) -> None:
        if [tensor.shape for tensor in start] != [tensor.shape for tensor in end]:
            raise ValueError("The two ends of a path need tensors of the same shapes")
        self._ends = torch.stack([flatten(start), flatten(end)])
        self._sizes = [tensor.numel() for tensor in end]
        # Small, so they can have double precision whatever the device offers.
        self._omega = (4 * torch.arange(frequencies, dtype=torch.float64) + 1) * math.pi / 2
        self.coefficients = torch.zeros(2, len(end), frequencies, dtype=torch.float64)

    def point(self, at: float) -> Tensor:
        return self._combine(self._omega.new_tensor([1 - at, at]), self._waves(at))

    def tangent(self, at: float) -> Tensor:
        slopes = self._omega * torch.stack([-(self._omega * at).sin(), (self._omega * at).cos()])
        return self._combine(self._omega.new_tensor([-1, 1]), slopes)

    def coefficient_gradient(self, at: float, weight_gradient: Tensor) -> Tensor:
        pairs = zip(self._ends.split(self._sizes, dim=1), weight_gradient.split(self._sizes), strict=True)
        inner = torch.stack([ends @ gradient for ends, gradient in pairs], dim=1)
        return to_float64(inner)[:, :, None] * self._waves(at)[:, None, :]

    def step(self, gradient: Tensor, lr: float, weight_decay: float = 0.0) -> None:
        direction = gradient + weight_decay * self.coefficients
        self.coefficients -= lr * (direction - direction.mean(dim=2, keepdim=True))

    def _waves(self, at: float) -> Tensor:
        return torch.stack([(self._omega * at).cos(), (self._omega * at).sin()])

    def _combine(self, line: Tensor, waves: Tensor) -> Tensor:
        factors = cast_like(line[:, None] + (self.coefficients * waves[:, None, :]).sum(dim=2), self._ends)
        layers = self._ends.split(self._sizes, dim=1)
        return torch.cat([pair @ ends for pair, ends in zip(factors.T, layers, strict=True)])
