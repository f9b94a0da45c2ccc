"""Paths whose bends are whole sets of weights: what Wen et al. compare the Fourier path with."""

from math import comb

import torch
from torch import Tensor

from avalanche_subspace.paths.base import Path

MOMENTUM = 0.9


class _BentPath(Path):
    """Each point is a weighted sum of the start, the bends and the end. The bends start on the line."""

    def __init__(self, start: Tensor, end: Tensor, places: list[float]) -> None:
        self._start, self._end = start, end
        self.coefficients = torch.lerp(start, end, start.new_tensor(places)[:, None])
        self._velocity = torch.zeros_like(self.coefficients)

    def point(self, at: float) -> Tensor:
        return self._combine(self._shares(at))

    def tangent(self, at: float) -> Tensor:
        return self._combine(self._slopes(at))

    def coefficient_gradient(self, at: float, weight_gradient: Tensor) -> Tensor:
        return torch.outer(weight_gradient.new_tensor(self._shares(at)[1:-1]), weight_gradient)

    def step(self, gradient: Tensor, lr: float, weight_decay: float = 0.0) -> None:
        self._velocity.mul_(MOMENTUM).add_(gradient).add_(self.coefficients, alpha=weight_decay)
        self.coefficients -= lr * self._velocity

    def _shares(self, at: float) -> list[float]:
        raise NotImplementedError

    def _slopes(self, at: float) -> list[float]:
        raise NotImplementedError

    def _combine(self, shares: list[float]) -> Tensor:
        total = self._start.new_tensor(shares[1:-1]) @ self.coefficients
        return total.add_(self._start, alpha=shares[0]).add_(self._end, alpha=shares[-1])


def _bernstein(degree: int, at: float) -> list[float]:
    return [comb(degree, i) * at**i * (1 - at) ** (degree - i) for i in range(degree + 1)]


class BezierPath(_BentPath):
    def __init__(self, start: Tensor, end: Tensor, bends: int) -> None:
        self._degree = bends + 1
        super().__init__(start, end, [i / self._degree for i in range(1, self._degree)])

    def _shares(self, at: float) -> list[float]:
        return _bernstein(self._degree, at)

    def _slopes(self, at: float) -> list[float]:
        lower = [0.0, *_bernstein(self._degree - 1, at), 0.0]
        return [self._degree * (lower[i] - lower[i + 1]) for i in range(self._degree + 1)]


class ChainPath(_BentPath):
    """Two straight pieces that meet at λ = ``corner``."""

    def __init__(self, start: Tensor, end: Tensor, corner: float, bends: int = 1) -> None:
        super().__init__(start, end, [corner] * bends)
        self._corner, self._mixture = corner, [1 / bends] * bends

    def _shares(self, at: float) -> list[float]:
        if at < self._corner:
            return self._spread(1 - at / self._corner, at / self._corner, 0)
        late = (at - self._corner) / (1 - self._corner)
        return self._spread(0, 1 - late, late)

    def _slopes(self, at: float) -> list[float]:
        if at < self._corner:
            return self._spread(-1 / self._corner, 1 / self._corner, 0)
        return self._spread(0, -1 / (1 - self._corner), 1 / (1 - self._corner))

    def _spread(self, start: float, corner: float, end: float) -> list[float]:
        return [start, *(corner * share for share in self._mixture), end]


class SimplexPath(ChainPath):
    """Chains through any point between two bends; once fitted, through their middle.

    The first bend is fitted alone. The second is then fitted on random chains, and is rewarded for
    the area that the two span with each end.
    """

    stages = 2

    def __init__(self, start: Tensor, end: Tensor, corner: float, area_weight: float) -> None:
        super().__init__(start, end, corner, bends=2)
        self._stage, self._area_weight = 0, area_weight

    def resample(self) -> None:
        share = torch.rand(()).item() if self._stage else 1.0
        self._mixture = [share, 1 - share]

    def step(self, gradient: Tensor, lr: float, weight_decay: float = 0.0) -> None:
        if self._stage:
            first, second = self.coefficients
            by_area = sum(_area_gradient(first - end, second - end) for end in (self._start, self._end))
            gradient = gradient - self._area_weight * by_area
        idle = self.coefficients[1 - self._stage].clone()
        super().step(gradient, lr, weight_decay)
        self.coefficients[1 - self._stage] = idle

    def end_stage(self) -> None:
        self._stage, self._mixture = 1, [0.5, 0.5]
        self._velocity.zero_()


def _area_gradient(base: Tensor, side: Tensor) -> Tensor:
    """That of the triangle on these two edges, by the tip of ``side``."""
    direction = torch.nn.functional.normalize(base, dim=0)
    return base.norm() / 2 * torch.nn.functional.normalize(side - direction * (side @ direction), dim=0)
