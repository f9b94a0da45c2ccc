"""Log the top of the Hessian's spectrum, and how its subspace turns."""

from collections.abc import Sequence
from typing import Any

import hessian_eigenthings
import torch
from avalanche.core import SupervisedPlugin
from matplotlib.figure import Figure
from torch import Tensor

from avalanche_subspace._checks import check_counts, check_range
from avalanche_subspace._state import PlainState
from avalanche_subspace.curvature import Hessian, Subspace, krylov
from avalanche_subspace.curvature.solvers import warn_if_unconverged
from avalanche_subspace.curvature.subspace import blockwise_overlap
from avalanche_subspace.host.faults import with_stable_names
from avalanche_subspace.host.strategy import publish
from avalanche_subspace.plugins import sampling
from avalanche_subspace.plugins.projection import SubspaceProjectionPlugin

Blocks = dict[str, Tensor]


class HessianSpectrumPlugin(PlainState, SupervisedPlugin):
    """Measure the top 2k eigenpairs of the current experience's Hessian, without changing training.

    Beside a ``SubspaceProjectionPlugin`` it covers the same parameters, starts each solve from
    that plugin's basis, and logs how good that basis was.

    Args:
        k: the size of the top subspace. The next k pairs are measured too.
        every: the steps between measurements. Each experience's first step is always measured.
        samples: the number of samples, fixed for an experience, that the Hessian rests on.
        parameters: names or patterns of the parameters to cover. By default, all but the task heads.
        tolerance: the largest ‖Hv − λv‖ / |λ| to accept.
        max_bases: keep the first bases of only this many experiences, the earliest, to log
            overlaps with. Each takes 2k numbers a weight.
        trace: also log the Hessian's trace at the end of each experience.
        density: also log a figure of its spectral density then.

    Attributes:
        basis: the top k subspace of the latest measurement, or None before the first.
    """

    __module__ = "avalanche_subspace"
    _SETTINGS = ("k", "every", "samples", "parameters", "tolerance", "max_bases", "trace", "density")

    def __init__(
        self,
        *,
        k: int = 10,
        every: int = 100,
        samples: int = 2000,
        parameters: str | Sequence[str] | None = None,
        tolerance: float = 0.01,
        max_bases: int | None = None,
        trace: bool = False,
        density: bool = False,
    ) -> None:
        super().__init__()
        check_counts(k=k, every=every, samples=samples)
        check_range(0, 1, tolerance=tolerance)
        if max_bases is not None:
            check_counts(0, max_bases=max_bases)
        self.k = k
        self.every = every
        self.samples = samples
        self.parameters = sampling.as_patterns(parameters)
        self.tolerance = tolerance
        self.max_bases = max_bases
        self.trace = trace
        self.density = density
        self.basis: Subspace | None = None
        self._first_bases: dict[int, dict[str, Blocks]] = {}
        self._curvature: sampling.ExperienceCurvature | None = None
        self._resumed: dict[str, Any] | None = None
        self._gradient: Tensor | None = None
        self._checked = False

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        if not self._checked:
            held = krylov.vectors_held(2 * self.k) + 3 * self.k
            sampling.check_room(strategy, self._patterns(strategy), self.k, held)
            self._checked = True

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._curvature = self._resumed = None

    def after_backward(self, strategy: Any, **kwargs: Any) -> None:
        # Read now, before a projection rewrites it; measured later, when that one's basis is current.
        if strategy.clock.train_exp_iterations % self.every == 0:
            self._gradient = self._current_curvature(strategy).gradient()

    def before_update(self, strategy: Any, **kwargs: Any) -> None:
        if self._gradient is not None:
            gradient, self._gradient = self._gradient, None
            with sampling.naming_the_step(strategy):
                values = self._measure(strategy, gradient)
            publish(strategy, self, values, strategy.clock.train_iterations)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if self.trace or self.density:
            hessian = self._current_curvature(strategy).sampler.fixed()
            values: dict[str, Any] = {}
            if self.trace:
                values["Hessian/trace"] = hessian_eigenthings.trace(hessian, seed=0).estimate
            if self.density:
                values["Hessian/spectral_density"] = _density_figure(hessian)
            publish(strategy, self, values, strategy.clock.train_exp_counter)
        self._curvature = self._resumed = None

    def _patterns(self, strategy: Any) -> list[str] | None:
        projection = _projection(strategy)
        return self.parameters or (projection.parameters if projection else None)

    def _current_curvature(self, strategy: Any) -> sampling.ExperienceCurvature:
        if self._curvature is None or not self._curvature.is_current():
            self._curvature = sampling.ExperienceCurvature(
                strategy, self._patterns(strategy), self.k, self.samples, "spectrum", self._resumed
            )
            self._resumed = None
        return self._curvature

    def _measure(self, strategy: Any, gradient: Tensor) -> dict[str, float]:
        curvature = self._current_curvature(strategy)
        hessian = curvature.sampler.fixed()
        projection = _projection(strategy)
        tracked = projection.basis if projection else None
        if tracked and tracked.names != tuple(curvature.sampler.parameters):
            tracked = None
        pairs = krylov.solve(
            hessian,
            min(2 * self.k, hessian.size),
            tolerance=self.tolerance,
            max_products=100 + 40 * self.k,
            generator=curvature.sampler.generator,
            hint=tracked.vectors if tracked else None,
        ).subspace
        warn_if_unconverged(pairs, self.tolerance)
        pairs = curvature.named(pairs)
        self.basis = top = pairs[: self.k]

        eigenvalues = pairs.values.tolist()
        share = (top.vectors @ gradient).square().sum() / gradient.square().sum()
        values = {
            "Hessian/dominant_share": share.nan_to_num().item(),
            "Hessian/residual": pairs.residual or 0.0,
        }
        if len(eigenvalues) > self.k:
            values["Hessian/gap"] = eigenvalues[self.k - 1] - eigenvalues[self.k]
        if tracked:
            values["Hessian/projection_overlap"] = top.overlap(tracked)
        for rank, value in enumerate(eigenvalues, start=1):
            values[f"Hessian_eigenvalues_{'top' if rank <= self.k else 'next'}/{rank:03}"] = value
        return values | self._overlaps(strategy, {"top": top, "next": pairs[self.k :]})

    def _overlaps(self, strategy: Any, parts: dict[str, Subspace]) -> dict[str, float]:
        current = {
            name: with_stable_names(strategy.model, part.by_parameter())
            for name, part in parts.items()
            if len(part.values)
        }
        if self.max_bases is None or len(self._first_bases) < self.max_bases:
            kept = {
                name: {key: block.to("cpu", copy=True) for key, block in blocks.items()}
                for name, blocks in current.items()
            }
            self._first_bases.setdefault(strategy.clock.train_exp_counter, kept)
        return {
            f"Hessian_overlap_{name}/Exp{experience:03}": blockwise_overlap(current[name], first[name])
            for experience, first in self._first_bases.items()
            for name in current
            if name in first
        }

    def _save(self) -> dict[str, Any]:
        sampler = self._curvature.sampler.state_dict() if self._curvature else self._resumed
        basis = sampling.save_basis(self.basis)
        return {"basis": basis, "first_bases": self._first_bases, "sampler": sampler}

    def _load(self, data: dict[str, Any]) -> None:
        self.basis = sampling.load_basis(data["basis"])
        self._resumed = data.get("sampler")
        self._first_bases = data["first_bases"]


def _projection(strategy: Any) -> SubspaceProjectionPlugin | None:
    return next((plugin for plugin in strategy.plugins if isinstance(plugin, SubspaceProjectionPlugin)), None)


def _density_figure(hessian: Hessian) -> Figure:
    result = hessian_eigenthings.spectral_density(
        hessian, num_runs=3, lanczos_steps=min(50, hessian.size), num_grid_points=1000, seed=0
    )
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(result.grid.cpu(), torch.clamp(result.density.cpu(), min=1e-9))
    axes.set(xlabel="eigenvalue", ylabel="density")
    return figure
