"""PODNet's epoch beside stock Avalanche's, and our path fit beside the published one. Run it when idle.

python benchmarks/eopc.py [epoch] [fit] [--output DIR]

Both use the network and protocol of cifar100_podnet_cpu. The first call of fit trains its model
pairs, in runs/pairs.
"""

import time
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from avalanche.logging import BaseLogger
from avalanche.training.templates import SupervisedTemplate
from common import run_studies, seconds

from avalanche_subspace import EOPCPlugin
from avalanche_subspace.experiments import checkpoint
from avalanche_subspace.experiments.assembly import build_strategy, checked_settings
from avalanche_subspace.experiments.catalog import find_config
from avalanche_subspace.experiments.config import load_config
from avalanche_subspace.experiments.evaluation import MAIN, evaluate
from avalanche_subspace.experiments.streams import Streams, build_streams
from avalanche_subspace.host.faults import with_dataset

CPU = torch.device("cpu")
PAIRS = Path("runs/pairs")
SCHEDULES = {"default": {}, "published": {"epochs": 20, "points": 10, "sampling": "grid", "lr": 0.1}}


def settings(method: str) -> dict[str, Any]:
    return checked_settings(load_config(find_config("cifar100_podnet_cpu")).settings(method), method)


def epoch() -> dict[str, float]:
    """Seconds for an epoch of the second experience, with its teacher and memory: the median of three."""
    first, second = build_streams(settings("podnet")["benchmark"], 0).train[:2]
    ours, stock = (build_strategy(settings("podnet"), CPU, BaseLogger()) for _ in range(2))
    stock.mixed_precision = False
    stock.model.to(memory_format=torch.contiguous_format)
    stock.make_train_dataloader = partial(SupervisedTemplate.make_train_dataloader, stock)
    for strategy in (ours, stock):
        strategy.first_epochs = 1
        strategy.train(with_dataset(first, first.dataset.subset(range(0, len(first.dataset), 10))))
        strategy.train_for(second, 1)
    rounds = [[seconds(partial(s.train_for, second, 1)) for s in (ours, stock)] for _ in range(3)]
    fast, slow = map(median, zip(*rounds, strict=True))
    return {"samples": len(ours.adapted_dataset), "ours": fast, "stock": slow, "ratio": slow / fast}


def saved_pairs(streams: Streams) -> list[Path]:
    """For each later experience, a checkpoint from before its last epoch. EOPC holds the earlier model."""
    paths = [PAIRS / f"experience-{index}.pt" for index in range(1, len(streams.train))]
    PAIRS.mkdir(parents=True, exist_ok=True)
    if saved := [path for path in paths if path.exists()]:
        strategy, _ = checkpoint.load(saved[-1], streams, BaseLogger(), CPU)
    else:
        strategy = build_strategy(settings("podnet_eopc"), CPU, BaseLogger())
    for index in range(len(saved), len(paths)):
        strategy.train(streams.train[index])
        strategy.train_for(streams.train[index + 1], strategy.train_epochs + strategy.finetune_epochs - 1)
        checkpoint.save(paths[index], strategy, checkpoint.Progress(), streams, *strategy.evaluator.loggers)
    return paths


class TimedEOPC(EOPCPlugin):
    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        started = time.perf_counter()
        super().after_training_exp(strategy)
        self.seconds = time.perf_counter() - started


def fit() -> dict[str, Any]:
    """Only the schedule differs. Accuracy is on the held-out training images of all classes seen."""
    streams = build_streams(settings("podnet")["benchmark"], 0.1)
    rows: dict[str, list[dict[str, float]]] = {name: [] for name in SCHEDULES}
    for index, path in enumerate(saved_pairs(streams), start=1):
        for name, schedule in SCHEDULES.items():
            strategy, _ = checkpoint.load(path, streams, BaseLogger(), CPU)
            plugin = TimedEOPC(switch_point=0.75, head_start="trained", progress=False, **schedule)
            plugin._load(strategy.plugins[0]._save())
            strategy.plugins[0] = plugin
            strategy.train(streams.train[index])
            seen = streams.validation[: index + 1]
            accuracy = fmean(evaluate(strategy, seen, logged=False)[MAIN], [len(e.dataset) for e in seen])
            rows[name].append({"seconds": plugin.seconds, "accuracy": accuracy})
    means = {name: {key: fmean(row[key] for row in rows[name]) for key in rows[name][0]} for name in rows}
    return {
        "ratio": means["published"]["seconds"] / means["default"]["seconds"],
        "means": means,
        "pairs": rows,
    }


if __name__ == "__main__":
    run_studies("eopc", {"epoch": epoch, "fit": fit}, __doc__)
