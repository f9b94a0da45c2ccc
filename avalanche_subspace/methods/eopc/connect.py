"""EOPC from start to finish: choose a start, fit a path on the memory, and stop somewhere along it."""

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
from avalanche_subspace.methods.eopc.selection import Probes, Selection
from avalanche_subspace.paths import fitting
from avalanche_subspace.paths.base import MemoryBatch, Path
from avalanche_subspace.paths.loss_landscape import survey
from avalanche_subspace.paths.pictures import Landscape
from avalanche_subspace.paths.settings import PathSettings

_NO_NEW_ROWS = (
    "EOPCPlugin found no weights that only the new classes use, so head_start has no effect. "
    "If the model ends in a softmax, return the logits instead."
)
_TOO_SHORT = (
    "EOPCPlugin left the strategy's weights as they were. The experience trained on {trained} samples, and "
    "{budget:.2g} of that cost cannot pay for choosing a stop. Raise budget, or give a switch_point."
)


class Memory(Protocol):
    """Samples of the old and the new classes, and the live model's view of them."""

    has_new_classes: bool
    size: int
    by_nearest_mean: bool

    def shuffled(self) -> Iterator[MemoryBatch]: ...
    def fixed(self, *, shared: bool = True) -> Iterator[MemoryBatch]: ...
    def probes(self, count: int) -> Probes: ...
    def accuracies(self, count: int) -> dict[str, float]: ...
    def new_rows(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]: ...


@dataclass(frozen=True)
class PathResult:
    """What EOPC found. ``tensors`` are the model's new values, or None if it keeps its own."""

    tensors: dict[str, Tensor] | None
    path: Path
    landscape: Landscape | None
    values: dict[str, float]
    losses: list[float]


def connect(
    endpoints: Endpoints,
    memory: Memory,
    settings: PathSettings,
    *,
    trained: int,
    plane_points: int | None,
    progress: bool,
) -> PathResult:
    """The model is left at the path's end. With ``plane_points`` at None, no landscape is measured.

    ``trained`` counts the samples that the experience trained on, each time.
    """
    endpoints.convert_to_float32()
    plan = budget.plan(settings, trained, _changed_share(endpoints), memory.size, memory.by_nearest_mean)
    planned, landscape = _within(plan, settings, trained), None
    before = memory.accuracies(plan.measured)
    rows = _new_rows(memory, endpoints, planned)
    try:
        probes = replace(memory.probes(max(plan.probes, 1)), old_exemplar_accuracy=before["old"])
        selection = Selection(endpoints, rows, planned, probes, plan.places, progress)
        chosen = selection.choose_start()
        if chosen.family == "curvature":
            path: Path = InterpolationPath(endpoints, memory.fixed(shared=False))
        else:
            path = fitting.make_path(endpoints, chosen)
        epochs, total = (
            fitting.fit(path, endpoints, memory.shuffled, chosen),
            fitting.total_epochs(path, chosen),
        )
        losses = list(tqdm(epochs, "EOPC", total, leave=False, unit="epoch", disable=not progress))
        if plane_points is not None:
            with private_randomness(0):
                landscape = survey(path, endpoints, memory.fixed, 21, plane_points)
        if planned.switch_point == "auto":
            stop = selection.choose_stop(path)
        elif settings.switch_point == "auto":
            stop = 1.0
            endpoints.load_end()
        else:
            stop = chosen.switch
            fitting.load_ensemble(path, endpoints, chosen)
        stays = stop == 1 and settings.switch_point == "auto"
        after = before if stays else memory.accuracies(plan.measured)
        tensors = None if stays else _live_values(endpoints)
    finally:
        endpoints.load_end()

    change = 0.0 if tensors is None else _distance_from_end(endpoints, tensors)
    values = {"switch_point": stop, "relative_weight_change": change / fitting.end_norm(endpoints)}
    if settings.switch_point == "auto":
        values |= {"memorised": float(selection.memorised), "probes": plan.probes}
        values["ridge"] = float(selection.crosses_ridge)
    if settings.head_start == "auto":
        values["head_starts_trained"] = float(chosen.head_start == "trained")
    if settings.epochs == "auto":
        values["epochs"] = plan.epochs
    for side in before:
        values[f"memory_accuracy_{side}_before"] = before[side]
        values[f"memory_accuracy_{side}_after"] = after[side]
    return PathResult(tensors, path, landscape, values, losses)


def _changed_share(endpoints: Endpoints) -> float:
    """The share of the model's weights that training has changed."""
    count = sum(p.numel() for p in endpoints.weights.parameters().values() if p.is_floating_point())
    return sum(parameter.numel() for parameter in endpoints.parameters.values()) / count


def _live_values(endpoints: Endpoints) -> dict[str, Tensor]:
    live = endpoints.weights.tensors()
    return {name: live[name].detach().clone() for name in (*endpoints.parameters, *endpoints.buffers)}


def _distance_from_end(endpoints: Endpoints, tensors: Mapping[str, Tensor]) -> float:
    offsets = (at_least_float32(tensors[name]) - endpoints.end[name] for name in endpoints.parameters)
    return math.hypot(*(offset.norm().item() for offset in offsets))


def _within(plan: budget.BudgetPlan, settings: PathSettings, trained: int) -> PathSettings:
    """The settings that the plan can pay for."""
    is_line = settings.epochs == "auto" and settings.is_fitted and not plan.epochs
    settings = replace(settings, epochs=plan.epochs, family="line" if is_line else settings.family)
    if plan.places:
        return settings
    if settings.switch_point != "auto":
        return replace(settings, head_start="trained")
    # An unchecked stop, even as late as 0.9, costs some strategies a point.
    warnings.warn(_TOO_SHORT.format(trained=trained, budget=settings.budget), stacklevel=2)
    return replace(settings, family="line", epochs=0, switch_point=1.0, head_start="previous")


def _new_rows(memory: Memory, endpoints: Endpoints, settings: PathSettings) -> dict[str, Tensor]:
    if settings.head_start == "previous" or not memory.has_new_classes:
        return {}
    if not (rows := memory.new_rows(endpoints.parameters)):
        warnings.warn(_NO_NEW_ROWS, stacklevel=2)
    return rows
