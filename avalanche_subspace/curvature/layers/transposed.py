"""GPT-2's ``Conv1D`` is a linear layer whose weight is inputs × outputs."""

from torch import Tensor, nn

from avalanche_subspace.curvature.layers.linear import Layer


class Transposed(Layer):
    @staticmethod
    def describes(module: nn.Module) -> bool:
        return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")

    def _upright(self, tensor: Tensor) -> Tensor:
        return tensor.T if tensor.ndim == 2 else tensor
