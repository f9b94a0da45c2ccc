"""Saha, Garg and Roy, "Gradient Projection Memory for Continual Learning" (ICLR 2021)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace.core.checks import check_range
from avalanche_subspace.core.data.loaders import Forward
from avalanche_subspace.core.data.objective import Objective
from avalanche_subspace.core.tensors import at_least_float32, cast_like, to_float64, zero_padded
from avalanche_subspace.core.weights import Patterns, are_initialised
from avalanche_subspace.curvature import blocks_old as factors
from avalanche_subspace.curvature import factors as lowrank
from avalanche_subspace.curvature.curvature import Curvature
from avalanche_subspace.curvature.estimation import request as measuring
from avalanche_subspace.curvature.layers import as_layer, factorable_layers
from avalanche_subspace.methods.filtering import FilteringMethod, Kept
from avalanche_subspace.methods.filters import DiagonalFilter, Filter, InputFilter
from avalanche_subspace.methods.pull import Pull


def as_thresholds(threshold: float | Sequence[float]) -> list[float]:
    shares = list(threshold) if isinstance(threshold, Sequence) else [threshold]
    if not shares:
        raise ValueError("threshold must have at least one value")
    for share in shares:
        check_range(0, 1, threshold=share)
    return shares


class GPM(FilteringMethod):
    """Keep a basis of each layer's past inputs, and change no layer's response to it.

    This is the gradient projection memory of Saha, Garg and Roy (ICLR 2021). It is used as
    ``Protection`` is.

    Args:
        model: the model to protect.
        threshold: the share of a task's input energy that the basis must hold. A list has one for each
            linear or convolutional layer in the model's order, and its last serves the rest.
        samples: the number of a task's samples that extend the basis.
        parameters: names or patterns of the parameters to protect. By default, all that a task uses.
        freeze_statistics: whether BatchNorm keeps, and trains with, the first task's statistics.
        forward: ``forward(model, batch)`` gives the outputs, for batches that need more than the default.

    Attributes:
        treatment: for each parameter, ``"inputs"``, ``"diagonal"`` (what a task has used is fixed) or
            ``"free"``. ``remember`` fills it.

    Examples:
        >>> gpm = GPM(model, threshold=0.97)
        >>> with gpm.attach(optimizer):
        ...     for loader in tasks:
        ...         train(model, optimizer, loader)
        ...         gpm.remember(loader)
        >>> gpm.free_share < 1
        True
    """

    NAME = "GPM"

    def __init__(
        self,
        model: nn.Module,
        *,
        threshold: float | Sequence[float] = (0.95, 0.99),
        samples: int = 300,
        parameters: Patterns = None,
        freeze_statistics: bool = True,
        forward: Forward | None = None,
    ) -> None:
        super().__init__(model, samples, parameters, freeze_statistics, forward)
        self.threshold = as_thresholds(threshold)

    def check(self) -> None:
        super().check()
        chosen = self.weights.chosen(self.parameters)
        if not are_initialised(chosen.values()):
            return
        if not (layers := factorable_layers(self.weights, chosen)):
            raise ValueError("GPM found no linear or convolutional layer to protect")
        if len(self.threshold) > max(len(layers), 2):
            raise ValueError(
                f"threshold has {len(self.threshold)} values, for the layers {', '.join(layers)}"
            )

    def _with_task(self, task: Objective | Curvature, seed: int) -> Kept:
        if isinstance(task, Curvature):
            raise ValueError("GPM extends its basis by each task's whole inputs, so it needs batches")
        layers, fixed = dict(self._kept.get("layers", {})), dict(self._kept.get("fixed", {}))
        request = measuring.Request(
            self.samples, self.parameters and tuple(self.parameters), None, measuring.columns_of(layers)
        )
        moments = measuring.measure(task, self.weights, request, seed)
        for index, (name, layer) in enumerate(moments.layers.items()):
            energy = lowrank.whole(moments.inputs[name])
            kept = layers.get(name, {"bias": layer.bias, "projector": torch.zeros_like(energy)})
            projector = lowrank.whole(factors.with_bias(kept["projector"], kept["bias"], layer.bias))
            threshold = self.threshold[min(index, len(self.threshold) - 1)]
            projector = _extended(zero_padded(projector, energy.shape), energy, threshold)
            layers[name] = {"bias": layer.bias, "unit": layer.unit, "projector": projector}
        used = self.weights.by_group({name: d[None] > 0 for name, d in moments.diagonal.items()})
        for name, [mask] in used.items():
            fixed[name] = mask | zero_padded(fixed.get(name, mask), mask.shape).to(mask)
        return {"layers": layers, "fixed": fixed}

    def _make_filters(self) -> dict[str, Filter | Pull]:
        filters: dict[str, Filter | Pull] = {}
        modules = self.weights.modules()
        for name, kept in self._kept.get("layers", {}).items():
            if not (whole := as_layer(modules.get(name), kept["bias"], kept["unit"])):
                continue
            layer, columns = whole.only(lambda parameter: parameter.requires_grad and parameter.is_leaf)
            if layer.parameters:
                count, _, side = whole.shape
                projector = zero_padded(kept["projector"], (count, side, side)).to(layer.module.weight.device)
                if layer != whole:
                    # The basis without the frozen columns spans this, though it is no longer orthonormal.
                    part = projector[:, columns, columns]
                    projector = _extended(torch.zeros_like(part), part, threshold=1.0)
                filters[name] = InputFilter(layer, projector)
        groups = self.weights.groups()
        for name, mask in self.weights.with_untied_copies(self._kept.get("fixed", {})).items():
            if name in groups:
                parameters, shape = groups[name]
                filters[name] = DiagonalFilter(
                    parameters, (~zero_padded(mask, shape)).to(at_least_float32(parameters[0]))
                )
        return filters


def _extended(projector: Tensor, energy: Tensor, threshold: float) -> Tensor:
    """Add the leading directions of what ``projector`` leaves, until it holds that share of the energy."""
    held, moment = to_float64(projector), to_float64(energy)
    rest = torch.eye(held.shape[1], dtype=held.dtype) - held
    values, vectors = torch.linalg.eigh(rest @ moment @ rest)
    # They ascend, so the running sum is the energy left out if this direction is not added.
    allowed = max(1 - threshold, 1e-6) * moment.diagonal(dim1=1, dim2=2).sum(dim=1, keepdim=True)
    added = vectors * (values.cumsum(dim=1) > allowed)[:, None, :]
    # Rounding errors for inputs that are always 0 would lead to subnormal numbers, which are slow.
    return cast_like(F.hardshrink(held + added @ added.mT, 1e-12), energy)
