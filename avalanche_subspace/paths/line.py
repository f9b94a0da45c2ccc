"""The straight line. It copies neither end, since a short training cannot pay for that on a large model."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from avalanche_subspace.core.tensors import flatten
from avalanche_subspace.paths.base import Path


class Line(Path):
    def __init__(self, start: Iterable[Tensor], end: Iterable[Tensor]) -> None:
        self._pairs = list(zip(start, end, strict=True))
        self.coefficients = self._pairs[0][0].new_zeros(0)

    def tensors(self, at: float) -> Iterator[Tensor]:
        """Those of ``point``, one at a time."""
        return (start.mul(1 - at).add_(end, alpha=at) for start, end in self._pairs)

    def point(self, at: float) -> Tensor:
        return flatten(self.tensors(at))

    def tangent(self, at: float) -> Tensor:
        return flatten(end - start for start, end in self._pairs)
