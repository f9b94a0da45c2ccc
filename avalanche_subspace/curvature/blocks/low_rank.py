"""A low-rank block across many layers, such as the top eigenpairs of a Hessian."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from avalanche_subspace.core.tensors import at_least_float32, flatten, unflatten, zero_padded
from avalanche_subspace.core.weights import StackedParameter
from avalanche_subspace.curvature.blocks.base import Block, Tensors, at_zero
from avalanche_subspace.curvature.functions import SpectralFunction
from avalanche_subspace.curvature.hessian import krylov

# A row of R that is shorter than this share of the longest is a rounding error.
_MIN_ROW_LENGTH = 1e-2


@dataclass(frozen=True)
class LowRankBlock(Block):
    """The curvature RᵀR, where the rows of R are orthogonal.

    Attributes:
        root: R, cut into a tensor of rows × shape for each parameter.
        rank: the number of rows that a sum keeps.
    """

    kind = "hessian"

    root: Mapping[str, Tensor]
    rank: int

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.root)

    def apply(self, f: SpectralFunction, delta: Tensors) -> dict[str, Tensor]:
        values, vectors = self._eigenpairs
        tensors = [delta[name] for name in self.names]
        flat = flatten(tensors)
        elsewhere = at_zero(f, values)
        result = elsewhere * flat + ((f(values) - elsewhere) * (vectors @ flat)) @ vectors
        return dict(zip(self.names, unflatten(result, tensors), strict=True))

    def mean(self, f: SpectralFunction, parameters: Tensors) -> float:
        values, vectors = self._eigenpairs
        elsewhere = at_zero(f, values)
        return (elsewhere + (f(values) - elsewhere).sum() / vectors.shape[1]).item()

    def for_groups(self, groups: Mapping[str, StackedParameter]) -> "LowRankBlock":
        """The block of these live parameters alone, in their present shapes."""
        root = {}
        for name, part in self.root.items():
            if name in groups:
                padded = zero_padded(part, (len(part), *groups[name].shape))
                for member, piece in groups[name].split(padded, dim=1).items():
                    root[member] = piece.to(at_least_float32(groups[name].parameters[member]))
        block = replace(self, root=root)
        # Without some of their entries, the rows are no longer orthogonal.
        is_whole = self.root.keys() <= groups.keys()
        return block if is_whole or not root else block._with_rows(block._rows(block._shapes), block._shapes)

    def __mul__(self, weight: float) -> "LowRankBlock":
        return replace(self, root={name: part * weight**0.5 for name, part in self.root.items()})

    def __add__(self, later: "LowRankBlock") -> "LowRankBlock":
        """The best approximation of the sum at the ``later`` block's rank, and in its shapes."""
        shapes = self._shapes | later._shapes
        rows = later._rows(shapes)
        return later._with_rows(torch.cat([rows, self._rows(shapes).to(rows)]), shapes)

    @cached_property
    def _eigenpairs(self) -> tuple[Tensor, Tensor]:
        rows = self._rows(self._shapes)
        lengths = rows.norm(dim=1)
        is_real = lengths > _MIN_ROW_LENGTH * lengths.max()
        return lengths[is_real].square(), rows[is_real] / lengths[is_real, None]

    @property
    def _shapes(self) -> dict[str, torch.Size]:
        return {name: part.shape[1:] for name, part in self.root.items()}

    def _rows(self, shapes: Mapping[str, torch.Size]) -> Tensor:
        """R as one matrix for parameters of these shapes, with zeros for the entries that it lacks."""
        first = next(iter(self.root.values()))
        columns = []
        for name, shape in shapes.items():
            part = self.root.get(name, first.new_zeros(len(first), *shape))
            columns.append(zero_padded(part, (len(first), *shape)).reshape(len(first), -1))
        return torch.cat(columns, dim=1)

    def _with_rows(self, rows: Tensor, shapes: Mapping[str, torch.Size]) -> "LowRankBlock":
        """The block with the top eigenpairs of rowsᵀ·rows."""
        _, rotation = krylov.descending_eigh(rows @ rows.T)
        parts = (rotation[: self.rank] @ rows).split([shape.numel() for shape in shapes.values()], dim=1)
        pairs = zip(shapes.items(), parts, strict=True)
        return replace(self, root={name: part.reshape(-1, *shape).clone() for (name, shape), part in pairs})
