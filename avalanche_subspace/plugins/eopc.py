"""EOPC: end each experience on a path from the previous model to the new one."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from typing import Any, Literal

import torch
from avalanche.core import SupervisedPlugin
from avalanche.models.utils import is_multi_task_module
from torch import Tensor
from tqdm.auto import tqdm

from avalanche_subspace._checks import check_choice, check_counts
from avalanche_subspace._flat import flatten
from avalanche_subspace._isolation import derived_seed, private_randomness
from avalanche_subspace._state import PlainState
from avalanche_subspace.host.faults import request_final_evaluation, run_before_consumers
from avalanche_subspace.host.replay import find_memory
from avalanche_subspace.host.strategy import measuring, publish
from avalanche_subspace.paths import fitting
from avalanche_subspace.paths.ends import Ends, snapshot
from avalanche_subspace.paths.fourier import FourierPath
from avalanche_subspace.paths.settings import RECIPES, HeadStart, LateLoss, Noise, PathSettings, Sampling
from avalanche_subspace.plugins.exemplars import Class, Exemplars, classes_of
from avalanche_subspace.plugins.filtering import FilteringPlugin

_PATH_SETTINGS = tuple(field.name for field in fields(PathSettings))


class EOPCPlugin(PlainState, SupervisedPlugin):
    """After each experience but the first, fit a Fourier path from the previous model to the new
    one on the replay memory, and keep an average of points on it (Wen et al., ICML 2023).

    Args:
        recipe: where the settings left at None come from: our ``"default"``, the ``"paper"``, or
            its authors' ``"code"``. docs/eopc.md has the values.
        switch_point: λ*, from 0 (the previous model) to 1 (the new one). The loss changes from old
            classes to all here, and the points are averaged around it.
        head_start: the new classes' head rows at the start of the path: as ``"trained"``, as they
            were before the experience (``"previous"``), or drawn at random.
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
        radius: the norm of the noise added, across the path, during the fit.
        noise: whether that norm is exact (``"surface"``) or an upper bound (``"inside"``).
        ensemble_points: the number of points averaged.
        ensemble_width: the length of the interval of λ that they come from.
        ensemble_sampling: whether they are ``"random"`` or a ``"grid"``.
        ensemble_radius: the largest norm of the noise added to each.
        batch_size: by default, the strategy's.
        progress: whether to show a progress bar.

    Attributes:
        path: the latest path, or None before the first. ``path.point(at)`` gives the parameters that
            the experience changed, as one vector. It is not kept in checkpoints.
    """

    __module__ = "avalanche_subspace"
    _SETTINGS = (*_PATH_SETTINGS, "batch_size", "progress")

    def __init__(
        self,
        *,
        recipe: Literal["default", "paper", "code"] = "default",
        switch_point: float | None = None,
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
        radius: float | None = None,
        noise: Noise | None = None,
        ensemble_points: int | None = None,
        ensemble_width: float | None = None,
        ensemble_sampling: Sampling | None = None,
        ensemble_radius: float | None = None,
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
        for name, value in asdict(replace(RECIPES[recipe], **given)).items():
            setattr(self, name, value)
        self.batch_size = batch_size
        self.progress = progress
        self.path: FourierPath | None = None
        self._seen: set[Class] = set()
        self._start: dict[str, Tensor] | None = None

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        find_memory(strategy)
        run_before_consumers(strategy, self, FilteringPlugin)

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        # The head has grown by now, so this is the previous model already expanded.
        self._start = snapshot(strategy.model) if self._seen else None

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        current = classes_of(strategy.experience.dataset, is_multi_task_module(strategy.model))
        start, self._start = self._start, None
        if start is not None and (ends := Ends(strategy.model, start)).parameters:
            settings = PathSettings(**{name: getattr(self, name) for name in _PATH_SETTINGS})
            with private_randomness(derived_seed("eopc", strategy.clock.train_exp_counter)):
                self._move_along_path(strategy, ends, current, settings)
            request_final_evaluation(strategy)
        self._seen.update(current)

    def _move_along_path(
        self, strategy: Any, ends: Ends, current: list[Class], settings: PathSettings
    ) -> None:
        experience = strategy.clock.train_exp_counter
        trained_norm = flatten(strategy.model.parameters()).norm()
        try:
            with measuring(strategy.model):
                exemplars = Exemplars(
                    strategy, self._seen, current, self.batch_size or strategy.train_mb_size
                )
                before = exemplars.accuracies()
                if settings.head_start != "previous" and not self._seen.issuperset(current):
                    rows = exemplars.new_rows(ends.parameters)
                    if not rows:
                        warnings.warn(_NO_NEW_ROWS, stacklevel=2)
                    ends.start_new_rows(rows, settings.head_start, settings.head_scale)
                path = FourierPath(
                    list(ends.start.values()), list(ends.end.values()), frequencies=settings.frequencies
                )
                epochs = fitting.fit(path, ends, exemplars.shuffled, settings)
                bar = tqdm(
                    epochs, "EOPC", settings.epochs, leave=False, unit="epoch", disable=not self.progress
                )
                for epoch, loss in enumerate(bar):
                    bar.set_postfix(loss=loss, refresh=False)
                    publish(strategy, self, {"EOPC/loss": loss}, (experience - 1) * settings.epochs + epoch)
        except FloatingPointError as error:
            raise FloatingPointError(f"{error} after experience {experience}. Try a lower lr.") from error
        finally:
            ends.load_end()

        fitting.load_ensemble(path, ends, settings)
        self.path = path
        with measuring(strategy.model):
            after = exemplars.accuracies()
        moved = torch.dist(flatten(ends.parameters.values()), flatten(ends.end.values())) / trained_norm
        values = {"EOPC/relative_weight_change": moved.item()}
        for side in before:
            values[f"EOPC/memory_accuracy_{side}_before"] = before[side]
            values[f"EOPC/memory_accuracy_{side}_after"] = after[side]
        publish(strategy, self, values, experience)

    def _save(self) -> dict[str, Any]:
        return {"seen": [list(label) for label in sorted(self._seen)], "start": self._start}

    def _load(self, data: dict[str, Any]) -> None:
        self._seen = {(task, label) for task, label in data["seen"]}
        self._start = data["start"]


_NO_NEW_ROWS = (
    "EOPCPlugin found no weights that only the new classes use, so head_start has no effect. "
    "If the model ends in a softmax, return the logits instead."
)
