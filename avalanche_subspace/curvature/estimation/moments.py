"""What one task's passes have measured, and the blocks that it gives."""

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from avalanche_subspace.core.weights import Weights, child_name
from avalanche_subspace.curvature.block_diagonal import BlockDiagonal
from avalanche_subspace.curvature.blocks.diagonal import DiagonalBlock
from avalanche_subspace.curvature.blocks.kronecker import KroneckerBlock
from avalanche_subspace.curvature.blocks.layout import MatrixLayout
from avalanche_subspace.curvature.factors import Factor
from avalanche_subspace.curvature.layers import LinearLayer

# The matrix M in the Gauss–Newton matrix Jᵀ·M·J, where J is the Jacobian of the outputs by the weights. It is
# the identity, the projection that removes the logits' mean, or the Fisher information of the softmax.
OutputMetric = Literal["identity", "centred", "fisher"]


@dataclass
class InputMoments:
    """A layer's second moment A and its mean input, over ``count`` uses of its weight."""

    layer: LinearLayer
    factor: Factor
    mean: Tensor
    count: Tensor
    bias_input: float


@dataclass
class GradientMoments:
    """The sums over the samples for one ``OutputMetric``.

    Attributes:
        factors: each layer's G.
        diagonals: the squared gradients of every other parameter.
        exact_traces: the trace of each layer's curvature, if it was measured.
    """

    factors: dict[str, Factor] = field(default_factory=dict)
    diagonals: dict[str, Tensor] = field(default_factory=dict)
    exact_traces: dict[str, float] = field(default_factory=dict)


@dataclass
class Moments:
    """The measurement of one task.

    Attributes:
        prediction_count: the number of samples, tokens or pixels that were counted.
        output_count: the number of their outputs.
        fisher_trace: their mean trace of the softmax's Fisher information, 1 − Σp².
    """

    inputs: dict[str, InputMoments]
    gradients: dict[OutputMetric, GradientMoments]
    prediction_count: int = 1
    output_count: int = 1
    fisher_trace: float = 1.0

    def normalised_blocks(self, weights: Weights) -> BlockDiagonal:
        """The blocks of JᵀJ, each scaled to a mean eigenvalue of 1."""
        gradients = self.gradients["identity"]
        outputs = max(self.output_count, 1)
        layers = {}
        for name, inputs in self.inputs.items():
            trace = (gradients.factors[name].traces() @ inputs.factor.traces() / inputs.count).item()
            size = inputs.layer.groups * inputs.layer.outputs * inputs.layer.columns
            layers[name] = self._normalised_block(name, gradients, trace / size / outputs)
        diagonals = {}
        for name, values in weights.by_group(gradients.diagonals).items():
            mean = values.mean().item()
            diagonals[name] = DiagonalBlock(name, values / (mean or 1), true_mean_eigenvalue=mean / outputs)
        return BlockDiagonal(layers, diagonals)

    def true_scale_blocks(self, weights: Weights, metric: OutputMetric) -> BlockDiagonal:
        """The blocks of the mean Jᵀ·M·J over the predictions, each with its exact trace."""
        gradients = self.gradients[metric]
        layers = {}
        for name in self.inputs:
            block = self._normalised_block(name, gradients)
            trace = (block.output_factor.traces() @ block.input_factor.traces()).item()
            layers[name] = block * max(
                gradients.exact_traces[name] / self.prediction_count / (trace or 1), 1e-30
            )
        diagonals = {
            name: DiagonalBlock(name, values / self.prediction_count)
            for name, values in weights.by_group(gradients.diagonals).items()
        }
        return BlockDiagonal(layers, diagonals)

    def layout(self, name: str) -> MatrixLayout:
        inputs = self.inputs[name]
        bias = child_name(name, "bias") if inputs.layer.has_bias else None
        return MatrixLayout(child_name(name, "weight"), bias, inputs.bias_input)

    def _normalised_block(
        self, name: str, gradients: GradientMoments, true_mean: float = 0.0
    ) -> KroneckerBlock:
        return KroneckerBlock(
            self.layout(name),
            output_factor=gradients.factors[name].normalised(),
            input_factor=self.inputs[name].factor.normalised(),
            mean_input=self.inputs[name].mean,
            true_mean_eigenvalue=true_mean,
        )
