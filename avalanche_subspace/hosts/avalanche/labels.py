"""The labels that a data set yields. A ``target_transform`` makes them differ from its ``targets``."""

from typing import Any

from avalanche_subspace.core.isolation import private_randomness
from avalanche_subspace.hosts.avalanche.batches import is_batchable, values_of

# A class is a task label and a class id. With one head for all tasks, the task label is always 0.
Class = tuple[int, int]


def classes_of(dataset: Any, by_task: bool) -> list[Class]:
    """The class of each sample."""

    def yielded(index: int) -> Class:
        sample = dataset[index]
        return int(sample[2]) if by_task else 0, int(sample[1])

    with private_randomness(0):
        if hasattr(dataset, "targets") and (not by_task or hasattr(dataset, "targets_task_labels")):
            tasks = values_of(dataset.targets_task_labels) if by_task else [0] * len(dataset)
            stored = [
                (int(task), int(label)) for task, label in zip(tasks, values_of(dataset.targets), strict=True)
            ]
            if is_batchable(dataset) or all(yielded(i)[1] == stored[i][1] for i in _firsts_and_lasts(stored)):
                return stored
        return list(map(yielded, range(len(dataset))))


def _firsts_and_lasts(classes: list[Class]) -> set[int]:
    last = {label: index for index, label in enumerate(classes)}
    first = {label: index for index, label in reversed(list(enumerate(classes)))}
    return {*first.values(), *last.values()}


def class_ids(dataset: Any) -> list[int]:
    return sorted({label for _, label in classes_of(dataset, by_task=False)})
