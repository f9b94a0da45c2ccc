"""The curvature of a layer, as it applies to the two matrices of a LoRA adapter on that layer."""

import torch
from torch import Tensor

from avalanche_subspace.core.adapters import LoRA
from avalanche_subspace.core.tensors import at_least_float32
from avalanche_subspace.curvature.blocks.base import Block, Tensors
from avalanche_subspace.curvature.blocks.kronecker import KroneckerBlock
from avalanche_subspace.curvature.blocks.layout import MatrixLayout
from avalanche_subspace.curvature.eigenbasis import Eigenbasis, KroneckerEigenbasis, generalised_eigenbasis
from avalanche_subspace.curvature.factors import DenseFactor, Factor
from avalanche_subspace.curvature.functions import Shrinkage, SpectralFunction

# Keeps the small systems solvable where a matrix has no rank yet. A fresh B is zero.
_DAMPING = 1e-4


class LoRABlock(Block):
    """The block of an adapter B·A on a layer whose weight has the K-FAC block ``layer``.

    A change of A moves the layer's weight by B·ΔA, and a change of B moves it by ΔB·A. Each matrix gets the
    layer's curvature per unit of that movement, so the result does not depend on how the product is split.
    The block reads B and A from the live ``parameters``, and a ``delta`` is the change that led to them.
    """

    kind = "kronecker"

    def __init__(self, adapter: LoRA, layer: KroneckerBlock, parameters: Tensors) -> None:
        self._adapter = adapter
        self._layer = layer.restricted({layer.layout.weight})
        self._parameters = {name: parameters[name] for name in self.names}
        self.size = layer.size
        self.true_mean_eigenvalue = layer.true_mean_eigenvalue

    @property
    def names(self) -> tuple[str, ...]:
        return self._adapter.down, self._adapter.up

    def apply(self, f: SpectralFunction, delta: Tensors) -> dict[str, Tensor]:
        # With the earlier A and the later B′, the weight's change is exactly ΔB·A + B′·ΔA.
        down, up = self._matrices(self._parameters)
        down_delta, up_delta = self._matrices(delta)
        basis = self._layer.diagonalised.basis
        earlier_down = down - down_delta
        up_result = _apply_to_matrix(f, up_delta, basis.outputs, self._layer.input_factor, earlier_down.mT)
        later_up = up - up_delta + up_result
        down_result = _apply_to_matrix(
            f, down_delta.mT, basis.inputs, self._layer.mean_output_factor, later_up
        ).mT
        results = zip(self.names, (down_result, up_result), strict=True)
        return {name: result.reshape(delta[name].shape) for name, result in results}

    def apply_complement(self, f: SpectralFunction, delta: Tensors) -> dict[str, Tensor]:
        return {name: delta[name] - result for name, result in self.apply(f, delta).items()}

    def mean(self, f: SpectralFunction, parameters: Tensors) -> float:
        """The mean over the directions of the layer's weight."""
        basis = self._layer.diagonalised.basis
        multiplicities = basis.multiplicities()
        return ((f(basis.values) * multiplicities).sum() / multiplicities.sum()).item()

    def distance(self, first: Tensors, second: Tensors) -> Tensor:
        """The distance between the layer's two merged weights, without forming either."""
        first_down, first_up = self._matrices(first)
        second_down, second_up = self._matrices(second)
        # B₁·A₁ − B₂·A₂ = L·R, and ‖L·R‖² = ⟨LᵀL, R·Rᵀ⟩.
        left = torch.cat([first_up - second_up, first_up], dim=2)
        right = torch.cat([second_down, first_down - second_down], dim=1)
        return self._adapter.scale * ((left.mT @ left) * (right @ right.mT)).sum().clamp(min=0).sqrt()

    def matrix_blocks(self) -> list[KroneckerBlock]:
        """Normalised K-FAC blocks of A and of B, each as if the other stayed as it is now."""
        down, up = self._matrices(self._parameters)
        outputs = self._layer.mean_output_factor
        inputs = self._layer.input_factor
        factors = {
            self._adapter.down: (outputs.projected(up), inputs),
            self._adapter.up: (outputs, inputs.projected(down.mT)),
        }
        return [
            KroneckerBlock(MatrixLayout(weight=name, bias=None), left.normalised(), right.normalised())
            for name, (left, right) in factors.items()
        ]

    def _matrices(self, tensors: Tensors) -> tuple[Tensor, Tensor]:
        """A and B, each as a batch of one matrix."""
        down, up = (at_least_float32(tensors[name].detach()).flatten(1)[None] for name in self.names)
        return down, up


def _apply_to_matrix(
    f: SpectralFunction, delta: Tensor, basis: Eigenbasis, other_factor: Factor, other_matrix: Tensor
) -> Tensor:
    """f(C)·delta for one of the two matrices, laid out as side × rank.

    ``basis`` is that of the factor on the matrix's own side. The other side's factor is taken on the span of
    the other matrix's columns, relative to their Gram matrix.
    """
    columns = (other_matrix / other_matrix.norm().clamp(min=1e-30)).to(basis.vectors)
    gram = DenseFactor(columns.mT @ columns)
    projected = other_factor.projected(columns)
    delta = delta.to(columns)
    if isinstance(f, Shrinkage):
        return _shrunk(f.coefficient, delta, basis, projected.matrix, gram.matrix)
    product = KroneckerEigenbasis(basis, generalised_eigenbasis(projected, gram, _DAMPING))
    return product.scale(delta, f(product.values))


def _shrunk(
    coefficient: float | Tensor, delta: Tensor, basis: Eigenbasis, projected: Tensor, gram: Tensor
) -> Tensor:
    """(I + coefficient·C)⁻¹·delta, by one small system for each eigenvalue of ``basis``.

    This runs in every step. Unlike a decomposition, it does not make the CPU wait for the GPU.
    """
    ridge = _DAMPING * torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    values = basis.distinct_values()[0, :, None, None]
    systems = gram + ridge + coefficient * values * (projected + ridge)
    maps = (gram + ridge) @ torch.linalg.inv_ex(systems).inverse
    coordinates = (basis.vectors.mT @ delta).transpose(0, 1)
    if basis.remainder is None:
        return basis.vectors @ (coordinates @ maps).transpose(0, 1)
    return delta @ maps[-1] + basis.vectors @ (coordinates @ (maps[:-1] - maps[-1])).transpose(0, 1)
