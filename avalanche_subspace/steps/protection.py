"""Keep later tasks out of the directions in which earlier ones are sharp."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from avalanche_subspace._checks import check_choice, check_counts, check_range
from avalanche_subspace._flat import grown, widened
from avalanche_subspace.curvature import factors, krylov, lowrank, sampling
from avalanche_subspace.curvature.layers import Layer
from avalanche_subspace.curvature.loaders import Criterion, Data, Forward
from avalanche_subspace.curvature.lora import adapters_of
from avalanche_subspace.curvature.lowrank import RANK, Factor
from avalanche_subspace.curvature.objective import Objective
from avalanche_subspace.curvature.spectrum import top_pairs
from avalanche_subspace.curvature.weights import Patterns
from avalanche_subspace.steps.filtering import FilteringMethod
from avalanche_subspace.steps.filters import (
    DiagonalFilter,
    Filter,
    KroneckerFilter,
    LoRAFilter,
    LowRankFilter,
)

_TOLERANCE = 1e-3
# Rows of the kept Hessian that are shorter than this share of the longest are rounding errors.
_SHORTEST_ROW = 1e-2


def check_settings(strength: float, projection: str, curvature: str, k: int, rank: int | None) -> None:
    check_range(0, 1e12, strength=strength)
    check_choice("projection", projection, ("soft", "hard"))
    check_choice("curvature", curvature, ("kronecker", "hessian"))
    check_counts(k=k, rank=1 if rank is None else rank)


class Protection(FilteringMethod):
    """Keep the curvature of past tasks, and take it out of each weight change.

    For each layer, the curvature is the mean of the tasks' output factors times the sum of their input
    factors, each scaled to a mean eigenvalue of 1. Along an eigenvector with eigenvalue λ, a change is
    divided by 1 + strength · λ.

    Args:
        model: the model to protect. It may be compiled or wrapped in ``DistributedDataParallel``.
        strength: more keeps old tasks better, and learns new ones more slowly.
        projection: ``"soft"``, as above, or ``"hard"``: directions with strength · λ > 1 are removed,
            and the rest pass whole.
        curvature: ``"kronecker"`` factors for each layer, or the ``"hessian"``'s top k eigenpairs.
        k: the number of those, for all past tasks together.
        samples: the number of a task's samples that its curvature rests on.
        parameters: names or patterns of the parameters to protect. By default, all that a task uses.
        freeze_statistics: whether BatchNorm keeps, and trains with, the first task's statistics.
        forward: ``forward(model, batch)`` gives the outputs, for batches that need more than the default.
        fast_kernels: for the Hessian, whether to use our quicker second derivatives of common layers.
        rank: the number of eigenpairs that are kept of a wide factor. None keeps every factor whole.

    Attributes:
        treatment: for each parameter, ``"kronecker"``, ``"diagonal"``, ``"hessian"`` or ``"free"``.
            ``remember`` fills it.

    Examples:
        >>> protection = Protection(model)
        >>> handle = protection.attach(optimizer)
        >>> for loader in tasks:
        ...     train(model, optimizer, loader)
        ...     protection.remember(loader)
        >>> protection.treatment["0.weight"]
        'kronecker'
    """

    _NAME = "Protection"

    def __init__(
        self,
        model: nn.Module,
        *,
        strength: float = 5.0,
        projection: Literal["soft", "hard"] = "soft",
        curvature: Literal["kronecker", "hessian"] = "kronecker",
        k: int = 50,
        samples: int = 2000,
        parameters: Patterns = None,
        freeze_statistics: bool = True,
        forward: Forward | None = None,
        fast_kernels: bool = True,
        rank: int | None = RANK,
    ) -> None:
        super().__init__(model, samples, parameters, freeze_statistics, forward)
        check_settings(strength, projection, curvature, k, rank)
        self.strength = strength
        self.projection = projection
        self.curvature = curvature
        self.k = k
        self.fast_kernels = fast_kernels
        self.rank = rank

    def remember(
        self, batches: Data, *, forward: Forward | None = None, criterion: Criterion | None = None
    ) -> None:
        """Measure the model on a task's data, and protect that task from now on.

        Args:
            batches: any iterable of batches, such as a ``DataLoader``. Only the Hessian needs labels.
            forward: ``forward(model, batch)`` gives the outputs, for this call.
            criterion: ``criterion(outputs, targets)`` gives the loss whose Hessian is taken. By default it
                is the output's own ``loss``, or else the cross-entropy.
        """
        self._remember_batches(batches, forward, criterion)

    def _gain(self, curvature: Tensor) -> Tensor:
        scaled = self.strength * curvature
        return 1 / (1 + scaled) if self.projection == "soft" else (scaled <= 1).to(scaled)

    def _check(self) -> None:
        if self.curvature == "kronecker":
            super()._check()
        else:
            sampling.check_room(
                self._weights, self.parameters, self.k, krylov.vectors_held(self.k) + 4 * self.k
            )

    def _remember(self, objective: Objective, seed: int) -> None:
        if self.curvature == "kronecker":
            factors.add_task(self._kept, self._moments(objective, seed, merge_adapters=True), self._weights)
        else:
            self._remember_hessian(objective, seed)

    def _remember_hessian(self, objective: Objective, seed: int) -> None:
        """Keeps R, whose k orthogonal rows give the sum as RᵀR."""
        sampler = sampling.ObjectiveSampler(
            objective,
            self._weights,
            self.parameters,
            k=1,
            samples=self.samples,
            seed=seed,
            fast_kernels=self.fast_kernels,
        )
        pairs = top_pairs(sampler, self.k, _TOLERANCE)
        values = pairs.values.clamp(min=0)
        lengths = (values * pairs.vectors.shape[1] / values.sum()).nan_to_num(0.0).sqrt()
        new = self._weights.by_group(pairs.by_parameter())
        old = self._kept.get("hessian", {})
        shapes = {name: block.shape[1:] for name, block in (old | new).items()}
        stacked = lengths[:, None] * _as_rows(new, shapes).to(lengths)
        if old:
            stacked = torch.cat([stacked, _as_rows(old, shapes).to(stacked)])
        blocks = _orthogonal(stacked, self.k).split([shape.numel() for shape in shapes.values()], dim=1)
        self._kept["hessian"] = {
            name: block.reshape(len(block), *shape).clone()
            for (name, shape), block in zip(shapes.items(), blocks, strict=True)
        }

    def _make_filters(self) -> dict[str, Filter]:
        filters: dict[str, Filter] = {}
        adapters = adapters_of(self._weights, self._weights.chosen(self.parameters))
        for name, whole, kept in factors.live_layers(self._kept, self._weights):
            layer, columns = whole.trainable()
            if layer.parameters:
                filters[name] = KroneckerFilter(layer, *_curvature(kept, whole, columns), self._gain)
            for index, adapter in enumerate(adapters.get(name, ())):
                of_weight = _curvature(kept, whole, slice(int(whole.bias), None))
                filters[f"{name}.lora.{index}"] = LoRAFilter(adapter, *of_weight, self._gain)
        groups = {n: g for n, g in self._weights.groups().items() if any(p.requires_grad for p in g[0])}
        for name, diagonal in self._kept.get("diagonal", {}).items():
            if name in groups:
                parameters, shape = groups[name]
                gains = self._gain(grown(diagonal, shape)).to(parameters[0].device)
                filters[name] = DiagonalFilter(parameters, gains)
        if blocks := {name: b for name, b in self._kept.get("hessian", {}).items() if name in groups}:
            parameters = [parameter for name in blocks for parameter in groups[name][0]]
            rows = _as_rows(blocks, {name: groups[name][1] for name in blocks}).to(widened(parameters[0]))
            if len(blocks) < len(self._kept["hessian"]):
                rows = _orthogonal(rows, self.k)
            lengths = rows.norm(dim=1)
            real = lengths > _SHORTEST_ROW * lengths.max()
            rows, lengths = rows[real], lengths[real]
            filters[""] = LowRankFilter(parameters, rows / lengths[:, None], self._gain(lengths.square()))
        return filters


def _curvature(kept: dict[str, Any], layer: Layer, columns: slice) -> tuple[Factor, Factor]:
    outputs, inputs = factors.sides(kept, columns, layer.module.weight.device)
    return lowrank.divided(outputs, kept["count"]), inputs


def _orthogonal(rows: Tensor, count: int) -> Tensor:
    """The best ``count`` orthogonal rows R for which RᵀR is rowsᵀ·rows."""
    return krylov.descending_eigh(rows @ rows.T)[1][:count] @ rows


def _as_rows(blocks: dict[str, Tensor], shapes: dict[str, torch.Size]) -> Tensor:
    """Side by side in these shapes, with zeros for what the blocks lack."""
    first = next(iter(blocks.values()))
    columns = (
        grown(blocks[name], (len(first), *shape)) if name in blocks else first.new_zeros(len(first), *shape)
        for name, shape in shapes.items()
    )
    return torch.cat([column.reshape(len(first), -1) for column in columns], dim=1)
