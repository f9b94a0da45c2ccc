"""Trying a whole config before any of it trains."""

import importlib.util
import os
import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from avalanche.core import SupervisedPlugin
from avalanche.logging import BaseLogger
from avalanche.models import IncrementalClassifier, avalanche_forward
from avalanche.models.dynamic_modules import avalanche_model_adaptation
from avalanche.training import DER, ER_AML, SCR, ICaRL, StreamingLDA
from avalanche.training.plugins import EarlyStoppingPlugin, GEMPlugin
from avalanche.training.templates import SupervisedMetaLearningTemplate

from avalanche_subspace.core.data.outputs import logits_of
from avalanche_subspace.core.data.sampling import evenly_spaced
from avalanche_subspace.core.memory import JOBS_VARIABLE
from avalanche_subspace.core.state import PlainState
from avalanche_subspace.datasets.splits import DataWarning
from avalanche_subspace.experiments.config.components import signature, target_of
from avalanche_subspace.experiments.config.keypaths import get_value
from avalanche_subspace.experiments.config.plan import Run, digest, point_label
from avalanche_subspace.experiments.config.schema import Settings
from avalanche_subspace.experiments.config.settings import checked_settings, with_defaults
from avalanche_subspace.experiments.errors import UsageError, blaming
from avalanche_subspace.experiments.records import Inputs
from avalanche_subspace.experiments.run import checkpoint
from avalanche_subspace.experiments.run.assembly import build_strategy, choose_device, device_among
from avalanche_subspace.experiments.run.evaluation import evaluate
from avalanche_subspace.experiments.run.fingerprints import inputs_of_data, sampled_inputs, users_files
from avalanche_subspace.experiments.run.streams import Streams, streams_of
from avalanche_subspace.hosts.avalanche.batches import read_batch
from avalanche_subspace.hosts.avalanche.faults import has_plugin
from avalanche_subspace.hosts.avalanche.splitting import refuse_unsplittable
from avalanche_subspace.hosts.avalanche.strategy import measuring

_TRIED_SAMPLES = 8


def check_names(runs: list[Run]) -> list[Run]:
    """The runs, with their settings and grid values converted to the types that they are used as."""
    result = []
    for run in runs:
        benchmark = target_of(run.settings.benchmark, "benchmark", "benchmark")
        if run.order is not None and "seed" not in signature(benchmark)[0] and not signature(benchmark)[1]:
            raise UsageError(
                f"orders: {run.settings.benchmark['type']} has no seed that could change its order"
            )
        settings = checked_settings(run.settings, run.method)
        point = {key: get_value(settings.model_dump(), key) for key in run.point}
        result.append(replace(run, settings=settings, point=point, in_force=with_defaults(settings)))
    folders = set()
    for run in result:
        if run.folder in folders:
            raise UsageError(f"The grid of method {run.method} has the point {point_label(run.point)} twice")
        folders.add(run.folder)
    return result


def try_building(
    runs: list[Run],
    on_this_machine: bool,
    finished: Collection[Path] = (),
    jobs: int = 1,
    processes: int | None = None,
) -> tuple[list[Run], list[str]]:
    """Build every benchmark and strategy, and pass one batch through each model.

    Returns the runs with the fingerprints of their inputs, and lines that say what is in the data.
    If several processes share each run, ``processes`` is the number of them on one machine.
    """
    by_data: dict[str, list[Run]] = {}
    for run in runs:
        checked_settings(run.settings, run.method)  # It imports the user's modules, for their digests.
        by_data.setdefault(
            digest([run.settings.model_dump(include={"benchmark", "validation", "shortened"})]), []
        ).append(run)
    inputs: dict[Path, Inputs] = {}
    lines: list[str] = []
    orders: dict[Path, str] = {}
    for group in by_data.values():
        spec = group[0].settings.benchmark
        variants = {digest(run.settings.model_dump()): run for run in group if run.folder not in finished}
        try:
            with blaming("benchmark"), warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", DataWarning)
                streams = streams_of(group[0].settings)
                data = inputs_of_data(streams, spec)
        except UsageError:
            if variants:
                raise
            continue  # Finished runs do not need their data.
        lines += _findings(spec["type"], streams)
        lines += [f"note: {each.message}" for each in caught if each.category is DataWarning]
        if group[0].order is not None:
            orders |= dict.fromkeys((run.folder for run in group), digest([data, sampled_inputs(streams)]))
        inputs |= {run.folder: data | {"files": users_files()} for run in group}
        for run in variants.values():
            try:
                with patch.dict(os.environ, {JOBS_VARIABLE: str(jobs)}):
                    _try_strategy(run.settings, streams, on_this_machine, processes)
            except UsageError as error:
                raise UsageError(
                    f"In method {run.method} {point_label(run.point)}".strip() + f", {error}"
                ) from error
    _refuse_equal_orders(runs, orders)
    return [replace(run, inputs=inputs.get(run.folder, {})) for run in runs], list(dict.fromkeys(lines))


def _refuse_equal_orders(runs: list[Run], streams: dict[Path, str]) -> None:
    if len({run.order for run in runs if run.folder in streams}) > 1 and len(set(streams.values())) == 1:
        raise UsageError("orders: they all give the same stream. Is the benchmark's shuffle off?")


def _findings(name: str, streams: Streams) -> Iterator[str]:
    counts = {
        role: sum(len(e.dataset) for e in stream) for role, stream in streams.by_name().items() if stream
    }
    samples = ", ".join(f"{count:,} {role}" for role, count in counts.items())
    yield f"{name}: {len(streams.train)} experiences, {streams.scenario()}. Samples: {samples}."
    yield from (f"  {line}" for line in getattr(streams.benchmark, "findings", ()))


def _try_strategy(settings: Settings, streams: Streams, on_this_machine: bool, processes: int | None) -> None:
    device = choose_device(settings.device if on_this_machine else "cpu", slot=0)
    strategy = build_strategy(settings, device, BaseLogger())
    if processes:
        _check_splitting(strategy, settings, processes if on_this_machine else None)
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

    _check_needs(strategy, settings)

    for dataset in (streams.test[0].dataset, streams.train[0].dataset):
        with blaming("benchmark"):
            batch = read_batch(dataset, evenly_spaced(len(dataset), _TRIED_SAMPLES))
    with blaming(f"model: it does not run on inputs of shape {tuple(batch[0].shape[1:])}"):
        for experience in streams.train:
            avalanche_model_adaptation(model, experience)
        with torch.no_grad(), measuring(model.to(device)):
            logits = logits_of(avalanche_forward(model, batch[0].to(device), batch[-1].to(device)))
    if settings.forward_transfer:
        with blaming("forward_transfer: the strategy cannot be evaluated before it has trained"):
            evaluate(build_strategy(settings, device, BaseLogger()), streams.test[:1], logged=False)
    classes = 1 + max(max(getattr(e, "classes_in_this_experience", [0])) for e in streams.train)
    if isinstance(strategy, ER_AML) and strategy.mem_size // classes < strategy.train_mb_size:
        raise UsageError("mem_size: ER_AML hangs unless its memory holds a whole mini-batch of each class")
    if (
        settings.criterion["type"].endswith("CrossEntropyLoss")
        and not isinstance(strategy, SCR)
        and logits.shape[-1] < classes
    ):
        raise UsageError(f"model: it has {logits.shape[-1]} outputs, and the benchmark has {classes} classes")


def _check_splitting(strategy: Any, settings: Settings, processes_here: int | None) -> None:
    with blaming("strategy"):
        refuse_unsplittable(strategy)
    if settings.compile:
        raise UsageError("compile: a compiled model cannot run in several processes")
    if processes_here:
        device_among(settings.device, processes_here)


def _check_needs(strategy: Any, settings: Settings) -> None:
    if has_plugin(strategy, GEMPlugin) and not importlib.util.find_spec("quadprog"):
        raise UsageError("GEM needs the solver quadprog: install avalanche-subspace with the extra [gem]")
    if has_plugin(strategy, EarlyStoppingPlugin):
        raise UsageError(
            "plugins: EarlyStoppingPlugin would stop on the test set. Use the keys early_stopping and "
            "validation."
        )
    has_own_steps = isinstance(strategy, SupervisedMetaLearningTemplate | StreamingLDA)
    for key, unset in (("clip_gradient_norm", None), ("accumulate", 1)):
        if has_own_steps and getattr(settings, key) != unset:
            raise UsageError(f"{key}: {type(strategy).__name__} makes its updates itself, so this cannot act")
    if isinstance(strategy, SCR) and settings.early_stopping:
        raise UsageError("early_stopping: SCR has no class scores until its experience has ended")
