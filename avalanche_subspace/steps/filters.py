"""Linear maps that take protected directions out of a weight change."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from avalanche_subspace._flat import flatten, unflatten, widened
from avalanche_subspace.curvature.kronecker import lowrank
from avalanche_subspace.curvature.kronecker.bases import Basis, Gain, KroneckerMap, joint_basis
from avalanche_subspace.curvature.kronecker.curvature import LayerCurvature
from avalanche_subspace.curvature.kronecker.layers import Layer
from avalanche_subspace.curvature.kronecker.layers.lora import LoRA
from avalanche_subspace.curvature.kronecker.lowrank import Factor


class Filter(Protocol):
    kind: str
    parameters: list[Tensor]
    free_share: float

    def __call__(self, changes: Sequence[Tensor]) -> Sequence[Tensor]: ...


class KroneckerFilter:
    """For the curvature ``outputs`` ⊗ ``inputs``, whose eigenvectors are products of theirs."""

    kind = "kronecker"

    def __init__(self, curvature: LayerCurvature, gain: Gain) -> None:
        self._map, layer = KroneckerMap(*curvature.bases(), gain), curvature.layer
        self._layer, self.parameters = layer, layer.parameters
        self.free_share = self._map.passing_share(*layer.shape[1:])

    def __call__(self, changes: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._layer.split(self._map(self._layer.join(changes)))


class LoRAFilter:
    """For an adapter B·A on a layer with the curvature ``outputs`` ⊗ ``inputs``.

    A change of A moves the merged weight by B·ΔA, and one of B by ΔB·A. Each is filtered with the
    curvature per unit of that movement, so the result does not depend on how the product is split.
    """

    kind = "kronecker"
    _DAMPING = 1e-4

    def __init__(self, adapter: LoRA, curvature: LayerCurvature, gain: Gain) -> None:
        self._outputs, self._inputs, self._gain = curvature.outputs, curvature.inputs, gain
        self._left, self._right = curvature.bases()
        self.parameters = [adapter.down, adapter.up]
        self.free_share = KroneckerMap(self._left, self._right, gain).passing_share(
            self._left.side, self._right.side
        )

    def __call__(self, changes: Sequence[Tensor]) -> Sequence[Tensor]:
        # B′·A′ − B·A = ΔB·A + B′·ΔA exactly, for the old A and the new B.
        of_down, of_up = (change.flatten(1)[None] for change in changes)
        down, up = (widened(parameter.detach()).flatten(1)[None] for parameter in self.parameters)
        kept_up = KroneckerMap(self._left, self._within((down - of_down).mT, self._inputs), self._gain)(of_up)
        kept_down = KroneckerMap(self._within(up - of_up + kept_up, self._outputs), self._right, self._gain)(
            of_down
        )
        return [
            kept.reshape(change.shape) for kept, change in zip((kept_down, kept_up), changes, strict=True)
        ]

    def _within(self, columns: Tensor, factor: Factor) -> Basis:
        """The factor on the span of ``columns``. Where they are zero, as a fresh B is, it has the value 1."""
        columns = columns / columns.norm().clamp(min=1e-30)
        seen = lowrank.seen_through(factor, columns.to(lowrank.roots_or_whole(factor)))
        return joint_basis((columns.mT @ columns).to(seen), seen, self._DAMPING)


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
