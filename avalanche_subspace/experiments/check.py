"""Trying a whole config before any of it trains."""

from dataclasses import replace
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.logging import BaseLogger
from avalanche.models import IncrementalClassifier, avalanche_forward
from avalanche.models.dynamic_modules import avalanche_model_adaptation
from avalanche.training import DER, ICaRL

from avalanche_subspace._state import PlainState
from avalanche_subspace.experiments import checkpoint
from avalanche_subspace.experiments.assembly import blaming, build_strategy, checked_settings, choose_device
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.keypaths import get_value
from avalanche_subspace.experiments.plan import Run, digest, point_label
from avalanche_subspace.experiments.streams import Streams, build_streams
from avalanche_subspace.host.batches import read_batch
from avalanche_subspace.host.strategy import measuring


def check_names(runs: list[Run]) -> list[Run]:
    """The runs, with their settings and grid values converted to the types that they are used as."""
    result = []
    for run in runs:
        settings = checked_settings(run.settings, run.method)
        result.append(
            replace(run, settings=settings, point={key: get_value(settings, key) for key in run.point})
        )
    folders = set()
    for run in result:
        if run.folder in folders:
            raise UsageError(f"The grid of method {run.method} has the point {point_label(run.point)} twice")
        folders.add(run.folder)
    return result


def try_building(runs: list[Run], on_this_machine: bool) -> None:
    """Build every benchmark and strategy, and pass one batch through each model."""
    by_data: dict[str, dict[str, Run]] = {}
    for run in runs:
        data = digest([run.settings["benchmark"], run.settings["validation"]])
        by_data.setdefault(data, {}).setdefault(digest(run.settings), run)
    for variants in by_data.values():
        settings = next(iter(variants.values())).settings
        with blaming("benchmark"):
            streams = build_streams(settings["benchmark"], settings["validation"])
        for run in variants.values():
            try:
                _try_strategy(run.settings, streams, on_this_machine)
            except UsageError as error:
                raise UsageError(
                    f"In method {run.method} {point_label(run.point)}".strip() + f", {error}"
                ) from error


def _try_strategy(settings: dict[str, Any], streams: Streams, on_this_machine: bool) -> None:
    device = choose_device(settings["device"] if on_this_machine else "cpu", slot=0)
    strategy = build_strategy(settings, device, BaseLogger())
    with blaming("plugins"):
        for plugin in list(strategy.plugins):
            if isinstance(plugin, SupervisedPlugin) and issubclass(type(plugin), PlainState):
                try:
                    plugin.before_training(strategy)
                except MemoryError:
                    if on_this_machine:
                        raise
    with blaming("the strategy cannot be saved in a checkpoint"):
        checkpoint.pickled(strategy, {})
    model = strategy.model
    if isinstance(strategy, DER | ICaRL) and any(
        isinstance(m, IncrementalClassifier) for m in model.modules()
    ):
        raise UsageError(f"model: Avalanche's {type(strategy).__name__} needs a head of fixed size")

    dataset = streams.train[0].dataset
    with blaming("benchmark"):
        batch = read_batch(dataset, torch.arange(min(2, len(dataset))))
    with blaming(f"model: it does not run on inputs of shape {tuple(batch[0].shape[1:])}"):
        for experience in streams.train:
            avalanche_model_adaptation(model, experience)
        with torch.no_grad(), measuring(model.to(device)):
            logits = avalanche_forward(model, batch[0].to(device), batch[-1].to(device))
    classes = 1 + max(max(getattr(e, "classes_in_this_experience", [0])) for e in streams.train)
    if settings["criterion"]["type"].endswith("CrossEntropyLoss") and logits.shape[-1] < classes:
        raise UsageError(f"model: it has {logits.shape[-1]} outputs, and the benchmark has {classes} classes")
