"""Two one-thread processes against one, on ResNet-32. Run it on an idle machine.

torchrun --standalone --nproc-per-node 2 -m benchmarks.speed.processes resnet [--output DIR]
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from avalanche.benchmarks import nc_benchmark
from avalanche.logging import BaseLogger
from avalanche.models.resnet32 import resnet32
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch.utils.data import TensorDataset

from avalanche_subspace import Protection
from avalanche_subspace._isolation import private_randomness
from avalanche_subspace._weights import Weights
from avalanche_subspace.batches.loaders import LoaderObjective
from avalanche_subspace.batches.objective import Samples
from avalanche_subspace.curvature import Hessian
from avalanche_subspace.curvature.hessian.second_order import SecondOrderLoss
from avalanche_subspace.experiments.launch.processes import joined_processes
from avalanche_subspace.host.batches import whole_batch_loading
from avalanche_subspace.host.faults import without_distributed_mode
from avalanche_subspace.host.splitting import split
from avalanche_subspace.parallel import ALONE, Team
from benchmarks.common import run_studies, seconds

ROUNDS = 2


def resnet(team: Team) -> dict[str, dict[str, float]]:
    """Medians over rounds in which one process and both take turns. The images have 32 pixels."""
    x, y = torch.randn(512, 3, 32, 32), torch.arange(512) % 10
    data: Any = TensorDataset(x.repeat(3, 1, 1, 1), y.repeat(3))
    data.targets = y.tolist() * 3
    [experience] = nc_benchmark(data, data, 1, task_labels=False, seed=0).train_stream
    model = resnet32(num_classes=10).to(memory_format=torch.channels_last)
    sgd, quiet = torch.optim.SGD(model.parameters(), lr=0.01), EvaluationPlugin(loggers=[BaseLogger()])
    strategy = Naive(model=model, optimizer=sgd, train_mb_size=128, evaluator=quiet)

    def training(team: Team) -> None:
        with split(strategy, team), whole_batch_loading():
            strategy.train(experience)

    def factors(team: Team) -> None:
        objective = LoaderObjective(Weights(model), list(x.split(64)), None, team=team)
        Protection(model, samples=512).remember(objective)

    # As in a run, where our second derivatives are checked once for each experience.
    loss = SecondOrderLoss(lambda batch: F.cross_entropy(model(batch[0]), batch[1]), model.parameters(), True)
    model.eval()
    loss.check([x[:8], y[:8]])

    def products(team: Team) -> None:
        model.eval()
        samples = replace(Samples.of([x[:128], y[:128]]), weights=torch.ones(128), team=team)
        hessian = Hessian(loss, (), samples, chunk_size=32)
        hessian.multiply(torch.ones(2, hessian.size))

    def compared(work: Callable[[Team], None]) -> dict[str, float]:
        pairs = []
        for _ in range(ROUNDS):
            with private_randomness(0), patch.object(dist, "is_initialized", lambda: False):
                one = seconds(partial(work, ALONE)) if team.rank == 0 else 0.0
            model.load_state_dict(team.copied(model.state_dict()))
            pairs.append((one, seconds(partial(work, team))))
        one, two = map(median, zip(*pairs, strict=True))
        print(work.__name__, pairs, file=sys.stderr, flush=True)
        return {"one": one, "two": two, "ratio": median(first / second for first, second in pairs)}

    return {work.__name__: compared(work) for work in (training, factors, products)}


if __name__ == "__main__":
    with joined_processes() as both, without_distributed_mode():
        if both.rank == 0:
            run_studies("processes", {"resnet": lambda: resnet(both)}, __doc__)
        else:
            torch.set_num_threads(1)
            torch.manual_seed(0)
            resnet(both)
