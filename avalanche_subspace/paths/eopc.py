"""EOPC from start to finish: choose a start, fit a path on the memory, and stop somewhere along it."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from tqdm.auto import tqdm

from avalanche_subspace._flat import flatten, widened
from avalanche_subspace._isolation import private_randomness
from avalanche_subspace._weights import Weights
from avalanche_subspace.paths import fitting
from avalanche_subspace.paths.base import MemoryBatch, Path
from avalanche_subspace.paths.closed_form import path_on_memory
from avalanche_subspace.paths.ends import Ends
from avalanche_subspace.paths.pictures import Landscape
from avalanche_subspace.paths.selection import Probes, Selection
from avalanche_subspace.paths.settings import PathSettings
from avalanche_subspace.paths.survey import survey

_NO_NEW_ROWS = (
    "EOPCPlugin found no weights that only the new classes use, so head_start has no effect. "
    "If the model ends in a softmax, return the logits instead."
)


class Memory(Protocol):
    """Samples of the old and the new classes, and the live model's view of them."""

    has_new_classes: bool

    def shuffled(self) -> Iterator[MemoryBatch]: ...
    def fixed(self, *, shared: bool = True) -> Iterator[MemoryBatch]: ...
    def probes(self, old_accuracy: float) -> Probes: ...
    def accuracies(self) -> dict[str, float]: ...
    def new_rows(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]: ...


@dataclass(frozen=True)
class Outcome:
    """``ends.load(weights, place)`` gives the model the result."""

    weights: Tensor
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
    plane_points: int | None,
    progress: bool,
) -> Outcome:
    """The model is left at the path's end. With ``plane_points`` at None, no landscape is measured."""
    before, rows, landscape = memory.accuracies(), {}, None
    if settings.head_start != "previous" and memory.has_new_classes:
        rows = memory.new_rows(ends.parameters)
        if not rows:
            warnings.warn(_NO_NEW_ROWS, stacklevel=2)
    try:
        selection = Selection(ends, rows, settings, memory.probes(before["old"]), progress)
        chosen = selection.choose_start()
        if settings.family == "curvature":
            path = path_on_memory(model, ends, memory.fixed(shared=False))
        else:
            path = fitting.make_path(ends, chosen)
        epochs, total = fitting.fit(path, ends, memory.shuffled, chosen), fitting.total_epochs(path, chosen)
        losses = list(tqdm(epochs, "EOPC", total, leave=False, unit="epoch", disable=not progress))
        if plane_points is not None:
            with private_randomness(0):
                landscape = survey(path, ends, memory.fixed, 21, plane_points)
        if settings.switch_point == "auto":
            stop = selection.choose_stop(path)
        else:
            stop = chosen.switch
            fitting.load_ensemble(path, ends, chosen)
        after, weights, place = memory.accuracies(), widened(flatten(ends.parameters.values())), ends.place
    finally:
        ends.load_end()

    change = torch.dist(weights, flatten(ends.end.values())).item()
    values = {"switch_point": stop, "relative_weight_change": change / ends.end_norm}
    if settings.switch_point == "auto":
        values["memorised"] = float(selection.memorised)
    if settings.head_start == "auto":
        values["head_starts_trained"] = float(chosen.head_start == "trained")
    for side in before:
        values[f"memory_accuracy_{side}_before"] = before[side]
        values[f"memory_accuracy_{side}_after"] = after[side]
    return Outcome(weights, place, path, landscape, values, losses)
