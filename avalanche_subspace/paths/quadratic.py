"""The best trade-offs between two quadratic losses, in closed form. docs/path.md derives it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from avalanche_subspace._flat import flatten, shared_corner, unflatten, widened
from avalanche_subspace._isolation import full_precision
from avalanche_subspace._progress import with_progress
from avalanche_subspace.curvature import factors, lowrank
from avalanche_subspace.curvature.bases import Basis, Gain, KroneckerMap, joint_basis
from avalanche_subspace.curvature.factors import Factors
from avalanche_subspace.curvature.layers import Layer
from avalanche_subspace.curvature.weights import Weights
from avalanche_subspace.paths.base import Path

DAMPING = 0.03


class QuadraticPath(Path):
    """θ(λ) = argmin (1 − λ)·‖θ − start‖² + λ·‖θ − end‖², each in the norm of its own curvature.

    ``start`` and ``end`` have the parameters that move, by name. What has no curvature at the start
    does not matter to the old loss, and is at its end value for every λ above 0. Where the end has
    none, the identity stands in.
    """

    def __init__(
        self,
        weights: Weights,
        start: Mapping[str, Tensor],
        end: Mapping[str, Tensor],
        start_curvature: Factors,
        end_curvature: Factors,
        damping: float = DAMPING,
    ) -> None:
        self._start, self._end, self._device = start, end, weights.device
        self.coefficients = torch.zeros(0)
        names = {id(parameter): name for name, parameter in weights.parameters().items() if name in start}
        self._layers: list[tuple[list[str], Layer, Basis, Basis]] = []
        self._diagonals: list[tuple[list[str], torch.Size, Tensor]] = []
        with torch.no_grad(), full_precision(self._device):
            for name, whole, kept in with_progress(
                list(factors.live_layers(start_curvature, weights)), "Path"
            ):
                layer, columns = whole.only(lambda parameter: id(parameter) in names)
                if layer.parameters:
                    left, right = self._bases(
                        kept, end_curvature.get("layers", {}).get(name), columns, damping
                    )
                    self._layers.append(([names[id(p)] for p in layer.parameters], layer, left, right))
        for name, (parameters, shape) in weights.groups().items():
            if name in start_curvature.get("diagonal", {}) and all(id(p) in names for p in parameters):
                first, second = start_curvature["diagonal"][name], end_curvature.get("diagonal", {}).get(name)
                ratios = _ratios(first.to(self._device), second, damping)
                self._diagonals.append(([names[id(p)] for p in parameters], shape, ratios))

    def weights_at(self, at: float) -> dict[str, Tensor]:
        if at in (0, 1):
            return dict(self._end if at else self._start)
        changes = self._changes(lambda ratio: at * ratio / (1 - at + at * ratio))
        return dict(self._end) | {name: self._start[name] + change for name, change in changes.items()}

    def point(self, at: float) -> Tensor:
        return flatten(self.weights_at(at).values())

    def tangent(self, at: float) -> Tensor:
        slopes = self._changes(lambda ratio: ratio / (1 - at + at * ratio).square())
        return flatten(slopes.get(name, torch.zeros_like(end)) for name, end in self._end.items())

    def _bases(self, first: Any, second: Any, columns: slice, damping: float) -> tuple[Basis, Basis]:
        olds = [lowrank.divided(side, first["count"]) for side in factors.sides(first, columns, self._device)]
        if second is None or second["bias"] != first["bias"]:
            left, right = (joint_basis(old, None, damping) for old in olds)
            return left, right
        pairs = zip(olds, factors.sides(second, columns, self._device), strict=True)
        left, right = (
            joint_basis(old, lowrank.part(new, slice(lowrank.side_of(old))), damping) for old, new in pairs
        )
        return left, right

    @torch.no_grad()
    def _changes(self, gain: Gain) -> dict[str, Tensor]:
        """The way from start to end, each direction multiplied by the ``gain`` of its ratio."""

        def ways(names: list[str]) -> list[Tensor]:
            return [widened(self._end[name]) - self._start[name] for name in names]

        changes: dict[str, Tensor] = {}
        with full_precision(self._device):
            for names, layer, left, right in self._layers:
                matrix = KroneckerMap(left, right, gain)(layer.join(ways(names)))
                changes.update(zip(names, layer.split(matrix), strict=True))
        for names, shape, ratios in self._diagonals:
            parts = ways(names)
            joined = flatten(parts).view(shape)
            joined[shared_corner(shape, ratios.shape)] *= gain(ratios)
            changes.update(zip(names, unflatten(joined.flatten(), parts), strict=True))
        return changes


def _ratios(first: Tensor, second: Tensor | None, damping: float) -> Tensor:
    # A sum over several tasks has their number as its mean.
    old = first / first.mean().clamp(min=1e-30) + damping
    return (
        1 / old
        if second is None
        else (second[shared_corner(first.shape, second.shape)].to(old) + damping) / old
    )
