"""Keep later experiences out of the directions in which earlier ones are sharp."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from avalanche_subspace._checks import check_choice, check_counts, check_range
from avalanche_subspace._flat import grown
from avalanche_subspace.curvature import krylov
from avalanche_subspace.curvature.filters import DiagonalFilter, Filter, KroneckerFilter, LowRankFilter
from avalanche_subspace.curvature.kronecker import Layer, factorable_layers
from avalanche_subspace.curvature.solvers import warn_if_unconverged
from avalanche_subspace.host.faults import stable_parameters, with_stable_names
from avalanche_subspace.plugins import sampling
from avalanche_subspace.plugins.filtering import FilteringPlugin

_TOLERANCE = 1e-3


class SubspaceProtectionPlugin(FilteringPlugin):
    """Keep the curvature of past experiences, and take it out of each weight change.

    Each experience's curvature is scaled to a mean eigenvalue of 1, layer by layer, and added to a
    sum. Along an eigenvector of that sum with eigenvalue λ, a change is divided by 1 + strength · λ.

    Args:
        strength: more keeps old experiences better, and learns new ones more slowly.
        projection: ``"soft"``, as above, or ``"hard"``: directions with strength · λ > 1 are removed,
            and the rest pass whole.
        curvature: ``"kronecker"`` factors for each layer, or the ``"hessian"``'s top k eigenpairs.
        k: the number of those, for all past experiences together.
        samples: the number of an experience's samples that its curvature rests on.
        parameters: names or patterns of the parameters to protect. By default, all but the task heads.
        freeze_statistics: whether BatchNorm keeps, and trains with, the first experience's statistics.

    Attributes:
        treatment: for each parameter, ``"kronecker"``, ``"diagonal"``, ``"hessian"`` or ``"free"``.
            It is filled at the end of each experience.
    """

    __module__ = "avalanche_subspace"
    _SETTINGS = ("strength", "projection", "curvature", "k", "samples", "parameters", "freeze_statistics")
    _TAG = "Protection"

    def __init__(
        self,
        *,
        strength: float = 5.0,
        projection: Literal["soft", "hard"] = "soft",
        curvature: Literal["kronecker", "hessian"] = "kronecker",
        k: int = 50,
        samples: int = 2000,
        parameters: str | Sequence[str] | None = None,
        freeze_statistics: bool = True,
    ) -> None:
        super().__init__(samples, parameters, freeze_statistics)
        check_range(0, 1e12, strength=strength)
        check_choice("projection", projection, ("soft", "hard"))
        check_choice("curvature", curvature, ("kronecker", "hessian"))
        check_counts(k=k)
        self.strength = strength
        self.projection = projection
        self.curvature = curvature
        self.k = k

    def _gain(self, curvature: Tensor) -> Tensor:
        scaled = self.strength * curvature
        return 1 / (1 + scaled) if self.projection == "soft" else (scaled <= 1).to(scaled)

    def _check(self, strategy: Any) -> None:
        if self.curvature == "hessian":
            sampling.check_room(strategy, self.parameters, self.k, krylov.vectors_held(self.k) + 4 * self.k)
        else:
            super()._check(strategy)

    def _remember(self, strategy: Any, curvature: sampling.ExperienceCurvature) -> None:
        if self.curvature == "hessian":
            self._remember_hessian(strategy.model, curvature)
            return
        moments = self._moments(strategy, curvature)
        layers = factorable_layers(strategy.model, curvature.sampler.parameters)
        for name, outputs in moments.outputs.items():
            kept = self._kept.setdefault("layers", {}).setdefault(name, {"bias": layers[name].bias})
            kept["count"] = kept.get("count", 0) + 1
            for side, factor in (("outputs", outputs), ("inputs", moments.inputs[name])):
                _add_scaled(kept, side, factor, factor.diagonal(dim1=1, dim2=2).mean())
        rows = {name: diagonal[None] for name, diagonal in moments.diagonal.items()}
        for name, [diagonal] in with_stable_names(strategy.model, rows).items():
            _add_scaled(self._kept.setdefault("diagonal", {}), name, diagonal, diagonal.mean())

    def _remember_hessian(self, model: nn.Module, curvature: sampling.ExperienceCurvature) -> None:
        """Keeps R, whose k orthogonal rows give the sum as RᵀR."""
        hessian = curvature.sampler.fixed()
        pairs = krylov.solve(
            hessian,
            min(self.k, hessian.size),
            tolerance=_TOLERANCE,
            max_products=100 + 40 * self.k,
            generator=curvature.sampler.generator,
        ).subspace
        warn_if_unconverged(pairs, _TOLERANCE)
        values = pairs.values.clamp(min=0)
        lengths = (values * hessian.size / values.sum()).nan_to_num(0.0).sqrt()
        new = with_stable_names(model, curvature.named(pairs).by_parameter())
        old = self._kept.get("hessian", {})
        shapes = {name: block.shape[1:] for name, block in (old | new).items()}
        stacked = lengths[:, None] * _as_rows(new, shapes).to(lengths)
        if old:
            stacked = torch.cat([stacked, _as_rows(old, shapes).to(stacked)])
        rotation = krylov.descending_eigh(stacked @ stacked.T)[1][: self.k]
        blocks = (rotation @ stacked).split([shape.numel() for shape in shapes.values()], dim=1)
        self._kept["hessian"] = {
            name: block.reshape(len(block), *shape).clone()
            for (name, shape), block in zip(shapes.items(), blocks, strict=True)
        }

    def _make_filters(self, model: nn.Module) -> dict[str, Filter]:
        filters: dict[str, Filter] = {}
        modules, groups = dict(model.named_modules()), stable_parameters(model)
        for name, kept in self._kept.get("layers", {}).items():
            if name in modules:
                layer = Layer(modules[name], kept["bias"])
                count, *sides = layer.shape
                outputs, inputs = (
                    grown(kept[key], (count, side, side)).to(layer.module.weight.device)
                    for key, side in zip(("outputs", "inputs"), sides, strict=True)
                )
                filters[name] = KroneckerFilter(layer, outputs / kept["count"], inputs, self._gain)
        for name, diagonal in self._kept.get("diagonal", {}).items():
            if name in groups:
                parameters, shape = groups[name]
                gains = self._gain(grown(diagonal, shape)).to(parameters[0].device)
                filters[name] = DiagonalFilter(parameters, gains)
        if blocks := {name: b for name, b in self._kept.get("hessian", {}).items() if name in groups}:
            parameters = [parameter for name in blocks for parameter in groups[name][0]]
            rows = _as_rows(blocks, {name: groups[name][1] for name in blocks}).to(parameters[0])
            lengths = rows.norm(dim=1)
            # Rows beyond the rank of the sum are rounding errors, and not orthogonal to the others.
            real = lengths > 1e-2 * lengths.max()
            rows, lengths = rows[real], lengths[real]
            filters[""] = LowRankFilter(parameters, rows / lengths[:, None], self._gain(lengths.square()))
        return filters


def _add_scaled(totals: dict[str, Any], key: str, term: Tensor, scale: Tensor) -> None:
    term = term / scale if scale > 0 else term
    totals[key] = term + grown(totals[key], term.shape).to(term) if key in totals else term


def _as_rows(blocks: dict[str, Tensor], shapes: dict[str, torch.Size]) -> Tensor:
    """Side by side in these shapes, with zeros for what the blocks lack."""
    first = next(iter(blocks.values()))
    columns = (
        grown(blocks[name], (len(first), *shape)) if name in blocks else first.new_zeros(len(first), *shape)
        for name, shape in shapes.items()
    )
    return torch.cat([column.reshape(len(first), -1) for column in columns], dim=1)
