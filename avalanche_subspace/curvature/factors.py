"""One Kronecker factor, either dense or as low rank plus isotropic.

A factor is a batch of symmetric positive semi-definite matrices: one for a linear layer, and one for each
group of a grouped convolution. In an input factor, row and column 0 belong to the bias, if there is one.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_subspace.core.tensors import cast_like, to_float64, zero_padded

DEFAULT_RANK = 128
# Up to this side, and in a layer of up to this many weights, a dense factor costs next to nothing.
_MAX_CHEAP_SIDE = 1024
_MAX_CHEAP_LAYER = 250_000


def rank_for(side: int, other_side: int, rank: int | None) -> int | None:
    """The number of eigenpairs to keep of a factor with this ``side``, or None to keep it dense."""
    is_cheap = side <= _MAX_CHEAP_SIDE and side * other_side <= _MAX_CHEAP_LAYER
    if rank is None or side <= 2 * rank or is_cheap:
        return None
    return rank


class Factor(ABC):
    """A batch of symmetric positive semi-definite matrices. No operation changes it in place."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The number of matrices, and their side."""

    @abstractmethod
    def traces(self) -> Tensor: ...

    @abstractmethod
    def dense(self) -> Tensor:
        """The matrices, as batch × side × side."""

    @abstractmethod
    def low_rank(self, rank: int) -> "LowRankFactor":
        """An approximation with the same trace. A factor that is low-rank already keeps its own rank."""

    @abstractmethod
    def to(self, device: torch.device) -> "Factor": ...

    @abstractmethod
    def restricted(self, indices: slice) -> "Factor":
        """The principal submatrices of these rows and columns."""

    @abstractmethod
    def with_bias_added(self) -> "Factor":
        """With a new row and column 0, for a bias that was not measured."""

    @abstractmethod
    def with_bias_scaled(self, ratio: float) -> "Factor":
        """As if the bias's constant input had been ``ratio`` times as large."""

    @abstractmethod
    def __truediv__(self, divisor: float | Tensor) -> "Factor": ...

    @abstractmethod
    def __matmul__(self, columns: Tensor) -> Tensor: ...

    @abstractmethod
    def plus_earlier(self, earlier: "Factor") -> "Factor":
        """The sum, in this factor's size and form. A smaller term counts as zero where it has no entries."""

    @property
    def side(self) -> int:
        return self.shape[1]

    def __add__(self, later: "Factor") -> "Factor":
        return later.plus_earlier(self)

    def normalised(self) -> "Factor":
        """Scaled to a mean eigenvalue of 1, unless it is zero."""
        mean = self.traces().mean() / self.side
        return self / mean if mean > 0 else self

    def projected(self, columns: Tensor) -> "DenseFactor":
        """Vᵀ·F·V, for the matrix V of these ``columns``."""
        return DenseFactor(columns.mT @ (self @ columns))


@dataclass(frozen=True)
class DenseFactor(Factor):
    """A factor that is stored whole, as batch × side × side."""

    matrix: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1]

    def traces(self) -> Tensor:
        return self.matrix.diagonal(dim1=1, dim2=2).sum(dim=1)

    def dense(self) -> Tensor:
        return self.matrix

    def low_rank(self, rank: int) -> "LowRankFactor":
        values, vectors = torch.linalg.eigh(to_float64(self.matrix))
        values = cast_like(values[:, -rank:], self.matrix)
        vectors = cast_like(vectors[:, :, -rank:], self.matrix)
        return LowRankFactor.truncated(vectors * values[:, None].clamp(min=0).sqrt(), self.traces(), rank)

    def to(self, device: torch.device) -> "DenseFactor":
        return DenseFactor(self.matrix.to(device))

    def restricted(self, indices: slice) -> "DenseFactor":
        return DenseFactor(self.matrix[:, indices, indices])

    def with_bias_added(self) -> "DenseFactor":
        return DenseFactor(F.pad(self.matrix, (1, 0, 1, 0)))

    def with_bias_scaled(self, ratio: float) -> "DenseFactor":
        matrix = self.matrix.clone()
        matrix[:, 0, :] *= ratio
        matrix[:, :, 0] *= ratio
        return DenseFactor(matrix)

    def __truediv__(self, divisor: float | Tensor) -> "DenseFactor":
        return DenseFactor(self.matrix / divisor)

    def __matmul__(self, columns: Tensor) -> Tensor:
        return self.matrix @ columns.to(self.matrix)

    def plus_earlier(self, earlier: Factor) -> "DenseFactor":
        return DenseFactor(self.matrix + zero_padded(earlier.dense(), self.matrix.shape).to(self.matrix))


@dataclass(frozen=True)
class LowRankFactor(Factor):
    """The factor R·Rᵀ + ρ·I.

    Attributes:
        root: R, as batch × side × rank.
        isotropic: ρ for each matrix of the batch, which is the mean of the eigenvalues that were dropped.
    """

    root: Tensor
    isotropic: Tensor

    @staticmethod
    def truncated(root: Tensor, trace: Tensor, rank: int, isotropic: Tensor | None = None) -> "LowRankFactor":
        """The top eigenpairs of root·rootᵀ + isotropic·I. Other directions share the remaining trace."""
        values, rotation = torch.linalg.eigh(to_float64(root.mT @ root))
        values = cast_like(values[:, -rank:], root).clamp(min=0)
        rotation = cast_like(rotation[:, :, -rank:], root)
        if isotropic is not None:
            values = values + isotropic.to(root)[:, None]
        dropped_mean = (trace - values.sum(dim=1)).clamp(min=0) / max(root.shape[1] - rank, 1)
        lengths = (values - dropped_mean[:, None]).clamp(min=0).sqrt()
        vectors = F.normalize(root @ rotation, dim=1, eps=1e-30)
        return LowRankFactor(vectors * lengths[:, None], dropped_mean)

    @property
    def shape(self) -> tuple[int, int]:
        return self.root.shape[0], self.root.shape[1]

    def traces(self) -> Tensor:
        return self.root.square().sum(dim=(1, 2)) + self.side * self.isotropic

    def dense(self) -> Tensor:
        matrix = self.root @ self.root.mT
        matrix.diagonal(dim1=1, dim2=2).add_(self.isotropic[:, None])
        return matrix

    def low_rank(self, rank: int) -> "LowRankFactor":
        return self

    def to(self, device: torch.device) -> "LowRankFactor":
        return LowRankFactor(self.root.to(device), self.isotropic.to(device))

    def restricted(self, indices: slice) -> "LowRankFactor":
        return LowRankFactor(self.root[:, indices], self.isotropic)

    def with_bias_added(self) -> "LowRankFactor":
        return LowRankFactor(F.pad(self.root, (0, 0, 1, 0)), self.isotropic)

    def with_bias_scaled(self, ratio: float) -> "LowRankFactor":
        # The isotropic part cannot be scaled for one row alone, so this is approximate.
        root = self.root.clone()
        root[:, 0] *= ratio
        return LowRankFactor(root, self.isotropic)

    def __truediv__(self, divisor: float | Tensor) -> "LowRankFactor":
        return LowRankFactor(self.root / divisor**0.5, self.isotropic / divisor)

    def __matmul__(self, columns: Tensor) -> Tensor:
        columns = columns.to(self.root)
        return self.root @ (self.root.mT @ columns) + self.isotropic[:, None, None] * columns

    def plus_earlier(self, earlier: Factor) -> "LowRankFactor":
        batch, side, rank = self.root.shape
        other = earlier.to(self.root.device).low_rank(rank)
        other_root = zero_padded(other.root, (batch, side, other.root.shape[2])).to(self.root)
        return LowRankFactor.truncated(
            torch.cat([other_root, self.root], dim=2),
            other.traces() + self.traces(),
            rank,
            isotropic=other.isotropic * other.side / side + self.isotropic,
        )
