"""EOPC from start to finish: choose a start, fit a path on the memory, and stop somewhere along it."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor
from tqdm.auto import tqdm

from avalanche_subspace.core.isolation import private_randomness
from avalanche_subspace.core.tensors import at_least_float32, flatten
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.methods.eopc import budget
from avalanche_subspace.methods.eopc.curvature_family import path_on_memory
from avalanche_subspace.methods.eopc.selection import Probes, Selection
from avalanche_subspace.paths import fitting
from avalanche_subspace.paths.base import MemoryBatch, Path
from avalanche_subspace.paths.ends import Ends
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
class Outcome:
    """``ends.load(weights, place)`` gives the model the result. Without weights, it keeps its own."""

    weights: Tensor | None
    place: float
    path: Path
    landscape: Landscape | None
    values: dict[str, float]
    losses: list[float]


def connect(
    model: Weights,
    ends: Ends,
    memory: Memory,
    settings: PathSettings,
    *,
    trained: int,
    plane_points: int | None,
    progress: bool,
) -> Outcome:
    """The model is left at the path's end. With ``plane_points`` at None, no landscape is measured.

    ``trained`` counts the samples that the experience trained on, each time.
    """
    plan = budget.plan(settings, trained, ends.moving_share, memory.size, memory.by_nearest_mean)
    planned, landscape = _within(plan, settings, trained), None
    before = memory.accuracies(plan.measured)
    rows = _new_rows(memory, ends, planned)
    try:
        probes = replace(memory.probes(max(plan.probes, 1)), old_exemplar_accuracy=before["old"])
        selection = Selection(ends, rows, planned, probes, plan.places, progress)
        chosen = selection.choose_start()
        if chosen.family == "curvature":
            path = path_on_memory(model, ends, memory.fixed(shared=False))
        else:
            path = fitting.make_path(ends, chosen)
        epochs, total = fitting.fit(path, ends, memory.shuffled, chosen), fitting.total_epochs(path, chosen)
        losses = list(tqdm(epochs, "EOPC", total, leave=False, unit="epoch", disable=not progress))
        if plane_points is not None:
            with private_randomness(0):
                landscape = survey(path, ends, memory.fixed, 21, plane_points)
        if planned.switch_point == "auto":
            stop = selection.choose_stop(path)
        elif settings.switch_point == "auto":
            stop = 1.0
            ends.load_end()
        else:
            stop = chosen.switch
            fitting.load_ensemble(path, ends, chosen)
        stays = stop == 1 and settings.switch_point == "auto"
        after = before if stays else memory.accuracies(plan.measured)
        weights, place = None if stays else at_least_float32(flatten(ends.parameters.values())), ends.place
        change = 0.0 if stays else ends.distance_from_end()
    finally:
        ends.load_end()

    values = {"switch_point": stop, "relative_weight_change": change / ends.end_norm}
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
    return Outcome(weights, place, path, landscape, values, losses)


def _within(plan: budget.Plan, settings: PathSettings, trained: int) -> PathSettings:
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


def _new_rows(memory: Memory, ends: Ends, settings: PathSettings) -> dict[str, Tensor]:
    if settings.head_start == "previous" or not memory.has_new_classes:
        return {}
    if not (rows := memory.new_rows(ends.parameters)):
        warnings.warn(_NO_NEW_ROWS, stacklevel=2)
    return rows
