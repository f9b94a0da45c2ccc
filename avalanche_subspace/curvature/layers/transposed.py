"""GPT-2's ``Conv1D`` is a linear layer whose weight is inputs × outputs."""

from torch import nn

from avalanche_subspace.curvature.layers.linear import LinearLayer


class TransposedLayer(LinearLayer):
    is_transposed = True

    @staticmethod
    def describes(module: nn.Module) -> bool:
        return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")
