"""A run's training, validation and test experiences."""

from dataclasses import dataclass
from typing import Any
from urllib.error import URLError

from avalanche.benchmarks.datasets import default_dataset_location

from avalanche_subspace._isolation import private_randomness
from avalanche_subspace.datasets.splits import hold_out
from avalanche_subspace.experiments.components import build
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.host.faults import with_dataset

# By a part of the benchmark's name: Avalanche's folder, the files, and where in it they go.
_DOWNLOADS = {
    "CIFAR100": (
        "cifar100",
        "cifar-100-python.tar.gz, from https://www.cs.toronto.edu/~kriz/cifar.html,",
        "",
    ),
    "CIFAR10": ("cifar10", "cifar-10-python.tar.gz, from https://www.cs.toronto.edu/~kriz/cifar.html,", ""),
    "FMNIST": ("fashionmnist", "Fashion-MNIST's four *-ubyte files, unpacked,", "FashionMNIST/raw"),
    "MNIST": (
        "mnist",
        "train-images-idx3-ubyte, train-labels-idx1-ubyte, t10k-images-idx3-ubyte and "
        "t10k-labels-idx1-ubyte (MNIST's four files, unpacked)",
        "MNIST/raw",
    ),
}


@dataclass(frozen=True)
class Streams:
    train: list[Any]
    validation: list[Any]
    test: list[Any]


def build_streams(spec: dict[str, Any], validation: float) -> Streams:
    """The same for every training seed: only the benchmark's own ``seed`` orders the classes."""
    with private_randomness(spec.get("seed") or 0):
        try:
            benchmark = build(spec, "benchmark")
        except (URLError, RuntimeError, ConnectionError, TimeoutError) as error:
            if isinstance(error, RuntimeError) and "download" not in str(error).lower():
                raise
            raise UsageError(_download_advice(spec, error)) from error
        train, test = list(benchmark.train_stream), list(benchmark.test_stream)
    if not validation:
        return Streams(train, [], test)
    kept: list[Any] = []
    held: list[Any] = []
    for experience in train:
        rows = hold_out([int(label) for label in experience.dataset.targets], validation)
        if not len(rows[1]):
            raise UsageError(f"validation: experience {len(kept)} has too few samples to hold any out")
        kept.append(with_dataset(experience, experience.dataset.subset(rows[0].tolist())))
        held.append(with_dataset(experience, experience.dataset.subset(rows[1].tolist())))
    return Streams(kept, held, test)


def _download_advice(spec: dict[str, Any], error: Exception) -> str:
    name = spec["type"]
    folder, files, inside = next((v for key, v in _DOWNLOADS.items() if key in name), ("", "its files", ""))
    root = spec.get("dataset_root") or default_dataset_location(folder)
    return (
        f"The data for {name} could not be downloaded ({str(error).splitlines()[0]}). "
        f"Put {files} in {root}/{inside}, or set benchmark.dataset_root to where they are."
    )
