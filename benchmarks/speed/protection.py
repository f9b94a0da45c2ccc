"""What protecting old experiences costs in time. Run it on an idle machine.

python -m benchmarks.speed.protection speed path [--output DIR]
"""

from functools import partial
from typing import Any

import torch
from avalanche.benchmarks import PermutedMNIST
from avalanche.logging import BaseLogger
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin

from avalanche_subspace import CurvaturePathPlugin, GPMPlugin, SubspaceProtectionPlugin
from avalanche_subspace.hosts.avalanche.batches import whole_batch_loading
from avalanche_subspace.models import MLP
from benchmarks.common import run_studies, seconds


def speed(methods: dict[str, list[Any]]) -> dict[str, dict[str, float]]:
    """Seconds to train the second and third task of permuted_mnist_protection, through both loaders.

    The first has nothing to protect, and later ones do the same work as these.
    """
    stream = PermutedMNIST(3, seed=0, train_transform=None, eval_transform=None).train_stream

    def learner(plugins: list[Any]) -> Any:
        model = MLP()
        return Naive(
            model=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
            train_mb_size=128,
            train_epochs=5,
            plugins=[plugin() for plugin in plugins],
            evaluator=EvaluationPlugin(loggers=[BaseLogger()]),
        )

    def train_all() -> dict[str, float]:
        learners = {name: learner(plugins) for name, plugins in methods.items()}
        totals = dict.fromkeys(methods, 0.0)
        for strategy in learners.values():
            strategy.train_epochs = 1
            strategy.train(stream[0])
            strategy.train_epochs = 5
        # In turns, so that a change in the machine's speed falls on all alike.
        for experience in stream[1:]:
            for name, strategy in learners.items():
                totals[name] += seconds(partial(strategy.train, experience))
        return totals

    stock = train_all()
    with whole_batch_loading():
        return {"stock_loader": stock, "whole_batches": train_all()}


if __name__ == "__main__":
    studies = {
        "speed": partial(
            speed,
            {"sgd": [], "protection": [partial(SubspaceProtectionPlugin, strength=5)], "gpm": [GPMPlugin]},
        ),
        "path": partial(speed, {"sgd": [], "path": [CurvaturePathPlugin]}),
    }
    run_studies("protection", studies, __doc__)
