"""EOPC: end each experience on a path from the previous model to the new one."""

import inspect
from dataclasses import asdict, fields, replace
from typing import Any, Literal

from avalanche.models.utils import is_multi_task_module
from torch import Tensor

from avalanche_subspace.core.checks import check_choice, check_counts, refuse_unused
from avalanche_subspace.core.endpoints import Endpoints, snapshot
from avalanche_subspace.core.isolation import derived_seed, private_randomness
from avalanche_subspace.core.state import Arguments, StateDict
from avalanche_subspace.hosts.avalanche.exemplars import Exemplars
from avalanche_subspace.hosts.avalanche.faults import request_final_evaluation, run_before_consumers
from avalanche_subspace.hosts.avalanche.labels import Class, classes_of
from avalanche_subspace.hosts.avalanche.replay import check_classifies, find_memory
from avalanche_subspace.hosts.avalanche.strategy import Strategy, measuring, publish
from avalanche_subspace.hosts.avalanche.support import Need
from avalanche_subspace.hosts.avalanche.weights import AvalancheWeights
from avalanche_subspace.methods.eopc.budget import MOST_EPOCHS
from avalanche_subspace.methods.eopc.connect import PathResult, connect
from avalanche_subspace.paths.base import Path
from avalanche_subspace.paths.pictures import Landscape
from avalanche_subspace.paths.settings import RECIPES, PathSettings, recipe_for, with_settings
from avalanche_subspace.plugins.base import Plugin

_PATH_SETTINGS = tuple(field.name for field in fields(PathSettings))


class EOPCPlugin(Plugin):
    """After each experience but the first, stop on a path from the previous model to the new one.

    This is the method of Wen et al., "Optimizing Mode Connectivity for Class Incremental Learning" (ICML
    2023). For each tensor, with v the previous weights, w the new ones and ωₙ = (4n + 1)·π/2, the path is

        (1 − λ + Σ aₙ cos ωₙλ)·v + (λ + Σ bₙ sin ωₙλ)·w

    Only a and b are fitted, on the replay memory, by steps that keep both ends exact. The loss at λ is
    (|λ − 0.5| + 0.1) times the cross-entropy, plus 1 − the cosine to a teacher's features. Before the switch
    point λ* it covers the old samples and the teacher is v, and from there on it is w. The model keeps the
    average of some points around λ*. Dropout is off, and BatchNorm's statistics follow the straight line.

    With ``"auto"``, the head's start and the stop are chosen on probes, which are exemplars blended with up
    to 40 % of another. The strategy's own weights stay unless a stop beats them by a standard error.

    The probes may be unable to choose. They are *memorised* if the old classes' probes have risen since v:
    by a standard error, or at all if they still score below the new classes'. The new rows then start as
    trained, and the stop is the earliest from 0.6 on that costs the probes at most 1.5 points.

    A fit of five epochs or more can start from a random head. It does so if memorised probes favour the new
    classes, or if a *ridge* lies between v and w: halfway along the line, the old classes have lost over a
    quarter of w's score. The new rows then have 1.25 times their trained size, and the stop is 0.75. If that
    costs the probes over 3 points, it tries 0.85 and 0.9, and then keeps w.

    The ``budget`` goes to the probes first, and what is left goes to the fit. So the path is the straight
    line after a short training. If the budget cannot pay for 32 probes, the plugin warns and changes nothing.
    Its cost is counted in passes through the network, and not timed, so that a run can be repeated.

    Classes that the memory lacks, or that come back, are drawn from the experience for the fit. iCaRL's
    exemplars, means and teacher follow the weights that EOPC leaves, and DER's stored logits do not.

    It logs ``EOPC/loss`` for each epoch of the fit. For each experience it logs ``switch_point`` (1 if it
    kept w), ``head_starts_trained``, ``memorised``, ``ridge``, ``probes``, ``epochs``,
    ``relative_weight_change`` and ``memory_accuracy_…``, which a short budget measures on part of the memory.

    Args:
        recipe: where the other settings come from: our ``"default"``, the ``"paper"``, or its authors'
            ``"code"``.
        plot_path: whether to log a figure of loss and accuracy along the path and the straight line.
        plot_plane: whether to log one of the loss on a plane, with the path on it.
        batch_size: by default, the strategy's.
        progress: whether to show a progress bar.
        **settings: those of ``PathSettings``. Each takes the place of the recipe's value.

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

    NEEDS = (Need.SEVERAL_EXPERIENCES, Need.ONE_MODEL, Need.MOVABLE_WEIGHTS, Need.CLASS_SCORES)

    def __init__(
        self,
        *,
        recipe: Literal["default", "paper", "code"] = "default",
        plot_path: bool = False,
        plot_plane: bool = False,
        batch_size: int | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__()
        check_choice("recipe", recipe, tuple(RECIPES))
        if batch_size is not None:
            check_counts(batch_size=batch_size)
        given = {name: value for name, value in settings.items() if value is not None}
        of_recipe = recipe_for(recipe, given.get("family", "fourier"))
        self.__dict__.update(asdict(chosen := replace(of_recipe, **given)))
        for mode, names in chosen.unused().items():
            refuse_unused(vars(self), {name: getattr(of_recipe, name) for name in names}, mode)
        self.plot_path = plot_path
        self.plot_plane = plot_plane
        self.batch_size = batch_size
        self.progress = progress
        self.path: Path | None = None
        self.landscape: Landscape | None = None
        self._seen: set[Class] = set()
        self._start: dict[str, Tensor] | None = None
        self._trained = 0
        self._has_seen_batch = False

    # So that help() and the runner's checks see the settings as arguments.
    __init__.__signature__ = with_settings(inspect.signature(__init__))  # type: ignore[attr-defined]

    def before_training(self, strategy: Strategy, **kwargs: Any) -> None:
        super().before_training(strategy)
        find_memory(strategy)
        run_before_consumers(strategy, self)

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        # The head has grown by now, so this is the previous model already expanded.
        self._start = snapshot(AvalancheWeights(strategy.model)) if self._seen else None
        self._trained = 0

    def after_forward(self, strategy: Strategy, **kwargs: Any) -> None:
        if not self._has_seen_batch:
            check_classifies(strategy)
            self._has_seen_batch = True

    def after_training_iteration(self, strategy: Strategy, **kwargs: Any) -> None:
        self._trained += len(strategy.mb_y)

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        current = classes_of(strategy.experience.dataset, is_multi_task_module(strategy.model))
        start, self._start = self._start, None
        if (
            start is not None
            and (endpoints := Endpoints(AvalancheWeights(strategy.model), start=start)).parameters
        ):
            outcome = self._connect(strategy, endpoints, current, kwargs)
            if outcome.tensors is not None:  # Only now, since measuring puts the buffers back.
                endpoints.load(outcome.tensors)
            self.path, self.landscape = outcome.path, outcome.landscape
            self._log(strategy, outcome)
            request_final_evaluation(strategy)
        self._seen.update(current)

    def _connect(
        self, strategy: Strategy, endpoints: Endpoints, current: list[Class], train_arguments: Arguments
    ) -> PathResult:
        settings = PathSettings(**{name: getattr(self, name) for name in _PATH_SETTINGS})
        experience, batch_size = strategy.clock.train_exp_counter, self.batch_size or strategy.train_mb_size
        plane_points = 11 * self.plot_plane if self.plot_path or self.plot_plane else None
        with private_randomness(derived_seed("eopc", experience)), measuring(strategy.model):
            exemplars = Exemplars(strategy, self._seen, current, batch_size, train_arguments)
            try:
                return connect(
                    endpoints,
                    exemplars,
                    settings,
                    trained=self._trained,
                    plane_points=plane_points,
                    progress=self.progress,
                )
            except FloatingPointError as error:
                raise FloatingPointError(f"{error} after experience {experience}. Try a lower lr.") from error

    def _log(self, strategy: Strategy, outcome: PathResult) -> None:
        experience = strategy.clock.train_exp_counter
        most = (
            MOST_EPOCHS * outcome.path.stages if self._settings()["epochs"] == "auto" else len(outcome.losses)
        )
        for epoch, loss in enumerate(outcome.losses, start=(experience - 1) * most):
            publish(strategy, self, {"EOPC/loss": loss}, epoch)
        values: dict[str, object] = {}
        if outcome.landscape and self.plot_path:
            values["path"] = outcome.landscape.curves_figure()
        if outcome.landscape and self.plot_plane:
            values["plane"] = outcome.landscape.plane_figure()
        publish(
            strategy, self, {f"EOPC/{name}": v for name, v in (values | outcome.values).items()}, experience
        )

    def _settings(self) -> Arguments:
        """The recipe has gone into the others."""
        names = inspect.signature(EOPCPlugin).parameters
        return {name: getattr(self, name) for name in names if name != "recipe"}

    def _save(self) -> StateDict:
        seen = [list(label) for label in sorted(self._seen)]
        return {"seen": seen, "start": self._start, "trained": self._trained}

    def _load(self, data: StateDict) -> None:
        self._seen = {(task, label) for task, label in data["seen"]}
        self._start, self._trained = data["start"], data["trained"]
