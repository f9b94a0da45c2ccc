"""Streaming estimates of each class's mean and scatter, and of the drift of the features.

The scatter of some features x is Σ (x − mean)·(x − mean)ᵀ, which is their covariance times their number.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

# The directions kept of each class's scatter, so that its memory is linear in the number of features.
RANK = 48
# The rows that may pile up beyond the rank, so that not every batch needs an eigendecomposition.
_SPARE_ROWS = 24
# The ridge penalty of the drift's regression, relative to the features' mean variance. It shrinks the fitted
# map towards the identity.
_RIDGE_PENALTY = 0.01
# These two keep that regression solvable when the features are constant, or all zero.
_RELATIVE_JITTER = 1e-9
_ABSOLUTE_JITTER = 1e-30


@dataclass
class OfClass:
    """The statistics of one class's features, with a low-rank approximation of their scatter.

    Attributes:
        count: the number of samples.
        mean: their mean.
        rows: a factor of the scatter, which is about rowsᵀ·rows.
        rest: the trace of the part of the scatter that truncation has dropped.
    """

    count: int
    mean: Tensor
    rows: Tensor
    rest: float = 0.0

    def merge(self, other: "OfClass") -> Tensor:
        """Add the samples of ``other`` to these statistics.

        The joint scatter is the sum of the two plus bᵀ·b, where b = √(n₁·n₂ / (n₁ + n₂))·(mean₂ − mean₁).
        The row b is returned.
        """
        total = self.count + other.count
        between = ((self.count * other.count / total) ** 0.5 * (other.mean - self.mean))[None]
        self.mean = self.mean.lerp(other.mean, other.count / total)
        self.count = total
        self.rest += other.rest
        self.rows = torch.cat([self.rows, other.rows, between])
        if len(self.rows) > RANK + _SPARE_ROWS:
            self.truncate()
        return between

    def truncate(self) -> None:
        """Keep the top ``RANK`` principal directions, and add the others' eigenvalues to ``rest``."""
        if len(self.rows) > RANK:
            eigenvalues, eigenvectors = torch.linalg.eigh(self.rows.double() @ self.rows.double().T)
            self.rest += eigenvalues[:-RANK].sum().clamp(min=0).item()
            self.rows = eigenvectors[:, -RANK:].T.to(self.rows) @ self.rows


@dataclass
class Classes:
    """The statistics of several classes, on the CPU.

    Attributes:
        each: the statistics of each class, by its label.
        scatter: the within-class scatter, which is the sum of the classes' scatters without truncation.
    """

    each: dict[int, OfClass] = field(default_factory=dict)
    scatter: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))

    def add(self, features: Tensor, labels: Tensor) -> None:
        """Update the statistics with one batch."""
        scatter_rows = []
        for label in labels.unique().tolist():
            members = features[labels == label]
            mean = members.mean(dim=0)
            statistics = OfClass(len(members), mean, members - mean)
            scatter_rows.append(statistics.rows)
            if label in self.each:
                between = self.each[label].merge(statistics)
                scatter_rows.append(between)
            else:
                self.each[label] = statistics
                statistics.truncate()
        if scatter_rows:
            rows = torch.cat(scatter_rows).double()
            self.scatter = self.scatter + rows.T @ rows

    def merge(self, other: "Classes") -> None:
        """Add the samples of ``other``, which may have some of the same classes."""
        self.scatter = self.scatter + other.scatter
        for label, statistics in other.each.items():
            if label in self.each:
                between = self.each[label].merge(statistics).double()
                self.scatter += between.T @ between
            else:
                self.each[label] = statistics

    def total_count(self) -> int:
        """The number of samples in all classes together."""
        return sum(statistics.count for statistics in self.each.values())

    def transform(self, matrix: Tensor, shift: Tensor) -> None:
        """Turn the statistics of the features x into those of x·matrix + shift."""
        trace_before = self.scatter.trace()
        self.scatter = matrix.T @ self.scatter @ matrix
        # Only the trace of a truncated part is known, so it is scaled like that of the within-class scatter.
        growth = (self.scatter.trace() / trace_before).nan_to_num(1).item()
        matrix = matrix.float()
        shift = shift.float()
        for statistics in self.each.values():
            statistics.mean = statistics.mean @ matrix + shift
            statistics.rows = statistics.rows @ matrix
            statistics.rest *= growth


class Drift:
    """A ridge regression that predicts the change of the features from their earlier values.

    With x the features before and d their change, d ≈ x·A + b, where A = (Cov(x, x) + α·I)⁻¹·Cov(x, d).
    """

    def __init__(self) -> None:
        # The sum over the samples of [1, x]ᵀ·[1, x, d].
        self._products: Tensor | int = 0

    def add(self, before: Tensor, after: Tensor) -> None:
        """Add the features of one batch under the earlier and the current weights."""
        before = before.double()
        inputs = torch.cat([torch.ones_like(before[:, :1]), before], dim=1)
        self._products = self._products + inputs.T @ torch.cat([inputs, after - before], dim=1)

    def solve(self) -> tuple[Tensor, Tensor]:
        """Return the matrix I + A and the shift b, so that after ≈ before·matrix + shift."""
        assert isinstance(self._products, Tensor)
        count = self._products[0, 0]
        size = len(self._products) - 1
        means = self._products[0, 1:] / count
        second_moments = self._products[1:, 1:] / count
        input_mean, change_mean = means.split(size)
        covariances = second_moments - input_mean[:, None] * means
        input_covariance, cross_covariance = covariances.split(size, dim=1)

        # Fewer samples than features say little about the matrix, so the penalty grows with their ratio.
        penalty = _RIDGE_PENALTY * (1 + size / count) * input_covariance.trace() / size
        jitter = _RELATIVE_JITTER * second_moments[:, :size].trace() + _ABSOLUTE_JITTER
        identity = torch.eye(size, dtype=means.dtype)
        slope = torch.linalg.solve(input_covariance + (penalty + jitter) * identity, cross_covariance)
        return identity + slope, change_mean - input_mean @ slope
