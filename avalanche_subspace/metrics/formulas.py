"""Summaries of an accuracy matrix, whose entry (i, j) is the accuracy on experience j after training on i."""

from collections.abc import Sequence
from statistics import fmean

Matrix = Sequence[Sequence[float]]


def seen_accuracies(matrix: Matrix, sizes: Sequence[int]) -> list[float]:
    """After each experience, the accuracy on all test samples of the experiences so far."""
    return [fmean(row[: i + 1], weights=sizes[: i + 1]) for i, row in enumerate(matrix)]


def learning_accuracy(matrix: Matrix) -> float | None:
    """The mean accuracy on each experience just after training on it, or None if one has no test set."""
    if len(matrix) != len(matrix[0]):
        return None
    return fmean(row[i] for i, row in enumerate(matrix))


def max_forgetting(matrix: Matrix) -> float | None:
    """The mean, over the earlier experiences, of the best earlier accuracy minus the last one."""
    *earlier, last = matrix
    earlier_count = min(len(earlier), len(last) - 1)
    drops = [max(row[j] for row in earlier) - last[j] for j in range(earlier_count)]
    return fmean(drops) if drops else None


def forward_transfer(matrix: Matrix, untrained: Sequence[float]) -> float | None:
    """The mean accuracy on each experience just before training on it, minus the untrained model's."""
    gains = [matrix[i - 1][i] - untrained[i] for i in range(1, min(len(matrix), len(untrained)))]
    return fmean(gains) if gains else None
