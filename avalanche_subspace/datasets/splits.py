"""From labelled samples to a stream of experiences."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from avalanche.benchmarks import nc_benchmark

from avalanche_subspace._checks import check_counts, check_range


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
    class_names: Sequence[str],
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
    order = list(range(len(class_names)) if fixed_class_order is None else fixed_class_order)
    if len(set(order)) < len(order) or not set(order) <= set(range(len(class_names))):
        raise ValueError(f"fixed_class_order must hold distinct ids from 0 to {len(class_names) - 1}")
    for role, dataset in (("training", train), ("test", test)):
        if missing := sorted(set(order) - set(dataset.targets)):
            raise ValueError(f"The class {class_names[missing[0]]!r} has no {role} samples")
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
    benchmark.class_names = list(class_names)
    return benchmark
