"""Saha, Garg and Roy, "Gradient Projection Memory for Continual Learning" (ICLR 2021)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace._checks import check_range
from avalanche_subspace._flat import grown
from avalanche_subspace.curvature.filters import DiagonalFilter, Filter, InputFilter
from avalanche_subspace.curvature.kronecker import Layer, factorable_layers
from avalanche_subspace.host.faults import stable_parameters, with_stable_names
from avalanche_subspace.plugins import sampling
from avalanche_subspace.plugins.filtering import FilteringPlugin


class GPMPlugin(FilteringPlugin):
    """Keep a basis of each layer's past inputs, and change no layer's response to it.

    Args:
        threshold: the share of an experience's input energy that the basis must hold. A list has one
            for each linear or convolutional layer in the model's order, and its last serves the rest.
        samples: the number of an experience's samples that extend the basis.
        parameters: names or patterns of the parameters to protect. By default, all but the task heads.
        freeze_statistics: whether BatchNorm keeps, and trains with, the first experience's statistics.

    Attributes:
        treatment: for each parameter, ``"inputs"``, ``"diagonal"`` (what it had after an experience
            is fixed) or ``"free"``. It is filled at the end of each experience.
    """

    __module__ = "avalanche_subspace"
    _SETTINGS = ("threshold", "samples", "parameters", "freeze_statistics")
    _TAG = "GPM"

    def __init__(
        self,
        *,
        threshold: float | Sequence[float] = (0.95, 0.99),
        samples: int = 300,
        parameters: str | Sequence[str] | None = None,
        freeze_statistics: bool = True,
    ) -> None:
        super().__init__(samples, parameters, freeze_statistics)
        self.threshold = list(threshold) if isinstance(threshold, Sequence) else [threshold]
        if not self.threshold:
            raise ValueError("threshold must have at least one value")
        for share in self.threshold:
            check_range(0, 1, threshold=share)

    def _check(self, strategy: Any) -> None:
        super()._check(strategy)
        if not (layers := self._candidate_layers(strategy)):
            raise ValueError("GPMPlugin found no linear or convolutional layer to protect")
        if len(self.threshold) > max(len(layers), 2):
            raise ValueError(
                f"threshold has {len(self.threshold)} values, for the layers {', '.join(layers)}"
            )

    def _remember(self, strategy: Any, curvature: sampling.ExperienceCurvature) -> None:
        moments = self._moments(strategy, curvature)
        kept = self._kept.setdefault("layers", {})
        layers = factorable_layers(strategy.model, curvature.sampler.parameters)
        for index, name in enumerate(name for name in layers if name in moments.inputs):
            energy = moments.inputs[name]
            before = (
                grown(kept[name]["projector"], energy.shape) if name in kept else torch.zeros_like(energy)
            )
            threshold = self.threshold[min(index, len(self.threshold) - 1)]
            kept[name] = {"bias": layers[name].bias, "projector": _extended(before, energy, threshold)}
        used = with_stable_names(strategy.model, {name: d[None] > 0 for name, d in moments.diagonal.items()})
        fixed = self._kept.setdefault("fixed", {})
        for name, [mask] in used.items():
            fixed[name] = mask | grown(fixed.get(name, mask), mask.shape).to(mask)

    def _make_filters(self, model: nn.Module) -> dict[str, Filter]:
        filters: dict[str, Filter] = {}
        modules, groups = dict(model.named_modules()), stable_parameters(model)
        for name, kept in self._kept["layers"].items():
            if name in modules:
                layer = Layer(modules[name], kept["bias"])
                count, _, side = layer.shape
                projector = grown(kept["projector"], (count, side, side))
                filters[name] = InputFilter(layer, projector.to(layer.module.weight.device))
        for name, mask in self._kept["fixed"].items():
            if name in groups:
                parameters, shape = groups[name]
                filters[name] = DiagonalFilter(parameters, (~grown(mask, shape)).to(parameters[0]))
        return filters


def _extended(projector: Tensor, energy: Tensor, threshold: float) -> Tensor:
    """Add the leading directions of what ``projector`` leaves, until it holds that share of the energy."""
    held, moment = (matrix.to("cpu", torch.float64) for matrix in (projector, energy))
    rest = torch.eye(held.shape[1], dtype=held.dtype) - held
    values, vectors = torch.linalg.eigh(rest @ moment @ rest)
    # They ascend, so the running sum is the energy left out if this direction is not added.
    allowed = max(1 - threshold, 1e-6) * moment.diagonal(dim1=1, dim2=2).sum(dim=1, keepdim=True)
    added = vectors * (values.cumsum(dim=1) > allowed)[:, None, :]
    # Rounding errors for inputs that are always 0 would lead to subnormal numbers, which are slow.
    return F.hardshrink(held + added @ added.mT, 1e-12).to(energy)
