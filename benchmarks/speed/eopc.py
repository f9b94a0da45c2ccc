"""Timings of PODNet's epoch against stock Avalanche, of our path fit against the published one, and of EOPC.

python -m benchmarks.speed.eopc [epoch] [fit] [cost] [--output DIR] [--threads N]

Run it on an idle machine. PODNet has the network and protocol of cifar100_podnet_cpu. The first run of the
study `fit` trains its pairs of models, and saves them in runs/pairs.
"""

from collections.abc import Iterable
from functools import partial
from operator import itemgetter
from statistics import median
from typing import Any

import torch
from avalanche.logging import BaseLogger
from avalanche.training.templates import SupervisedTemplate

from avalanche_subspace import EOPCPlugin
from avalanche_subspace.experiments.config.schema import Settings
from avalanche_subspace.experiments.run.assembly import build_strategy
from avalanche_subspace.experiments.run.streams import build_streams
from avalanche_subspace.hosts.avalanche.batches import whole_batch_loading
from avalanche_subspace.hosts.avalanche.faults import with_dataset
from benchmarks.common import run_studies, seconds
from benchmarks.pairs import CPU, compare, podnet_pairs, settings


def epoch() -> dict[str, float]:
    """Seconds for an epoch of the second experience, with its teacher and memory: the median of three."""
    podnet = settings("cifar100_podnet_cpu", "podnet")
    first, second = build_streams(podnet.benchmark, 0).train[:2]
    ours = build_strategy(podnet, CPU, BaseLogger())
    stock = build_strategy(podnet, CPU, BaseLogger())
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


def fit() -> dict[str, Any]:
    """Time our short fit against the published one, from which it differs only in its schedule.

    Accuracy is measured on the held-out training images of all classes seen.
    """
    default = {"epochs": 3, "switch_point": 0.75, "head_start": "trained"}
    published = default | {"epochs": 20, "points": 10, "sampling": "grid", "lr": 0.1}
    results = compare(podnet_pairs(3), {"default": default, "published": published})
    means = results["means"]
    return {"ratio": means["published"]["seconds"] / means["default"]["seconds"]} | results


class TimedEOPC(EOPCPlugin):
    """An ``EOPCPlugin`` that records in ``seconds`` how long it took after the latest experience."""

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.seconds = seconds(partial(super().after_training_exp, strategy, **kwargs))


def cost_in(experience: Any, strategy: Any, plugin: TimedEOPC) -> dict[str, float]:
    """Train on the experience. Return the seconds of training and of EOPC, and what the budget paid for."""
    training = seconds(partial(strategy.train, experience)) - plugin.seconds
    costs = {"training": training, "eopc": plugin.seconds, "ratio": plugin.seconds / training}
    logged = strategy.evaluator.last_metric_results
    return costs | {name: logged[f"EOPC/{name}"] for name in ("probes", "epochs")}


def median_cost(runs: Iterable[dict[str, float]]) -> dict[str, float]:
    """The run with the median ratio of EOPC's time to the training's."""
    ordered = sorted(runs, key=itemgetter("ratio"))
    return ordered[len(ordered) // 2]


def _second_experience(method: Settings, epochs: int) -> dict[str, float]:
    first, second = build_streams(method.benchmark, 0).train[:2]
    strategy = build_strategy(method, CPU, BaseLogger())
    plugin = TimedEOPC(progress=False)
    strategy.plugins.append(plugin)
    with whole_batch_loading():
        strategy.train(first)
        strategy.train_epochs = epochs
        return cost_in(second, strategy, plugin)


def cost() -> dict[str, Any]:
    """Time the default EOPCPlugin against the training. The MLP's figures are the median of five runs.

    EOPC's share is largest at the shortest training that pays for all its epochs. That is 3 epochs for the
    MLP, and 32 for PODNet.
    """
    mlp = settings("split_mnist_eopc", "replay")
    podnet = settings("cifar100_podnet_cpu", "podnet", "training.first_epochs=1")
    results = {}
    for name, method, schedules, repeats in (("mlp", mlp, (1, 3, 20), 5), ("podnet", podnet, (10, 32), 1)):
        for epochs in schedules:
            runs = [_second_experience(method, epochs) for _ in range(repeats)]
            results[f"{name}, {epochs} epochs"] = median_cost(runs)
    return results


if __name__ == "__main__":
    run_studies("eopc", {"epoch": epoch, "fit": fit, "cost": cost}, __doc__)
