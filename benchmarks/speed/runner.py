"""Time the runner's whole-batch loading, parallel jobs, and a long stream. Use an idle machine.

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

# The median of this many timings is reported.
_REPEATS = 3


def loading() -> dict[str, Any]:
    """Time one epoch of the second experience, with Avalanche's loading and with whole batches."""
    permuted = PermutedMNIST(2, seed=0)
    cifar = SplitCIFAR10(5, seed=0)
    cases = {
        "permuted_mnist_naive": (permuted, MLP, Naive),
        "permuted_mnist_replay": (permuted, MLP, Replay),
        "split_cifar10_naive": (cifar, CNN, Naive),
    }
    results = {}
    for name, case in cases.items():
        stock_times = []
        whole_batch_times = []
        for _ in range(_REPEATS):
            stock_times.append(_time_second_experience(*case, nullcontext))
            whole_batch_times.append(_time_second_experience(*case, whole_batch_loading))
        stock = median(stock_times)
        whole_batches = median(whole_batch_times)
        results[name] = {"stock": stock, "whole_batches": whole_batches, "ratio": stock / whole_batches}
    return results


def _time_second_experience(benchmark: Any, network: Any, strategy_class: Any, loading_context: Any) -> float:
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    criterion = torch.nn.CrossEntropyLoss()
    strategy = strategy_class(model=model, optimizer=optimizer, criterion=criterion, train_mb_size=128)
    strategy.evaluator.loggers = []
    with whole_batch_loading():
        strategy.train(benchmark.train_stream[0])
    with loading_context():
        return seconds(partial(strategy.train, benchmark.train_stream[1]))


def _time_command(*arguments: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "avalanche_subspace", "run", *arguments, "--output", folder]
        return seconds(
            lambda: subprocess.run(command, check=True, capture_output=True, cwd=Path(__file__).parents[2])
        )


def jobs() -> dict[str, Any]:
    """Time the whole command with one job and with two, including start-up and the report."""
    arguments = ["split_mnist_eopc", "training.train_epochs=10", "--seeds", "0", "1", "2", "3"]
    arguments += ["--methods", "replay", "replay_eopc"]
    one = _time_command(*arguments, "--jobs", "1")
    two = _time_command(*arguments, "--jobs", "2")
    return {"arguments": " ".join(arguments), "one_job": one, "two_jobs": two, "ratio": one / two}


class UsageLogger(SupervisedPlugin):
    """After each experience, appends the milliseconds per step and the resident megabytes to a file."""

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
    """Measure step time and memory over 50 permuted tasks, as medians over blocks of ten experiences."""
    with tempfile.TemporaryDirectory() as folder:
        usage = Path(folder, "usage")
        path = Path(folder, "config.yaml")
        plugins = [
            {"type": "SubspaceProjectionPlugin", "subspace": "bulk", "k": 2},
            {"type": "HessianSpectrumPlugin", "k": 2, "every": 1000, "max_bases": 3},
            {"type": "EOPCPlugin"},
            {"type": "benchmarks.speed.runner.UsageLogger", "file": str(usage)},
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
        _time_command(str(path))
        rows = torch.tensor([[*map(float, line.split())] for line in usage.read_text().splitlines()])
    step, memory = rows.view(5, 10, 2).median(dim=1).values.T.tolist()
    plugins.pop()  # The recorded config leaves out the measuring plugin.
    return {"config": config, "milliseconds_a_step": step, "megabytes": memory}


if __name__ == "__main__":
    run_studies("runner", {study.__name__: study for study in (loading, jobs, long_stream)}, __doc__)
