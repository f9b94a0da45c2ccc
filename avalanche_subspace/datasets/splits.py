"""From labelled samples to a stream of experiences."""

import hashlib
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from avalanche.benchmarks import benchmark_from_datasets, nc_benchmark
from avalanche.benchmarks.scenarios.supervised import with_classes_timeline
from avalanche.benchmarks.scenarios.task_aware import with_task_labels
from avalanche.benchmarks.utils.classification_dataset import _make_taskaware_classification_dataset

from avalanche_subspace.core.checks import check_counts, check_range

TEST_FRACTION = 0.2
Extent = Literal["first", "all"]
_LISTED_AT_MOST = 12


class DataWarning(UserWarning):
    """Some of the data is left out, or may not be read as it was meant. The runner prints these as notes."""


def remark(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)


def listed(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    more = len(texts) - _LISTED_AT_MOST
    return ", ".join(texts[:_LISTED_AT_MOST]) + (f" and {more:,} more" if more > 0 else "")


@dataclass
class Description:
    """What a benchmark of the user's own data says about itself, in attributes of these names."""

    class_names: list[str]
    findings: list[str] = field(default_factory=list)
    fingerprint: Callable[[], str] | None = None
    normalization: tuple[list[float], list[float]] | None = None

    def attach(self, benchmark: Any, train: Iterable[int], test: Iterable[int]) -> Any:
        counts = Counter(train), Counter(test)
        classes = listed(
            f"{name} ({counts[0][i]} + {counts[1][i]})" for i, name in enumerate(self.class_names)
        )
        lines = [f"{len(self.class_names)} classes (training + test samples): {classes}", *self.findings]
        if self.normalization:
            mean, deviation = (listed(f"{value:.4g}" for value in values) for values in self.normalization)
            lines.append(f"Normalised with the mean {mean} and the deviation {deviation}.")
        vars(benchmark).update(vars(self), findings=lines)
        return benchmark


def digest_of_arrays(arrays: Iterable[np.ndarray]) -> str:
    total = hashlib.sha256()
    for array in arrays:
        total.update(np.ascontiguousarray(array).data)
    return total.hexdigest()[:12]


def channel_statistics(x: np.ndarray) -> tuple[list[float], list[float]]:
    """Of each feature, or of each channel of images. What is constant is not scaled."""
    axes = (0,) if x.ndim == 2 else (0, 1, 2) if x.ndim == 3 else (0, *range(2, x.ndim))
    mean, deviation = (
        np.atleast_1d(measure(x, axis=axes, dtype=np.float64)) for measure in (np.mean, np.std)
    )
    return mean.tolist(), np.where(deviation > 0, deviation, 1.0).tolist()


def refuse_test_fraction(test_fraction: float, source: object) -> None:
    if test_fraction != TEST_FRACTION:
        raise ValueError(
            f"test_fraction has no effect, because {source} has test samples of its own. Leave it out."
        )


def hold_out(labels: Sequence[int] | np.ndarray, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """The indices to keep and to hold out: that share of each class, the same at every call."""
    labels = np.asarray(labels)
    generator = np.random.RandomState(0)
    held = np.zeros(len(labels), dtype=bool)
    for label in np.unique(labels):
        members = generator.permutation(np.flatnonzero(labels == label))
        held[members[: min(max(round(fraction * len(members)), 1), len(members) - 1)]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def split_off_test(labels: Sequence[int] | np.ndarray, test_fraction: float) -> tuple[np.ndarray, np.ndarray]:
    check_range(0.001, 0.999, test_fraction=test_fraction)
    return hold_out(labels, test_fraction)


def class_stream(
    train: Any,
    test: Any,
    about: Description,
    *,
    n_experiences: int,
    return_task_id: bool,
    seed: int | None,
    fixed_class_order: Sequence[int] | None,
    first_experience_classes: int | None,
    **transforms: Any,
) -> Any:
    """Class-incremental with the ids as they are, or task-incremental with ids from 0 in each task."""
    check_counts(n_experiences=n_experiences)
    class_names = about.class_names
    order = list(range(len(class_names)) if fixed_class_order is None else fixed_class_order)
    if len(set(order)) < len(order) or not set(order) <= set(range(len(class_names))):
        raise ValueError(f"fixed_class_order must hold distinct ids from 0 to {len(class_names) - 1}")
    for role, dataset in (("training", train), ("test", test)):
        if missing := sorted(set(order) - set(dataset.targets)):
            raise ValueError(f"The class {class_names[missing[0]]!r} has no {role} samples")
    if left_out := [name for index, name in enumerate(class_names) if index not in order]:
        remark(f"fixed_class_order leaves out the classes {listed(left_out)}.")
    first = first_experience_classes
    classes, experiences = (len(order) - first, n_experiences - 1) if first else (len(order), n_experiences)
    if experiences < 1 or classes < experiences or classes % experiences:
        raise ValueError(
            f"{len(order)} classes cannot be shared evenly among {n_experiences} experiences. "
            "Change n_experiences or first_experience_classes."
        )
    benchmark = nc_benchmark(
        train,
        test,
        n_experiences,
        task_labels=return_task_id,
        seed=seed,
        fixed_class_order=fixed_class_order,
        per_exp_classes={0: first} if first else None,
        class_ids_from_zero_in_each_exp=return_task_id,
        **transforms,
    )
    return about.attach(benchmark, train.targets, test.targets)


def first_classes(about: Description, train: Any, test: Any, **options: Any) -> tuple[list[int], list[int]]:
    """The order of the classes that ``class_stream`` gives with these options, and its first experience's."""
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        benchmark = class_stream(train, test, about, **options)
    return list(benchmark.classes_order_original_ids), list(benchmark.original_classes_in_exp[0])


def domain_stream(
    domains: dict[str, tuple[Any, Any]],
    about: Description,
    return_task_id: bool,
    train_transform: Any = None,
    eval_transform: Any = None,
) -> Any:
    """One experience for each domain's training and test set. A class has the same id in all of them."""
    groups = {"train": (train_transform, None), "eval": (eval_transform, None)}
    streams: dict[str, list[Any]] = {"train": [], "test": []}
    for index, (name, splits) in enumerate(domains.items()):
        if missing := [
            text for label, text in enumerate(about.class_names) if label not in set(splits[0].targets)
        ]:
            remark(f"The domain {name} has no training samples of {listed(missing)}.")
        for stream, group, dataset in zip(streams.values(), groups, splits, strict=True):
            if not len(dataset):
                raise ValueError(f"The domain {name} has too few samples to hold any out for testing")
            stream.append(
                _make_taskaware_classification_dataset(
                    dataset,
                    transform_groups=groups,
                    initial_transform_group=group,
                    task_labels=index * return_task_id,
                )
            )
    about.findings.insert(0, f"Domains, in order: {listed(domains)}")
    benchmark = with_task_labels(with_classes_timeline(benchmark_from_datasets(**streams)))
    for experience in (*benchmark.train_stream, *benchmark.test_stream):
        # Avalanche gives sets here, which its own task heads cannot take.
        experience.classes_in_this_experience = sorted(experience.classes_in_this_experience)
        experience.task_labels = sorted(experience.task_labels)
    train, test = (
        [label for splits in domains.values() for label in splits[side].targets] for side in (0, 1)
    )
    return about.attach(benchmark, train, test)


def chosen_domains(available: Iterable[str], domains: Sequence[str] | None, root: object) -> list[str]:
    """By default in the order of their names, where day2 comes before day10."""
    names = sorted(available, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    chosen = names if domains is None else list(map(str, domains))
    if unknown := [name for name in chosen if name not in names]:
        raise ValueError(f"domains: {root} has no {unknown[0]}. It has {listed(names)}")
    if not chosen:
        raise ValueError(f"{root} needs one folder or file for each domain, and has none")
    if left_out := [name for name in names if name not in chosen]:
        remark(f"domains leaves out {listed(left_out)}.")
    return chosen
