"""EOPC for one task: initialise the new head, fit a path on the memory, and choose weights along it."""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor
from tqdm.auto import tqdm

from avalanche_subspace.core.endpoints import Endpoints
from avalanche_subspace.core.isolation import private_randomness
from avalanche_subspace.core.tensors import at_least_float32
from avalanche_subspace.methods.eopc import budget
from avalanche_subspace.methods.eopc.curvature_family import InterpolationPath
from avalanche_subspace.methods.eopc.selection import Selection, ValidationSet
from avalanche_subspace.paths import fitting
from avalanche_subspace.paths.base import MemoryBatch, Path
from avalanche_subspace.paths.loss_landscape import measure_landscape
from avalanche_subspace.paths.pictures import Landscape
from avalanche_subspace.paths.settings import PathSettings

# The plotted curves have a point at every 0.05 of λ.
_CURVE_POINTS = 21
# A model is ruined if its old and its new classes both keep less than this share of their accuracy.
_RUINED_SHARE = 0.5

_NO_NEW_ROWS = (
    "EOPCPlugin found no weights that only the new classes use, so head_start has no effect. "
    "If the model ends in a softmax, return the logits instead."
)
_BUDGET_TOO_SMALL = (
    "EOPCPlugin left the strategy's weights as they were. "
    "The experience trained on {samples} samples, and {budget:.2g} of that cost cannot pay for choosing a "
    "switch point. Raise budget, or give a switch_point."
)


class Memory(Protocol):
    """Exemplars of the old and the new classes, on which the live model can be run.

    ``hosts.avalanche.exemplars.Exemplars`` implements this protocol, and documents its members.
    """

    has_new_classes: bool
    size: int
    by_nearest_mean: bool

    def shuffled(self) -> Iterator[MemoryBatch]: ...
    def fixed(self, *, sharded: bool = True) -> Iterator[MemoryBatch]: ...
    def validation_set(self, count: int) -> ValidationSet: ...
    def accuracies(self, count: int) -> dict[str, float]: ...
    def new_rows(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]: ...


@dataclass(frozen=True)
class PathResult:
    """The result of EOPC for one task.

    Attributes:
        tensors: the model's new parameters and buffers, or None if it keeps the trained ones.
        path: the fitted path.
        landscape: the measurements for the figures, if they were asked for.
        metrics: the values to log, by their tags.
        losses: the mean loss in each epoch of the fit.
    """

    tensors: dict[str, Tensor] | None
    path: Path
    landscape: Landscape | None
    metrics: dict[str, float]
    losses: list[float]


def connect(
    endpoints: Endpoints,
    memory: Memory,
    settings: PathSettings,
    *,
    trained_samples: int,
    with_landscape: bool,
    plane_points: int,
    progress: bool,
) -> PathResult:
    """Run EOPC between the endpoints. The live model is left with its trained weights.

    Args:
        endpoints: the model before and after the task.
        memory: the exemplars to fit and validate on.
        settings: the settings, some of which may be ``"auto"``.
        trained_samples: the samples that the task trained on, over all its epochs, which sets the budget.
        with_landscape: whether to measure the loss landscape around the path.
        plane_points: the grid points on each side of that landscape's plane, or 0 for no plane.
        progress: whether to show progress bars.
    """
    endpoints.convert_to_float32()
    changed_share = _changed_share(endpoints)
    plan = budget.plan(settings, trained_samples, changed_share, memory.size, memory.by_nearest_mean)
    planned = _affordable_settings(plan, settings, trained_samples)
    accuracy_before = memory.accuracies(plan.accuracy_samples)
    new_rows = _new_rows(memory, endpoints, planned)
    try:
        validation = memory.validation_set(max(plan.validation_samples, 1))
        validation = replace(validation, old_exemplar_accuracy=accuracy_before["old"])
        selection = Selection(endpoints, new_rows, planned, validation, plan.candidates, progress)
        chosen = selection.choose_start()
        path, losses = _fit_path(endpoints, memory, chosen, progress)

        landscape = None
        if with_landscape:
            with private_randomness(0):  # Plotting must not change the result.
                landscape = measure_landscape(path, endpoints, memory.fixed, _CURVE_POINTS, plane_points)

        if planned.switch_point == "auto":
            switch_point = selection.choose_switch_point(path)
        elif settings.switch_point == "auto":  # The budget cannot pay for the choice.
            switch_point = 1.0
            endpoints.load_end()
        else:
            switch_point = chosen.switch
            fitting.load_ensemble(path, endpoints, chosen)

        if switch_point == 1 and settings.switch_point == "auto":
            accuracy_after = accuracy_before
            tensors = None
        else:
            accuracy_after = memory.accuracies(plan.accuracy_samples)
            tensors = _copy_live_tensors(endpoints)
            if losses:
                _refuse_ruined(accuracy_before, accuracy_after, chosen)
    finally:
        endpoints.load_end()

    change = 0.0 if tensors is None else _distance_from_end(endpoints, tensors)
    metrics = {"switch_point": switch_point, "relative_weight_change": change / fitting.end_norm(endpoints)}
    if settings.switch_point == "auto":
        metrics["memorised"] = float(selection.is_memorised)
        metrics["probes"] = plan.validation_samples
        metrics["ridge"] = float(selection.has_barrier)
    if settings.head_start == "auto":
        metrics["head_starts_trained"] = float(chosen.head_start == "trained")
    if settings.epochs == "auto":
        metrics["epochs"] = plan.epochs
    for group in accuracy_before:
        metrics[f"memory_accuracy_{group}_before"] = accuracy_before[group]
        metrics[f"memory_accuracy_{group}_after"] = accuracy_after[group]
    return PathResult(tensors, path, landscape, metrics, losses)


def _fit_path(
    endpoints: Endpoints, memory: Memory, settings: PathSettings, progress: bool
) -> tuple[Path, list[float]]:
    """Build and fit the path. Return it with the mean loss of each epoch."""
    path: Path
    if settings.family == "curvature":
        path = InterpolationPath(endpoints, memory.fixed(sharded=False))
    else:
        path = fitting.make_path(endpoints, settings)
    losses = fitting.fit(path, endpoints, memory.shuffled, settings)
    epochs = fitting.total_epochs(path, settings)
    return path, list(tqdm(losses, "EOPC", epochs, leave=False, unit="epoch", disable=not progress))


def _refuse_ruined(before: Mapping[str, float], after: Mapping[str, float], settings: PathSettings) -> None:
    """A fit may diverge and still end with a modest loss, if it leaves the model's units dead."""
    if all(after[group] < _RUINED_SHARE * before[group] for group in before):
        cause = "EOPC's fit has diverged"
        if settings.ensemble_radius:
            cause += f", or ensemble_radius={settings.ensemble_radius:g} is too large for this model"
        raise FloatingPointError(f"{cause}. It has lost both the old and the new classes")


def _changed_share(endpoints: Endpoints) -> float:
    """The share of the model's weights that training has changed."""
    count = sum(p.numel() for p in endpoints.weights.parameters().values() if p.is_floating_point())
    return sum(parameter.numel() for parameter in endpoints.parameters.values()) / count


def _copy_live_tensors(endpoints: Endpoints) -> dict[str, Tensor]:
    live = endpoints.weights.tensors()
    return {name: live[name].detach().clone() for name in (*endpoints.parameters, *endpoints.buffers)}


def _distance_from_end(endpoints: Endpoints, tensors: Mapping[str, Tensor]) -> float:
    offsets = (at_least_float32(tensors[name]) - endpoints.end[name] for name in endpoints.parameters)
    return math.hypot(*(offset.norm().item() for offset in offsets))


def _affordable_settings(
    plan: budget.BudgetPlan, settings: PathSettings, trained_samples: int
) -> PathSettings:
    """Reduce the settings to what the plan pays for."""
    if settings.epochs == "auto" and settings.is_fitted and not plan.epochs:
        settings = replace(settings, family="line")
    settings = replace(settings, epochs=plan.epochs)
    if plan.candidates:
        return settings
    if settings.switch_point != "auto":
        return replace(settings, head_start="trained") if settings.head_start == "auto" else settings
    # An unvalidated switch point, even one as late as 0.9, lowers some strategies' accuracy.
    warnings.warn(_BUDGET_TOO_SMALL.format(samples=trained_samples, budget=settings.budget), stacklevel=2)
    return replace(settings, family="line", epochs=0, switch_point=1.0, head_start="previous")


def _new_rows(memory: Memory, endpoints: Endpoints, settings: PathSettings) -> dict[str, Tensor]:
    if settings.head_start == "previous" or not memory.has_new_classes:
        return {}
    rows = memory.new_rows(endpoints.parameters)
    if not rows:
        warnings.warn(_NO_NEW_ROWS, stacklevel=2)
    return rows
