"""A run's training, validation and test experiences."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.error import URLError

from avalanche.benchmarks.datasets import default_dataset_location

from avalanche_subspace.core.isolation import private_randomness
from avalanche_subspace.datasets.splits import hold_out
from avalanche_subspace.experiments.config.components import build
from avalanche_subspace.experiments.config.schema import Settings, Spec
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.hosts.avalanche.faults import with_dataset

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
    benchmark: Any = None

    def by_name(self) -> Mapping[str, list[Any]]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    def scenario(self) -> str:
        """One of the three of van de Ven and Tolias (2019), or a mixture."""
        classes = [set(getattr(experience, "classes_in_this_experience", ())) for experience in self.train]
        if len({task for experience in self.train for task in getattr(experience, "task_labels", ())}) > 1:
            return "task-incremental"
        if not any(classes) or len(classes) == 1:
            return "not incremental in its classes"
        if all(each == classes[0] for each in classes):
            return "domain-incremental"
        is_disjoint = sum(map(len, classes)) == len(set().union(*classes))
        return "class-incremental" if is_disjoint else "with classes that recur"

    def class_names(self) -> list[Any]:
        """By output of the model. If each experience numbers its classes anew, one such list for each."""
        given = getattr(self.benchmark, "class_names", None)
        # Where the ids follow the stream's order, our benchmarks have their names in that order too.
        is_in_order = given and getattr(self.benchmark, "class_ids_from_zero_from_first_exp", False)
        is_unmapped = not hasattr(self.benchmark, "class_mapping") or self.scenario() == "domain-incremental"
        if is_in_order or is_unmapped:
            ids = (
                c for experience in self.train for c in getattr(experience, "classes_in_this_experience", ())
            )
            return list(given or map(str, range(1 + max(ids, default=-1))))
        named = [
            {int(self.benchmark.class_mapping[c]): given[c] if given else str(c) for c in classes}
            for classes in self.benchmark.original_classes_in_exp
        ]
        joined = {output: name for each in named for output, name in each.items()}
        if len(joined) == sum(map(len, named)):
            return [joined.get(output) for output in range(1 + max(joined))]
        return [[each[output] for output in sorted(each)] for each in named]


def streams_of(settings: Settings) -> Streams:
    whole, short = build_streams(settings.benchmark, settings.validation), settings.shortened
    if short is None:
        return whole
    if short.experiences and not short.experiences <= len(whole.train) == len(whole.test):
        raise UsageError(
            f"experiences={short.experiences} needs that many, each with its own test set. The benchmark has "
            f"{len(whole.train)} to train on and {len(whole.test)} to test on."
        )
    train, validation, test = (stream[: short.experiences] for stream in whole.by_name().values())
    for index, experience in enumerate(train if short.share < 1 else ()):
        rows, _ = hold_out([int(label) for label in experience.dataset.targets], 1 - short.share)
        train[index] = with_dataset(experience, experience.dataset.subset(rows.tolist()))
    return Streams(train, validation, test, whole.benchmark)


def build_streams(spec: Spec, validation: float) -> Streams:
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
        return Streams(train, [], test, benchmark)
    kept: list[Any] = []
    held: list[Any] = []
    for experience in train:
        rows = hold_out([int(label) for label in experience.dataset.targets], validation)
        if not len(rows[1]):
            raise UsageError(f"validation: experience {len(kept)} has too few samples to hold any out")
        kept.append(with_dataset(experience, experience.dataset.subset(rows[0].tolist())))
        held.append(with_dataset(experience, experience.dataset.subset(rows[1].tolist())))
    return Streams(kept, held, test, benchmark)


def _download_advice(spec: Spec, error: Exception) -> str:
    name = spec["type"]
    folder, files, inside = next((v for key, v in _DOWNLOADS.items() if key in name), ("", "its files", ""))
    root = spec.get("dataset_root") or default_dataset_location(folder)
    return (
        f"The data for {name} could not be downloaded ({str(error).splitlines()[0]}). "
        f"Put {files} in {root}/{inside}, or set benchmark.dataset_root to where they are."
    )
