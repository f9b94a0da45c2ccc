"""Class statistics and the features' drift, gathered batch by batch."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

RANK = 48
_SPARE_ROWS, _RIDGE = 24, 0.01


@dataclass
class OfClass:
    """The scatter about ``mean`` is rowsᵀ·rows, and a rest with the trace ``rest``."""

    count: int
    mean: Tensor
    rows: Tensor
    rest: float = 0.0

    def join(self, other: "OfClass") -> Tensor:
        """Returns the row that the distance between the two means adds to the scatter."""
        total = self.count + other.count
        between = ((self.count * other.count / total) ** 0.5 * (other.mean - self.mean))[None]
        self.mean = self.mean.lerp(other.mean, other.count / total)
        self.count, self.rest = total, self.rest + other.rest
        self.rows = torch.cat([self.rows, other.rows, between])
        if len(self.rows) > RANK + _SPARE_ROWS:
            self.truncate()
        return between

    def truncate(self) -> None:
        if len(self.rows) > RANK:
            values, turns = torch.linalg.eigh(self.rows.double() @ self.rows.double().T)
            self.rest += values[:-RANK].sum().clamp(min=0).item()
            self.rows = turns[:, -RANK:].T.to(self.rows) @ self.rows


@dataclass
class Classes:
    """On the CPU. ``scatter`` is the exact sum of the classes' own."""

    each: dict[int, OfClass] = field(default_factory=dict)
    scatter: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))

    def add(self, features: Tensor, labels: Tensor) -> None:
        added = []
        for label in labels.unique().tolist():
            own = features[labels == label]
            new = OfClass(len(own), mean := own.mean(dim=0), own - mean)
            added.append(new.rows)
            if label in self.each:
                added.append(self.each[label].join(new))
            else:
                self.each[label] = new
                new.truncate()
        if added:
            rows = torch.cat(added).double()
            self.scatter = self.scatter + rows.T @ rows

    def carry(self, matrix: Tensor, shift: Tensor) -> None:
        """To the features x·matrix + shift."""
        before, self.scatter = self.scatter.trace(), matrix.T @ self.scatter @ matrix
        growth = (self.scatter.trace() / before).nan_to_num(1).item()
        matrix, shift = matrix.float(), shift.float()
        for own in self.each.values():
            own.mean, own.rows, own.rest = own.mean @ matrix + shift, own.rows @ matrix, own.rest * growth


class Drift:
    """The ridge regression of the features' change on the features before."""

    def __init__(self) -> None:
        self._products: Tensor | int = 0

    def add(self, before: Tensor, after: Tensor, weight: float = 1.0) -> None:
        before = before.double()
        known = torch.cat([torch.ones_like(before[:, :1]), before], dim=1)
        self._products = self._products + weight * known.T @ torch.cat([known, after - before], dim=1)

    def solved(self) -> tuple[Tensor, Tensor]:
        """The matrix and the shift that give the features after."""
        assert isinstance(self._products, Tensor)
        count, size = self._products[0, 0], len(self._products) - 1
        means, products = self._products[0, 1:] / count, self._products[1:, 1:] / count
        covariances = products - means[:size, None] * means
        identity = torch.eye(size, dtype=means.dtype)
        # Fewer samples than features say little about the matrix.
        ridge = _RIDGE * (1 + size / count) * covariances[:, :size].trace() / size
        floor = 1e-9 * products[:, :size].trace() + 1e-30
        change = torch.linalg.solve(covariances[:, :size] + (ridge + floor) * identity, covariances[:, size:])
        return identity + change, means[size:] - means[:size] @ change
