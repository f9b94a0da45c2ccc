"""The runner's speed: whole-batch loading, parallel jobs, and a long stream. Run it on an idle machine.

python -m benchmarks.speed.runner [loading] [jobs] [long_stream] [--output DIR]
"""

import gc
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
from avalanche.benchmarks import PermutedMNIST, SplitCIFAR10
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive, Replay

from avalanche_subspace.experiments.config.yaml_files import dump_yaml
from avalanche_subspace.hosts.avalanche.batches import whole_batch_loading
from avalanche_subspace.models import CNN, MLP
from benchmarks.common import run_studies, seconds


def loading() -> dict[str, Any]:
    """Seconds for one epoch at batch 128, on the second experience: the median of three."""
    permuted, cifar = PermutedMNIST(2, seed=0), SplitCIFAR10(5, seed=0)
    cases = {
        "permuted_mnist_naive": (permuted, MLP, Naive),
        "permuted_mnist_replay": (permuted, MLP, Replay),
        "split_cifar10_naive": (cifar, CNN, Naive),
    }
    results = {}
    for name, (benchmark, network, kind) in cases.items():
        times: dict[str, list[float]] = {"stock": [], "whole_batches": []}
        for _ in range(3):
            for path, context in zip(times, (nullcontext, whole_batch_loading), strict=True):
                model = network()
                optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
                criterion = torch.nn.CrossEntropyLoss()
                strategy = kind(model=model, optimizer=optimizer, criterion=criterion, train_mb_size=128)
                strategy.evaluator.loggers = []
                with whole_batch_loading():
                    strategy.train(benchmark.train_stream[0])
                with context():
                    times[path].append(seconds(partial(strategy.train, benchmark.train_stream[1])))
        stock, ours = map(median, times.values())
        results[name] = {"stock": stock, "whole_batches": ours, "ratio": stock / ours}
    return results


def _run(*arguments: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "avalanche_subspace", "run", *arguments, "--output", folder]
        return seconds(
            lambda: subprocess.run(command, check=True, capture_output=True, cwd=Path(__file__).parents[2])
        )


def jobs() -> dict[str, Any]:
    """The whole command, start-up and report included."""
    arguments = ["split_mnist_eopc", "training.train_epochs=10", "--seeds", "0", "1", "2", "3"]
    arguments += ["--methods", "replay", "replay_eopc"]
    one, two = (_run(*arguments, "--jobs", count) for count in "12")
    return {"arguments": " ".join(arguments), "one_job": one, "two_jobs": two, "ratio": one / two}


class Gauge(SupervisedPlugin):
    """Appends each experience's milliseconds a step, and the process's megabytes, to a file."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.file = file

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.started = time.perf_counter()

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        step = (time.perf_counter() - self.started) / strategy.clock.train_exp_iterations
        gc.collect()
        with Path(self.file).open("a") as file:
            print(1e3 * step, psutil.Process().memory_info().rss / 1e6, file=file)


def long_stream() -> dict[str, Any]:
    """Fifty permuted tasks with Replay and all three plugins: medians over each ten experiences."""
    with tempfile.TemporaryDirectory() as folder:
        gauge, path = Path(folder, "gauge"), Path(folder, "config.yaml")
        plugins = [
            {"type": "SubspaceProjectionPlugin", "subspace": "bulk", "k": 2},
            {"type": "HessianSpectrumPlugin", "k": 2, "every": 1000, "max_bases": 3},
            {"type": "EOPCPlugin"},
            {"type": "benchmarks.speed.runner.Gauge", "file": str(gauge)},
        ]
        config = {
            "benchmark": {"type": "PermutedMNIST", "n_experiences": 50},
            "model": {"type": "MLP", "width": 32},
            "optimizer": {"type": "SGD", "lr": 0.01},
            "training": {"train_mb_size": 256, "eval_mb_size": 1000},
            "threads": 1,
            "methods": {"all": {"strategy": {"type": "Replay", "mem_size": 500}, "plugins": plugins}},
        }
        path.write_text(dump_yaml(config))
        _run(str(path))
        rows = torch.tensor([[*map(float, line.split())] for line in gauge.read_text().splitlines()])
    step, memory = rows.view(5, 10, 2).median(dim=1).values.T.tolist()
    plugins.pop()
    return {"config": config, "milliseconds_a_step": step, "megabytes": memory}


if __name__ == "__main__":
    run_studies("runner", {study.__name__: study for study in (loading, jobs, long_stream)}, __doc__)
