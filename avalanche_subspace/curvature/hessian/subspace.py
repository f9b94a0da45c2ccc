"""An orthonormal basis in parameter space, and the overlap of two such bases."""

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
        names: the names of the parameters that the p columns belong to, in order.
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
        """The orthogonal projection of ``vector`` onto the subspace."""
        return (self.vectors @ vector) @ self.vectors

    def overlap(self, other: "Subspace") -> float:
        """The overlap ‖U Vᵀ‖² / k of two bases, which is 1 for the same space and 0 for orthogonal ones.

        It is the mean squared cosine of their principal angles. Columns are matched by parameter name, so
        a head may have grown in between.
        """
        if self.names and other.names:
            return blockwise_overlap(self.by_parameter(), other.by_parameter())
        return blockwise_overlap({"": self.vectors}, {"": other.vectors})

    def by_parameter(self) -> dict[str, Tensor]:
        """Split the vectors into one block for each parameter, of shape (k, *parameter.shape)."""
        blocks = self.vectors.split([math.prod(shape) for shape in self.shapes], dim=1)
        return {
            name: block.reshape(len(block), *shape)
            for name, shape, block in zip(self.names, self.shapes, blocks, strict=True)
        }


def blockwise_overlap(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> float:
    """``Subspace.overlap`` for bases in named blocks. An entry that only one basis has is 0 in the other."""
    first_block = next(iter(first.values()))
    first_count = len(first_block)
    second_count = len(next(iter(second.values())))
    products = first_block.new_zeros(first_count, second_count)
    for name, block in first.items():
        if name in second:
            common = (slice(None), *common_slice(block.shape[1:], second[name].shape[1:]))
            other = second[name][common].reshape(second_count, -1).to(block)
            products += block[common].reshape(first_count, -1) @ other.T
    return products.square().sum().item() / min(products.shape)
