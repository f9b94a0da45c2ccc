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
from avalanche_subspace.core.data.loaders import LoaderObjective
from avalanche_subspace.core.data.objective import Samples
from avalanche_subspace.core.isolation import private_randomness
from avalanche_subspace.core.parallel import SINGLE_PROCESS, ProcessGroup
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.curvature import Hessian
from avalanche_subspace.curvature.hessian.second_order import SecondOrderLoss
from avalanche_subspace.experiments.launch.processes import joined_processes
from avalanche_subspace.hosts.avalanche.batches import whole_batch_loading
from avalanche_subspace.hosts.avalanche.faults import without_distributed_mode
from avalanche_subspace.hosts.avalanche.splitting import split
from benchmarks.common import run_studies, seconds

ROUNDS = 2


def resnet(process_group: ProcessGroup) -> dict[str, dict[str, float]]:
    """Medians over rounds in which one process and both take turns. The images have 32 pixels."""
    x, y = torch.randn(512, 3, 32, 32), torch.arange(512) % 10
    data: Any = TensorDataset(x.repeat(3, 1, 1, 1), y.repeat(3))
    data.targets = y.tolist() * 3
    [experience] = nc_benchmark(data, data, 1, task_labels=False, seed=0).train_stream
    model = resnet32(num_classes=10).to(memory_format=torch.channels_last)
    sgd, quiet = torch.optim.SGD(model.parameters(), lr=0.01), EvaluationPlugin(loggers=[BaseLogger()])
    strategy = Naive(model=model, optimizer=sgd, train_mb_size=128, evaluator=quiet)

    def training(process_group: ProcessGroup) -> None:
        with split(strategy, process_group), whole_batch_loading():
            strategy.train(experience)

    def factors(process_group: ProcessGroup) -> None:
        objective = LoaderObjective(Weights(model), list(x.split(64)), None, process_group=process_group)
        Protection(model, samples=512).remember(objective)

    # As in a run, where our second derivatives are checked once for each experience.
    loss = SecondOrderLoss(lambda batch: F.cross_entropy(model(batch[0]), batch[1]), model.parameters(), True)
    model.eval()
    loss.check([x[:8], y[:8]])

    def products(process_group: ProcessGroup) -> None:
        model.eval()
        samples = replace(
            Samples.of([x[:128], y[:128]]), weights=torch.ones(128), process_group=process_group
        )
        hessian = Hessian(loss, (), samples, chunk_size=32)
        hessian.multiply(torch.ones(2, hessian.size))

    def compared(work: Callable[[ProcessGroup], None]) -> dict[str, float]:
        pairs = []
        for _ in range(ROUNDS):
            with private_randomness(0), patch.object(dist, "is_initialized", lambda: False):
                one = seconds(partial(work, SINGLE_PROCESS)) if process_group.rank == 0 else 0.0
            model.load_state_dict(process_group.broadcast_object(model.state_dict()))
            pairs.append((one, seconds(partial(work, process_group))))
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
