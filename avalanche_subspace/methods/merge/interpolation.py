"""The best trade-offs between two quadratic losses, in closed form. ``CurvaturePath`` has the formula."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from avalanche_subspace.core.precision import full_precision
from avalanche_subspace.core.progress import with_progress
from avalanche_subspace.core.tensors import (
    at_least_float32,
    common_slice,
    flatten,
    row_chunks,
    unflatten,
    zero_padded,
)
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.curvature import blocks_old as factors
from avalanche_subspace.curvature import factors as lowrank
from avalanche_subspace.curvature.curvature import Curvature, LayerCurvature
from avalanche_subspace.curvature.eigenbasis import Basis, Gain, KroneckerMap, joint_basis
from avalanche_subspace.curvature.factors import Factor
from avalanche_subspace.curvature.layers import Layer
from avalanche_subspace.methods.merge.rounding import rounded
from avalanche_subspace.paths.base import Path

DAMPING = 0.03
_ROUNDED_RANK = 32


class QuadraticPath(Path):
    """θ(λ) = argmin (1 − λ)·‖θ − start‖² + λ·‖θ − end‖², each in the norm of its own curvature.

    ``start`` and ``end`` are by name, and only the ``moving`` ones differ.
    What has no curvature at the start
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
        moving: Collection[str] | None = None,
    ) -> None:
        self._start, self._end, self._device = start, end, weights.device
        self.coefficients = torch.zeros(0)
        names = {
            id(parameter): name
            for name, parameter in weights.parameters().items()
            if name in (moving or start)
        }
        self._layers: list[tuple[list[str], Layer, Basis, Basis]] = []
        self._ratios: dict[str, Tensor] = {}
        # For a weight of 16 bits, the top of its old inputs.
        self._inputs: dict[str, tuple[Tensor, Tensor]] = {}
        old, later = old.seen_from(weights), new.seen_from(weights) if new else Curvature(weights)
        later_layers, later_diagonals = dict(later.layers()), dict(later.diagonals())
        with torch.no_grad(), full_precision(self._device):
            for name, whole in with_progress(list(old.layers()), "Path"):
                first = whole.only(lambda parameter: id(parameter) in names)
                if first.layer.parameters:
                    bases = _bases(first, later_layers.get(name), damping)
                    self._layers.append(([names[id(p)] for p in first.layer.parameters], first.layer, *bases))
                    weight = first.layer.module.weight
                    if first.layer.weight and end[names[id(weight)]].element_size() < 4:
                        self._inputs[names[id(weight)]] = _top_of_inputs(first, damping)
        for name, (parameters, shape, values) in old.diagonals():
            if all(id(p) in names for p in parameters):
                second = later_diagonals[name].values / later.tasks if name in later_diagonals else None
                ratios = _ratios(values, second, damping, shape, end[names[id(parameters[0])]])
                self._ratios.update(
                    zip(
                        [names[id(p)] for p in parameters],
                        unflatten(ratios.flatten(), parameters),
                        strict=True,
                    )
                )

    @torch.no_grad()
    def weights_at(self, at: float) -> dict[str, Tensor]:
        """In the ends' types. Only one layer at a time is held in a wider one."""
        if at in (0, 1):
            return dict(self._end if at else self._start)
        result = dict(self._end)
        # An infinite ratio gives 1.
        gain: Gain = lambda ratio: at / (at + (1 - at) / ratio)  # noqa: E731
        with full_precision(self._device):
            for name, layer, change in self._changes_of_layers(gain):
                wanted, dtype = self._start[name] + change, self._end[name].dtype
                if name in self._inputs:
                    alone = replace(layer, bias=False)
                    [wanted] = alone.split(rounded(alone.join([wanted]), dtype, *self._inputs[name]))
                result[name] = torch.empty_like(self._end[name]).copy_(wanted)
        for name, ratios in self._ratios.items():
            result[name] = torch.empty_like(end := self._end[name])
            for rows in row_chunks(end.shape):
                result[name][rows] = at_least_float32(self._start[name][rows]).lerp(
                    at_least_float32(end[rows]), gain(ratios[rows].to(at_least_float32(end[rows])))
                )
        return result

    def point(self, at: float) -> Tensor:
        return flatten(self.weights_at(at).values())

    @torch.no_grad()
    def tangent(self, at: float) -> Tensor:
        def slope(ratio: Tensor) -> Tensor:
            return (ratio / (1 - at + at * ratio).square()).nan_to_num(0)

        slopes = {name: change for name, _, change in self._changes_of_layers(slope)}
        slopes |= {
            name: slope(ratios) * (self._end[name] - self._start[name])
            for name, ratios in self._ratios.items()
        }
        return flatten(slopes.get(name, torch.zeros_like(end)) for name, end in self._end.items())

    def _changes_of_layers(self, gain: Gain) -> Iterator[tuple[str, Layer, Tensor]]:
        """The way from start to end, each direction multiplied by the ``gain`` of its ratio."""
        for names, layer, left, right in self._layers:
            ways = layer.join([at_least_float32(self._end[name]) - self._start[name] for name in names])
            for name, change in zip(names, layer.split(KroneckerMap(left, right, gain)(ways)), strict=True):
                yield name, layer, change


def _top_of_inputs(curvature: LayerCurvature, damping: float) -> tuple[Tensor, Tensor]:
    of_weight = curvature.only(lambda parameter: parameter is curvature.layer.module.weight)
    top = lowrank.as_compact(lowrank.normalised(of_weight.inputs), _ROUNDED_RANK)
    groups, _, side = of_weight.layer.shape
    roots = top["roots"][:, :, -_ROUNDED_RANK:]
    return zero_padded(roots, (groups, side, roots.shape[2])), top["rest"] + damping


def _bases(first: LayerCurvature, second: LayerCurvature | None, damping: float) -> tuple[Basis, Basis]:
    """Each end counts as the mean of its tasks."""
    olds = first.outputs, lowrank.divided(first.inputs, first.tasks)
    news: tuple[Factor | None, ...] = (None, None)
    if second is not None:
        inputs = factors.in_unit(second.inputs, second.layer.bias, second.layer.unit, first.layer.unit)
        inputs = factors.with_bias(lowrank.divided(inputs, second.tasks), second.layer.bias, first.layer.bias)
        sides = zip(olds, (second.outputs, inputs), strict=True)
        news = tuple(lowrank.part(new, slice(lowrank.side_of(old))) for old, new in sides)
    return joint_basis(olds[0], news[0], damping), joint_basis(olds[1], news[1], damping)


def _ratios(first: Tensor, second: Tensor | None, damping: float, shape: torch.Size, like: Tensor) -> Tensor:
    """They are infinite for what has been added since, and are no more precise than the weights."""
    dtype = like.dtype if like.element_size() >= 4 else torch.bfloat16
    ratios = torch.full(shape, torch.inf, dtype=dtype, device=like.device)
    known = ratios[common_slice(shape, first.shape)]
    second = None if second is None else second[common_slice(first.shape, second.shape)]
    mean = first.mean().clamp(min=1e-30)  # A sum over several tasks has their number as its mean.
    for rows in row_chunks(first.shape):
        known[rows] = (1 if second is None else second[rows].to(first) + damping) / (
            first[rows] / mean + damping
        )
    return ratios
