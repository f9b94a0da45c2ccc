"""Bézier curves, polygonal chains and simplices: the baselines of Wen et al. (2023) for the Fourier path.

A bend is a control point of the curve. Each bend is a full, learnable copy of the weights.
"""

from math import comb

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_subspace.paths.base import Path

# The momentum with which Wen et al. train the bends.
MOMENTUM = 0.9


class _BentPath(Path):
    """A path whose points are weighted sums of the start, the bends and the end.

    The bends start on the straight line, at ``bend_positions``, and are trained by SGD with momentum.
    """

    def __init__(self, start: Tensor, end: Tensor, bend_positions: list[float]) -> None:
        self._start = start
        self._end = end
        self.coefficients = torch.lerp(start, end, start.new_tensor(bend_positions)[:, None])
        self._velocity = torch.zeros_like(self.coefficients)

    def point(self, position: float) -> Tensor:
        return self._weighted_sum(self._basis(position))

    def tangent(self, position: float) -> Tensor:
        return self._weighted_sum(self._basis_derivative(position))

    def coefficient_gradient(self, position: float, weight_gradient: Tensor) -> Tensor:
        bend_factors = weight_gradient.new_tensor(self._basis(position)[1:-1])
        return torch.outer(bend_factors, weight_gradient)

    def step(self, gradient: Tensor, lr: float, weight_decay: float = 0.0) -> None:
        self._velocity.mul_(MOMENTUM).add_(gradient).add_(self.coefficients, alpha=weight_decay)
        self.coefficients -= lr * self._velocity

    def _basis(self, position: float) -> list[float]:
        """The factors of the start, of each bend and of the end in ``point(position)``."""
        raise NotImplementedError

    def _basis_derivative(self, position: float) -> list[float]:
        raise NotImplementedError

    def _weighted_sum(self, factors: list[float]) -> Tensor:
        total = self._start.new_tensor(factors[1:-1]) @ self.coefficients
        return total.add_(self._start, alpha=factors[0]).add_(self._end, alpha=factors[-1])


def _bernstein(degree: int, position: float) -> list[float]:
    return [comb(degree, i) * position**i * (1 - position) ** (degree - i) for i in range(degree + 1)]


class BezierPath(_BentPath):
    """The Bézier curve Σᵢ C(n, i)·λⁱ·(1 − λ)ⁿ⁻ⁱ·θᵢ, where θ₀ and θₙ are the endpoints and n = bends + 1."""

    def __init__(self, start: Tensor, end: Tensor, bends: int) -> None:
        self._degree = bends + 1
        super().__init__(start, end, [i / self._degree for i in range(1, self._degree)])

    def _basis(self, position: float) -> list[float]:
        return _bernstein(self._degree, position)

    def _basis_derivative(self, position: float) -> list[float]:
        lower = [0.0, *_bernstein(self._degree - 1, position), 0.0]
        return [self._degree * (lower[i] - lower[i + 1]) for i in range(self._degree + 1)]


class ChainPath(_BentPath):
    """A polygonal chain of two straight pieces that meet at λ = ``corner``.

    With several bends, the pieces meet at a convex combination of them.
    """

    def __init__(self, start: Tensor, end: Tensor, corner: float, bends: int = 1) -> None:
        super().__init__(start, end, [corner] * bends)
        self._corner = corner
        self._mixture = [1 / bends] * bends

    def _basis(self, position: float) -> list[float]:
        if position < self._corner:
            fraction = position / self._corner
            return self._factors(start=1 - fraction, corner=fraction, end=0)
        fraction = (position - self._corner) / (1 - self._corner)
        return self._factors(start=0, corner=1 - fraction, end=fraction)

    def _basis_derivative(self, position: float) -> list[float]:
        if position < self._corner:
            slope = 1 / self._corner
            return self._factors(start=-slope, corner=slope, end=0)
        slope = 1 / (1 - self._corner)
        return self._factors(start=0, corner=-slope, end=slope)

    def _factors(self, start: float, corner: float, end: float) -> list[float]:
        return [start, *(corner * share for share in self._mixture), end]


class SimplexPath(ChainPath):
    """A simplicial complex: the chains whose corner is ρ·θ₁ + (1 − ρ)·θ₂, for two bends θ₁ and θ₂.

    The first stage fits θ₁ alone, with ρ = 1. The second fits θ₂ with ρ ~ U(0, 1), and adds
    −area_weight·[area(start, θ₁, θ₂) + area(end, θ₁, θ₂)] to the loss. The fitted path has ρ = 1/2.
    """

    stages = 2

    def __init__(self, start: Tensor, end: Tensor, corner: float, area_weight: float) -> None:
        super().__init__(start, end, corner, bends=2)
        self._area_weight = area_weight
        self._is_second_stage = False

    def resample(self) -> None:
        share = torch.rand(()).item() if self._is_second_stage else 1.0
        self._mixture = [share, 1 - share]

    def step(self, gradient: Tensor, lr: float, weight_decay: float = 0.0) -> None:
        if self._is_second_stage:
            first, second = self.coefficients
            area_gradient = sum(_area_gradient(first - end, second - end) for end in (self._start, self._end))
            gradient = gradient - self._area_weight * area_gradient
        frozen_index = 0 if self._is_second_stage else 1
        frozen_bend = self.coefficients[frozen_index].clone()
        super().step(gradient, lr, weight_decay)
        self.coefficients[frozen_index] = frozen_bend

    def end_stage(self) -> None:
        self._is_second_stage = True
        self._mixture = [0.5, 0.5]
        self._velocity.zero_()


def _area_gradient(base: Tensor, side: Tensor) -> Tensor:
    """The gradient with respect to ``side`` of the area ‖base‖·‖height‖ / 2 that the two edges span."""
    direction = F.normalize(base, dim=0)
    height = side - direction * (side @ direction)
    return base.norm() / 2 * F.normalize(height, dim=0)
