"""PODNet's epoch beside stock Avalanche's, and our path fit beside the published one. Run it when idle.

python -m benchmarks.speed.eopc [epoch] [fit] [--output DIR] [--threads N]

Both use the network and protocol of cifar100_podnet_cpu. The first call of fit trains its model
pairs, in runs/pairs.
"""

from functools import partial
from statistics import median
from typing import Any

import torch
from avalanche.logging import BaseLogger
from avalanche.training.templates import SupervisedTemplate

from avalanche_subspace.experiments.run.assembly import build_strategy
from avalanche_subspace.experiments.run.streams import build_streams
from avalanche_subspace.host.faults import with_dataset
from benchmarks.common import run_studies, seconds
from benchmarks.pairs import CPU, compare, podnet_pairs, settings


def epoch() -> dict[str, float]:
    """Seconds for an epoch of the second experience, with its teacher and memory: the median of three."""
    podnet = settings("cifar100_podnet_cpu", "podnet")
    first, second = build_streams(podnet.benchmark, 0).train[:2]
    ours, stock = (build_strategy(podnet, CPU, BaseLogger()) for _ in range(2))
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
    """Only the schedule differs. Accuracy is on the held-out training images of all classes seen."""
    default = {"epochs": 3, "switch_point": 0.75, "head_start": "trained"}
    published = default | {"epochs": 20, "points": 10, "sampling": "grid", "lr": 0.1}
    results = compare(podnet_pairs(3), {"default": default, "published": published})
    return {
        "ratio": results["means"]["published"]["seconds"] / results["means"]["default"]["seconds"]
    } | results


if __name__ == "__main__":
    run_studies("eopc", {"epoch": epoch, "fit": fit}, __doc__)
