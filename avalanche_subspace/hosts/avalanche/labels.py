"""The labels that a data set yields. A ``target_transform`` makes them differ from its ``targets``."""

from typing import Any

from avalanche_subspace.core.isolation import private_randomness
from avalanche_subspace.hosts.avalanche.batches import is_batchable, values_of

# A class is a task label and a class id. With one head for all tasks, the task label is always 0.
Class = tuple[int, int]


def classes_of(dataset: Any, by_task: bool) -> list[Class]:
    """The class of each sample, from ``targets`` if those are reliable, and otherwise by reading it."""

    def read_class(index: int) -> Class:
        sample = dataset[index]
        task = int(sample[2]) if by_task else 0
        return task, int(sample[1])

    with private_randomness(0):  # Reading a sample may draw a random augmentation.
        if hasattr(dataset, "targets") and (not by_task or hasattr(dataset, "targets_task_labels")):
            tasks = values_of(dataset.targets_task_labels) if by_task else [0] * len(dataset)
            labels = values_of(dataset.targets)
            declared = [(int(task), int(label)) for task, label in zip(tasks, labels, strict=True)]
            # A batchable data set has no custom target_transform. Any other is spot-checked.
            if is_batchable(dataset):
                return declared
            if all(read_class(index)[1] == declared[index][1] for index in _first_and_last_indices(declared)):
                return declared
        return [read_class(index) for index in range(len(dataset))]


def _first_and_last_indices(classes: list[Class]) -> set[int]:
    """The indices of the first and the last sample of each class."""
    last = {label: index for index, label in enumerate(classes)}
    first = {label: index for index, label in reversed(list(enumerate(classes)))}
    return {*first.values(), *last.values()}


def class_ids(dataset: Any) -> list[int]:
    """The sorted class ids that occur in a data set."""
    return sorted({label for _, label in classes_of(dataset, by_task=False)})
