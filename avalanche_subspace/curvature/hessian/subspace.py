"""An orthonormal basis in weight space, and how two of them compare."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from avalanche_subspace.core.tensors import common_slice


@dataclass(frozen=True, eq=False)
class Subspace:
    """The span of k eigenvectors.

    Attributes:
        vectors: k × p, with orthonormal rows.
        values: the k eigenvalues, descending.
        names: the parameters behind the p columns, in order.
        shapes: the shapes of those parameters.
        residual: the largest ‖Hv − λv‖ / |λ|, where the solver measured it.
    """

    vectors: Tensor
    values: Tensor
    names: tuple[str, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = ()
    residual: float | None = None

    def __getitem__(self, rows: slice) -> "Subspace":
        return replace(self, vectors=self.vectors[rows], values=self.values[rows])

    def project(self, vector: Tensor) -> Tensor:
        """The part of ``vector`` that lies in the subspace."""
        return (self.vectors @ vector) @ self.vectors

    def overlap(self, other: "Subspace") -> float:
        """‖U·Vᵀ‖² / k: 1 for the same space, 0 for orthogonal ones.

        Columns are matched by parameter name, so a head may have grown in between.
        """
        if self.names and other.names:
            return blockwise_overlap(self.by_parameter(), other.by_parameter())
        return blockwise_overlap({"": self.vectors}, {"": other.vectors})

    def by_parameter(self) -> dict[str, Tensor]:
        """The vectors, cut into one k × shape block a parameter."""
        blocks = self.vectors.split([math.prod(shape) for shape in self.shapes], dim=1)
        return {
            name: block.reshape(len(block), *shape)
            for name, shape, block in zip(self.names, self.shapes, blocks, strict=True)
        }


def blockwise_overlap(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> float:
    """The overlap of two bases in named blocks. Entries that only one of them has count as zero."""
    ours, theirs = next(iter(first.values())), next(iter(second.values()))
    products = ours.new_zeros(len(ours), len(theirs))
    for name, block in first.items():
        if name in second:
            corner = (slice(None), *common_slice(block.shape[1:], second[name].shape[1:]))
            other = second[name][corner].reshape(len(theirs), -1).to(block)
            products += block[corner].reshape(len(ours), -1) @ other.T
    return products.square().sum().item() / min(products.shape)
