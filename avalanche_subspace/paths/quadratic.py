"""The best trade-offs between two quadratic losses, in closed form. ``CurvaturePath`` has the formula."""

from collections.abc import Mapping

import torch
from torch import Tensor

from avalanche_subspace._flat import flatten, shared_corner, unflatten, widened
from avalanche_subspace._precision import full_precision
from avalanche_subspace._progress import with_progress
from avalanche_subspace._weights import Weights
from avalanche_subspace.curvature.kronecker import factors, lowrank
from avalanche_subspace.curvature.kronecker.bases import Basis, Gain, KroneckerMap, joint_basis
from avalanche_subspace.curvature.kronecker.curvature import Curvature, LayerCurvature
from avalanche_subspace.curvature.kronecker.layers import Layer
from avalanche_subspace.curvature.kronecker.lowrank import Factor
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
        old: Curvature,
        new: Curvature | None,
        damping: float = DAMPING,
    ) -> None:
        self._start, self._end, self._device = start, end, weights.device
        self.coefficients = torch.zeros(0)
        names = {id(parameter): name for name, parameter in weights.parameters().items() if name in start}
        self._layers: list[tuple[list[str], Layer, Basis, Basis]] = []
        self._diagonals: list[tuple[list[str], torch.Size, Tensor]] = []
        old, later = old.seen_from(weights), new.seen_from(weights) if new else Curvature(weights)
        later_layers, later_diagonals = dict(later.layers()), dict(later.diagonals())
        with torch.no_grad(), full_precision(self._device):
            for name, whole in with_progress(list(old.layers()), "Path"):
                first = whole.only(lambda parameter: id(parameter) in names)
                if first.layer.parameters:
                    bases = _bases(first, later_layers.get(name), damping)
                    self._layers.append(([names[id(p)] for p in first.layer.parameters], first.layer, *bases))
        for name, (parameters, shape, values) in old.diagonals():
            if all(id(p) in names for p in parameters):
                second = later_diagonals[name].values / later.tasks if name in later_diagonals else None
                self._diagonals.append(
                    ([names[id(p)] for p in parameters], shape, _ratios(values, second, damping))
                )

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


def _bases(first: LayerCurvature, second: LayerCurvature | None, damping: float) -> tuple[Basis, Basis]:
    """Each end counts as the mean of its tasks."""
    olds = first.outputs, lowrank.divided(first.inputs, first.tasks)
    news: tuple[Factor | None, ...] = (None, None)
    if second is not None:
        inputs = factors.with_bias(
            lowrank.divided(second.inputs, second.tasks), second.layer.bias, first.layer.bias
        )
        sides = zip(olds, (second.outputs, inputs), strict=True)
        news = tuple(lowrank.part(new, slice(lowrank.side_of(old))) for old, new in sides)
    return joint_basis(olds[0], news[0], damping), joint_basis(olds[1], news[1], damping)


def _ratios(first: Tensor, second: Tensor | None, damping: float) -> Tensor:
    # A sum over several tasks has their number as its mean.
    old = first / first.mean().clamp(min=1e-30) + damping
    return (
        1 / old
        if second is None
        else (second[shared_corner(first.shape, second.shape)].to(old) + damping) / old
    )
