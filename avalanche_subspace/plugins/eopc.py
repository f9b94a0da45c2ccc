"""EOPC: end each experience on a path from the previous model to the new one."""

from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from typing import Any, Literal

from avalanche.models.utils import is_multi_task_module
from torch import Tensor

from avalanche_subspace._checks import check_choice, check_counts
from avalanche_subspace._isolation import derived_seed, private_randomness
from avalanche_subspace.host.exemplars import Class, Exemplars, classes_of
from avalanche_subspace.host.faults import request_final_evaluation, run_before_consumers
from avalanche_subspace.host.objective import Collate
from avalanche_subspace.host.replay import check_classifies, find_memory
from avalanche_subspace.host.strategy import Strategy, measuring, publish
from avalanche_subspace.host.support import Need
from avalanche_subspace.host.weights import AvalancheWeights
from avalanche_subspace.paths.base import Path
from avalanche_subspace.paths.ends import Ends, snapshot
from avalanche_subspace.paths.eopc import Outcome, connect
from avalanche_subspace.paths.pictures import Landscape
from avalanche_subspace.paths.settings import (
    RECIPES,
    Family,
    HeadStart,
    LateLoss,
    Noise,
    PathSettings,
    RadiusUnit,
    Sampling,
    recipe_for,
)
from avalanche_subspace.plugins.base import Adapter
from avalanche_subspace.plugins.filtering import FilteringPlugin

_PATH_SETTINGS = tuple(field.name for field in fields(PathSettings))


class EOPCPlugin(Adapter):
    """After each experience but the first, fit a Fourier path from the previous model to the new
    one on the replay memory, and keep an average of points on it (Wen et al., ICML 2023).

    Args:
        recipe: where the settings left at None come from: our ``"default"``, the ``"paper"``, or
            its authors' ``"code"``. docs/eopc.md has the values.
        family: ``"fourier"``, or a path to compare it with: the straight ``"line"``, a polygonal
            ``"chain"``, a ``"bezier"`` curve, one with two bends (``"bezier2"``), a ``"simplex"``, or
            the ``"curvature"`` path, which needs no fit. The line has done as well as any of them.
        switch_point: λ*, from 0 (the previous model) to 1 (the new one). The loss changes from old
            classes to all here, and the points are averaged around it. ``"auto"`` chooses it
            for each experience, and may keep the new model.
        head_start: the new classes' head rows at the start of the path: as ``"trained"``, as they
            were before the experience (``"previous"``), the better of those (``"auto"``), or drawn
            at random.
        head_scale: the scale of the ``"uniform"`` and ``"normal"`` head starts.
        frequencies: the number of Fourier terms.
        epochs: passes over the memory. With 0 the path is the straight line.
        lr: the step size for the coefficients.
        lr_milestones: the epochs at which it is divided by ten.
        weight_decay: decay of the coefficients.
        gradient_clamp: the bound on each weight's gradient.
        points: the values of λ in each step.
        sampling: whether they are ``"random"`` or a fixed ``"grid"``.
        late_loss: the samples in the cross-entropy from λ* on.
        feature_weight: the weight of the cosine distance to the two end models' features.
        area_weight: the weight of the simplex's reward for the area between its bends.
        radius: the norm of the noise added, across the path, during the fit.
        noise: whether that norm is exact (``"surface"``) or an upper bound (``"inside"``).
        ensemble_points: the number of points averaged.
        ensemble_width: the length of the interval of λ that they come from.
        ensemble_sampling: whether they are ``"random"`` or a ``"grid"``.
        ensemble_radius: the largest norm of the noise added to each.
        radius_unit: whether both radii are ``"relative"`` to the norm of the weights, or ``"absolute"``.
        plot_path: whether to log a figure of loss and accuracy along the path and the straight line.
        plot_plane: whether to log one of the loss on a plane, with the path on it.
        batch_size: by default, the strategy's.
        progress: whether to show a progress bar.

    Attributes:
        path: the latest path, or None before the first. ``path.point(at)`` gives the parameters that
            the experience changed, as one vector. It is not kept in checkpoints.
        landscape: the numbers behind the latest figures, or None. Nor is this.

    Examples:
        >>> plugin = EOPCPlugin(progress=False)
        >>> strategy = Replay(model=model, optimizer=optimizer, mem_size=20, plugins=[plugin], **options)
        >>> metrics = strategy.train(benchmark.train_stream)
        >>> 0 < metrics["EOPC/switch_point"] <= 1
        True
    """

    _SETTINGS = (*_PATH_SETTINGS, "plot_path", "plot_plane", "batch_size", "progress")
    _NEEDS = (Need.SEVERAL_EXPERIENCES, Need.ONE_MODEL, Need.FREE_WEIGHTS, Need.CLASS_SCORES)

    def __init__(
        self,
        *,
        recipe: Literal["default", "paper", "code"] = "default",
        family: Family = "fourier",
        switch_point: float | Literal["auto"] | None = None,
        head_start: HeadStart | None = None,
        head_scale: float | None = None,
        frequencies: int | None = None,
        epochs: int | None = None,
        lr: float | None = None,
        lr_milestones: Sequence[int] | None = None,
        weight_decay: float | None = None,
        gradient_clamp: float | None = None,
        points: int | None = None,
        sampling: Sampling | None = None,
        late_loss: LateLoss | None = None,
        feature_weight: float | None = None,
        area_weight: float | None = None,
        radius: float | None = None,
        noise: Noise | None = None,
        ensemble_points: int | None = None,
        ensemble_width: float | None = None,
        ensemble_sampling: Sampling | None = None,
        ensemble_radius: float | None = None,
        radius_unit: RadiusUnit | None = None,
        plot_path: bool = False,
        plot_plane: bool = False,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> None:
        given = {
            name: value for name, value in locals().items() if name in _PATH_SETTINGS and value is not None
        }
        super().__init__()
        check_choice("recipe", recipe, tuple(RECIPES))
        if batch_size is not None:
            check_counts(batch_size=batch_size)
        for name, value in asdict(replace(recipe_for(recipe, family), **given)).items():
            setattr(self, name, value)
        self.plot_path = plot_path
        self.plot_plane = plot_plane
        self.batch_size = batch_size
        self.progress = progress
        self.path: Path | None = None
        self.landscape: Landscape | None = None
        self._seen: set[Class] = set()
        self._start: dict[str, Tensor] | None = None
        self._has_seen_batch = False

    def before_training(self, strategy: Strategy, **kwargs: Any) -> None:
        super().before_training(strategy)
        find_memory(strategy)
        run_before_consumers(strategy, self, FilteringPlugin)

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        # The head has grown by now, so this is the previous model already expanded.
        self._start = snapshot(strategy.model) if self._seen else None

    def after_forward(self, strategy: Strategy, **kwargs: Any) -> None:
        if not self._has_seen_batch:
            check_classifies(strategy)
            self._has_seen_batch = True

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        current = classes_of(strategy.experience.dataset, is_multi_task_module(strategy.model))
        start, self._start = self._start, None
        if start is not None and (ends := Ends(strategy.model, start)).parameters:
            outcome = self._connect(strategy, ends, current, kwargs.get("collate_fn"))
            ends.load(outcome.weights, outcome.place)  # Only now, since measuring puts the buffers back.
            self.path, self.landscape = outcome.path, outcome.landscape
            self._log(strategy, outcome)
            request_final_evaluation(strategy)
        self._seen.update(current)

    def _connect(
        self, strategy: Strategy, ends: Ends, current: list[Class], collate: Collate | None
    ) -> Outcome:
        settings = PathSettings(**{name: getattr(self, name) for name in _PATH_SETTINGS})
        experience, batch_size = strategy.clock.train_exp_counter, self.batch_size or strategy.train_mb_size
        plane_points = 11 * self.plot_plane if self.plot_path or self.plot_plane else None
        with private_randomness(derived_seed("eopc", experience)), measuring(strategy.model):
            exemplars = Exemplars(strategy, self._seen, current, batch_size, collate)
            try:
                return connect(
                    AvalancheWeights(strategy.model),
                    ends,
                    exemplars,
                    settings,
                    plane_points=plane_points,
                    progress=self.progress,
                )
            except FloatingPointError as error:
                raise FloatingPointError(f"{error} after experience {experience}. Try a lower lr.") from error

    def _log(self, strategy: Strategy, outcome: Outcome) -> None:
        experience = strategy.clock.train_exp_counter
        for epoch, loss in enumerate(outcome.losses, start=(experience - 1) * len(outcome.losses)):
            publish(strategy, self, {"EOPC/loss": loss}, epoch)
        values: dict[str, Any] = {}
        if outcome.landscape and self.plot_path:
            values["path"] = outcome.landscape.curves_figure()
        if outcome.landscape and self.plot_plane:
            values["plane"] = outcome.landscape.plane_figure()
        publish(
            strategy, self, {f"EOPC/{name}": v for name, v in (values | outcome.values).items()}, experience
        )

    def _save(self) -> dict[str, Any]:
        return {"seen": [list(label) for label in sorted(self._seen)], "start": self._start}

    def _load(self, data: dict[str, Any]) -> None:
        self._seen = {(task, label) for task, label in data["seen"]}
        self._start = data["start"]
