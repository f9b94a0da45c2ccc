"""Linear maps that take protected directions out of a weight change."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from avalanche_subspace.core.tensors import at_least_float32, flatten, unflatten
from avalanche_subspace.curvature import factors as lowrank
from avalanche_subspace.curvature.curvature import LayerCurvature
from avalanche_subspace.curvature.eigenbasis import Basis, Gain, KroneckerMap, joint_basis
from avalanche_subspace.curvature.factors import Factor
from avalanche_subspace.curvature.layers import Layer
from avalanche_subspace.curvature.layers.lora import LoRA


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

    def __init__(
        self, adapter: LoRA, curvature: LayerCurvature, gain: Gain, soft_strength: float | None
    ) -> None:
        self._outputs, self._inputs = curvature.outputs, curvature.inputs
        self._gain = gain
        self.strength: float | Tensor | None = soft_strength
        self._left, self._right = curvature.bases()
        self.parameters = [adapter.down, adapter.up]
        self.free_share = KroneckerMap(self._left, self._right, gain).passing_share(
            self._left.side, self._right.side
        )

    def __call__(self, changes: Sequence[Tensor]) -> Sequence[Tensor]:
        # B′·A′ − B·A = ΔB·A + B′·ΔA exactly, for the old A and the new B.
        of_down, of_up = (change.flatten(1)[None] for change in changes)
        down, up = (at_least_float32(parameter.detach()).flatten(1)[None] for parameter in self.parameters)
        kept_up = self._kept(of_up, self._left, (down - of_down).mT, self._inputs)
        kept_down = self._kept(of_down.mT, self._right, up - of_up + kept_up, self._outputs).mT
        return [
            kept.reshape(change.shape) for kept, change in zip((kept_down, kept_up), changes, strict=True)
        ]

    def _kept(self, change: Tensor, basis: Basis, columns: Tensor, factor: Factor) -> Tensor:
        """``factor`` counts on the span of ``columns``.

        Where they are zero, as a fresh B is, it has the value 1.
        """
        columns = (columns / columns.norm().clamp(min=1e-30)).to(basis.vectors)
        lengths, seen, change = (
            columns.mT @ columns,
            lowrank.seen_through(factor, columns),
            change.to(columns),
        )
        if self.strength is None:
            return KroneckerMap(basis, joint_basis(lengths, seen, self._DAMPING), self._gain)(change)
        # One small system for each eigenvalue. Unlike a decomposition, that does not make the host wait.
        ridge = self._DAMPING * torch.eye(lengths.shape[1], dtype=lengths.dtype, device=lengths.device)
        values = basis.values if basis.rest is None else torch.cat([basis.values, basis.rest[:, None]], dim=1)
        systems = lengths + ridge + self.strength * values[0, :, None, None] * (seen + ridge)
        maps = (lengths + ridge) @ torch.linalg.inv_ex(systems).inverse
        along = (basis.vectors.mT @ change).transpose(0, 1)
        if basis.rest is None:
            return basis.vectors @ (along @ maps).transpose(0, 1)
        return change @ maps[-1] + basis.vectors @ (along @ (maps[:-1] - maps[-1])).transpose(0, 1)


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
        self.parameters, self.gains = parameters, unflatten(gains.flatten(), parameters)
        self.free_share = gains.mean().item()

    def __call__(self, changes: Sequence[Tensor]) -> Sequence[Tensor]:
        return [change * gains for change, gains in zip(changes, self.gains, strict=True)]


class LowRankFilter:
    """Has ``gains`` along the orthonormal rows of ``vectors``, and passes all else."""

    kind = "hessian"

    def __init__(self, parameters: list[Tensor], vectors: Tensor, gains: Tensor) -> None:
        self.parameters, self._vectors, self._losses = parameters, vectors, 1 - gains
        self.free_share = 1 - self._losses.sum().item() / vectors.shape[1]

    def __call__(self, changes: Sequence[Tensor]) -> Sequence[Tensor]:
        change = flatten(changes)
        return unflatten(change - (self._losses * (self._vectors @ change)) @ self._vectors, self.parameters)
