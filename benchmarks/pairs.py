"""Successive models of one training run, for studies of what lies between them."""

import copy
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.logging import BaseLogger
from torch import Tensor

from avalanche_subspace import EOPCPlugin
from avalanche_subspace.core.endpoints import Endpoints, snapshot
from avalanche_subspace.core.isolation import evaluation_mode
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.experiments.config.catalog import find_config
from avalanche_subspace.experiments.config.schema import Settings, load_config
from avalanche_subspace.experiments.config.settings import checked_settings
from avalanche_subspace.experiments.config.yaml_files import parse_overrides
from avalanche_subspace.experiments.run import checkpoint
from avalanche_subspace.experiments.run.assembly import build_strategy
from avalanche_subspace.experiments.run.streams import Streams, build_streams
from avalanche_subspace.hosts.avalanche.batches import read_batch, whole_batch_loading
from avalanche_subspace.hosts.avalanche.replay import find_memory
from avalanche_subspace.paths.base import Path as WeightPath

CPU = torch.device("cpu")
# The share of the training data that is held out, so that no study looks at the test data.
VALIDATION = 0.1
POSITIONS = [step / 10 for step in range(11)]
SWITCH_POINT_TAG = "EOPC/switch_point"


def settings(config: str, method: str, *overrides: str) -> Settings:
    """The settings of one method of a shipped config, with overrides of the form KEY=VALUE."""
    loaded = load_config(find_config(config), parse_overrides(overrides))
    return checked_settings(loaded.settings(method), method)


def samples(experiences: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """All the inputs and labels of these experiences, without augmentation."""
    parts = [read_batch(e.dataset.eval(), torch.arange(len(e.dataset)))[:2] for e in experiences]
    x, y = map(torch.cat, zip(*parts, strict=True))
    return x, y


@dataclass
class Pair:
    """Two successive models: the weights ``earlier``, and ``strategy`` after experience ``index``."""

    strategy: Any
    earlier: dict[str, Tensor]
    streams: Streams
    index: int

    @cached_property
    def held_out(self) -> tuple[Tensor, Tensor]:
        return samples(self.streams.validation[: self.index + 1])

    @cached_property
    def old_classes(self) -> list[int]:
        return sorted({c for e in self.streams.train[: self.index] for c in e.classes_in_this_experience})

    @cached_property
    def trained_samples(self) -> int:
        """Roughly the samples that the experience trained on: its own and the memory, in every epoch."""
        memory = find_memory(self.strategy)()
        return self.strategy.train_epochs * (len(self.streams.train[self.index].dataset) + len(memory))

    @torch.no_grad()
    def accuracy(self) -> dict[str, float]:
        """The live model's accuracy on the held-out samples of the classes seen."""
        x, y = self.held_out
        with evaluation_mode(self.strategy.model):
            hits = torch.cat([self.strategy.model(part).argmax(dim=1) for part in x.split(256)]) == y
        old = torch.isin(y, torch.tensor(self.old_classes))
        groups = {"all": hits, "old": hits[old], "new": hits[~old]}
        return {name: group.float().mean().item() for name, group in groups.items()}

    @contextmanager
    def after(self, plugin: EOPCPlugin) -> Iterator[None]:
        """Run ``plugin`` as at the end of the experience, and restore the trained weights on exit."""
        strategy = self.strategy
        weights = copy.deepcopy(self.strategy.model.state_dict())
        plugin._load(
            {
                "seen": [(0, label) for label in self.old_classes],
                "start": self.earlier,
                "trained": self.trained_samples,
            }
        )
        strategy.experience = self.streams.train[self.index]
        strategy.adapted_dataset = strategy.experience.dataset
        strategy.clock.train_exp_counter = self.index
        try:
            plugin.after_training_exp(strategy)
            yield
        finally:
            strategy.model.load_state_dict(weights)
            strategy.experience = None
            strategy.clock.train_exp_counter = self.index + 1

    def outcome(self, **options: Any) -> dict[str, float]:
        """Run EOPC with these settings, and report its accuracy, time, coefficient count and switch point."""
        plugin = EOPCPlugin(progress=False, **options)
        started = time.perf_counter()
        with self.after(plugin):
            cost = {"seconds": time.perf_counter() - started, "learned": plugin.path.coefficients.numel()}
            switch_point = self.strategy.evaluator.last_metric_results[SWITCH_POINT_TAG]
            return self.accuracy() | cost | {"stop": switch_point}

    def along(self, path: WeightPath) -> dict[str, list[float]]:
        """The accuracies at each of ``POSITIONS`` on the path."""
        endpoints = Endpoints(Weights(self.strategy.model), start=self.earlier)
        rows = []
        for position in POSITIONS:
            endpoints.load_point(path.point(position), position)
            rows.append(self.accuracy())
        endpoints.load_end()
        return {group: [row[group] for row in rows] for group in rows[0]}


class _StartRecorder(SupervisedPlugin):
    """Records the weights at the start of an experience, once the head has grown."""

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.weights = snapshot(Weights(strategy.model))


def pairs(method: Settings, count: int, folder: Path | None = None) -> Iterator[Pair]:
    """Train with seed 0 and yield the first ``count`` pairs. ``folder`` caches them between calls."""
    streams = build_streams(method.benchmark, VALIDATION)
    logger = BaseLogger()
    torch.manual_seed(0)
    strategy = build_strategy(method, CPU, logger)
    start = _StartRecorder()
    for index, experience in enumerate(streams.train[: count + 1]):
        if folder and (folder / f"{index}-end.pt").exists():
            strategy, _ = checkpoint.load(folder / f"{index}-end.pt", streams, logger, CPU)
            start.weights = torch.load(folder / f"{index}-start.pt")
        else:
            strategy.plugins.insert(0, start)
            with whole_batch_loading():
                strategy.train(experience)
            strategy.plugins.remove(start)
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
                torch.save(start.weights, folder / f"{index}-start.pt")
                checkpoint.save(folder / f"{index}-end.pt", strategy, checkpoint.Progress(), streams, logger)
        if index:
            # The random numbers that a study draws must not change the next pair.
            with torch.random.fork_rng():
                yield Pair(strategy, start.weights, streams, index)


def podnet_pairs(count: int) -> Iterator[Pair]:
    return pairs(settings("cifar100_podnet_cpu", "podnet"), count, Path("runs/pairs"))


def compare(source: Iterable[Pair], variants: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Run each variant of EOPC on each pair, and compare it with the strategy's own model."""
    rows: dict[str, list[dict[str, float]]] = {name: [] for name in ("no EOPC", *variants)}
    for pair in source:
        rows["no EOPC"].append(pair.accuracy())
        for name, options in variants.items():
            rows[name].append(pair.outcome(**options))
            print(f"pair {pair.index}, {name}: {rows[name][-1]}; without: {rows['no EOPC'][-1]}", flush=True)
    means = {name: {key: fmean(row[key] for row in rows[name]) for key in rows[name][0]} for name in rows}
    return {"variants": variants, "means": means, "pairs": rows}
