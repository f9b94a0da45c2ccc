"""Linear maps that take protected directions out of a weight change."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from avalanche_subspace._flat import flatten, unflatten
from avalanche_subspace.curvature.layers import Layer

# From the curvature along a direction to the share of the change that passes there.
Gain = Callable[[Tensor], Tensor]


class Filter(Protocol):
    kind: str
    parameters: list[Tensor]
    free_share: float

    def __call__(self, changes: Sequence[Tensor]) -> Sequence[Tensor]: ...


class KroneckerFilter:
    """For the curvature ``outputs`` ⊗ ``inputs``, whose eigenvectors are products of theirs."""

    kind = "kronecker"

    def __init__(self, layer: Layer, outputs: Tensor, inputs: Tensor, gain: Gain) -> None:
        (left_values, self._left), (right_values, self._right) = map(torch.linalg.eigh, (outputs, inputs))
        self._gains = gain(left_values.clamp(min=0)[:, :, None] * right_values.clamp(min=0)[:, None, :])
        self._layer, self.parameters = layer, layer.parameters
        self.free_share = self._gains.mean().item()

    def __call__(self, changes: Sequence[Tensor]) -> Sequence[Tensor]:
        rotated = self._left.mT @ self._layer.join(changes).to(self._gains) @ self._right
        return self._layer.split(self._left @ rotated.mul_(self._gains) @ self._right.mT)


class InputFilter:
    """Leaves a layer's response to the inputs in the range of ``projector`` as it is."""

    kind = "inputs"

    def __init__(self, layer: Layer, projector: Tensor) -> None:
        self._layer, self._projector, self.parameters = layer, projector, layer.parameters
        self.free_share = 1 - projector.diagonal(dim1=1, dim2=2).mean().item()

    def __call__(self, changes: Sequence[Tensor]) -> Sequence[Tensor]:
        change = self._layer.join(changes).to(self._projector)
        return self._layer.split(change.baddbmm(change, self._projector, alpha=-1))


class DiagonalFilter:
    kind = "diagonal"

    def __init__(self, parameters: list[Tensor], gains: Tensor) -> None:
        self.parameters, self._gains = parameters, gains.flatten()
        self.free_share = gains.mean().item()

    def __call__(self, changes: Sequence[Tensor]) -> Sequence[Tensor]:
        return unflatten(flatten(changes) * self._gains, self.parameters)


class LowRankFilter:
    """Has ``gains`` along the orthonormal rows of ``vectors``, and passes all else."""

    kind = "hessian"

    def __init__(self, parameters: list[Tensor], vectors: Tensor, gains: Tensor) -> None:
        self.parameters, self._vectors, self._losses = parameters, vectors, 1 - gains
        self.free_share = 1 - self._losses.sum().item() / vectors.shape[1]

    def __call__(self, changes: Sequence[Tensor]) -> Sequence[Tensor]:
        change = flatten(changes)
        return unflatten(change - (self._losses * (self._vectors @ change)) @ self._vectors, self.parameters)
