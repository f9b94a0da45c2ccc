"""Bases in which Kronecker factors are diagonal, and functions of their product."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from avalanche_subspace.core.tensors import cast_like, to_float64
from avalanche_subspace.curvature import factors as lowrank
from avalanche_subspace.curvature.factors import Factor

# From the curvature along a direction to the share of a change that passes there.
Gain = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Basis:
    """``duals`` give the coordinates along ``vectors``. All that those do not span has the value ``rest``."""

    vectors: Tensor
    duals: Tensor
    values: Tensor
    rest: Tensor | None = None

    @property
    def side(self) -> int:
        return self.vectors.shape[1]

    def spectrum(self) -> tuple[Tensor, Tensor]:
        """The values, with the rest last, and the number of directions that has each."""
        counts = torch.ones_like(self.values)
        if self.rest is None:
            return self.values, counts
        others = torch.full_like(counts[:, :1], self.side - counts.shape[1])
        return torch.cat([self.values, self.rest[:, None]], dim=1), torch.cat([counts, others], dim=1)


def eigenbasis(factor: Factor) -> Basis:
    """Like every decomposition here, it is computed in float64 on the CPU, whatever the device."""
    if isinstance(factor, Tensor):
        values, vectors = (cast_like(each, factor) for each in torch.linalg.eigh(to_float64(factor)))
        return Basis(vectors, vectors, values.clamp(min=0))
    parts = torch.linalg.svd(to_float64(factor["roots"]), full_matrices=False)
    vectors, lengths = (cast_like(each, factor["roots"]).contiguous() for each in parts[:2])
    return Basis(vectors, vectors, lengths.square() + factor["rest"][:, None], factor["rest"])


def joint_basis(first: Factor, second: Factor | None, damping: float) -> Basis:
    """P with Pᵀ·first·P = I and Pᵀ·second·P = diag(values), after ``damping`` is added to both.

    None stands for the identity, which gets no damping.
    """
    if second is None:
        own = eigenbasis(first)
        rest = None if own.rest is None else 1 / (own.rest + damping)
        return Basis(own.vectors, own.duals, 1 / (own.values + damping), rest)
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return _joint_whole(lowrank.whole(first), lowrank.whole(second), damping)
    # Outside the span of their roots, both are multiples of the identity.
    span = cast_like(
        torch.linalg.qr(to_float64(torch.cat([first["roots"], second["roots"]], dim=2))).Q, first["roots"]
    )
    inner = _joint_whole(lowrank.seen_through(first, span), lowrank.seen_through(second, span), damping)
    rest = (second["rest"] + damping) / (first["rest"] + damping)
    return Basis(span @ inner.vectors, span @ inner.duals, inner.values, rest)


def _joint_whole(first: Tensor, second: Tensor, damping: float) -> Basis:
    ridge = damping * torch.eye(first.shape[1], dtype=torch.float64)
    lower = torch.linalg.cholesky(to_float64(first) + ridge)
    half = torch.linalg.solve_triangular(lower, to_float64(second) + ridge, upper=False)
    values, turns = torch.linalg.eigh(torch.linalg.solve_triangular(lower, half.mT, upper=False))
    vectors = torch.linalg.solve_triangular(lower.mT, turns, upper=True)
    return Basis(*(cast_like(each, first) for each in (vectors, lower @ turns, values.clamp(min=0))))


class KroneckerMap:
    """Multiplies a matrix's part along each pair of basis vectors by ``gain`` of their values' product.

    Rows and columns that the layer has gained since the bases were made pass whole.
    """

    def __init__(self, left: Basis, right: Basis, gain: Gain) -> None:
        self._left, self._right = left, right
        (left_values, self._left_counts), (right_values, self._right_counts) = (
            left.spectrum(),
            right.spectrum(),
        )
        self._gains = gain(left_values[:, :, None] * right_values[:, None, :])

    def then(self, gain: Gain) -> "KroneckerMap":
        """The map whose gains are ``gain`` of this one's."""
        other = copy.copy(self)
        other._gains = gain(self._gains)
        return other

    def passing_share(self, rows: int, columns: int) -> float:
        """The mean gain over all directions of a matrix of this size."""
        lost = (1 - self._gains) * self._left_counts[:, :, None] * self._right_counts[:, None, :]
        return 1 - lost.sum().item() / (len(lost) * rows * columns)

    def __call__(self, matrix: Tensor) -> Tensor:
        matrix = matrix.to(self._gains)
        if matrix.shape[1:] == (self._left.side, self._right.side):
            return self._on_both_sides(matrix)
        result, corner = matrix.clone(), (slice(None), slice(self._left.side), slice(self._right.side))
        result[corner] = self._on_both_sides(matrix[corner])
        return result

    def _on_both_sides(self, matrix: Tensor) -> Tensor:
        left, gains = self._left, self._gains
        rows = left.duals.mT @ matrix
        if left.rest is None:
            return left.vectors @ self._on_the_right(rows, gains)
        # Every row is treated as the rest is, and those along the vectors are then corrected.
        corrections = self._on_the_right(rows, gains[:, :-1] - gains[:, -1:])
        return self._on_the_right(matrix, gains[:, -1:]).baddbmm_(left.vectors, corrections)

    def _on_the_right(self, rows: Tensor, gains: Tensor) -> Tensor:
        right = self._right
        coordinates = rows @ right.duals
        if right.rest is None:
            return coordinates.mul_(gains) @ right.vectors.mT
        of_rest = gains[:, :, -1:]
        return (rows * of_rest).baddbmm_(coordinates.mul_(gains[:, :, :-1] - of_rest), right.vectors.mT)
