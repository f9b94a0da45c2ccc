"""Linear and convolutional layers as matrices, which is how Kronecker factors see them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace.curvature.weights import Weights

# A whole factor of this side takes 100 MB, and its eigenvectors some seconds.
MAX_SIDE = 5000
_FORWARDS = (nn.Linear.forward, nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)


def _is_transposed(module: nn.Module) -> bool:
    """GPT-2's ``Conv1D`` is a linear layer whose weight is inputs × outputs."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


@dataclass(frozen=True)
class Layer:
    """A layer as one matrix for each group of channels: the ``bias`` in column 0, then the ``weight``."""

    module: Any
    bias: bool
    weight: bool = True

    @property
    def parameters(self) -> list[Tensor]:
        return [self.module.bias] * self.bias + [self.module.weight] * self.weight

    @property
    def shape(self) -> tuple[int, int, int]:
        """Groups, outputs and inputs."""
        weight, groups = self._upright(self.module.weight), getattr(self.module, "groups", 1)
        return groups, len(weight) // groups, weight.shape[1:].numel() * self.weight + self.bias

    def only(self, wanted: Callable[[Tensor], bool]) -> tuple["Layer", slice]:
        """The layer without a bias or weight that is not ``wanted``, and the columns that it keeps."""
        bias, weight = self.bias and wanted(self.module.bias), wanted(self.module.weight)
        return Layer(self.module, bias, weight), slice(int(self.bias and not bias), None if weight else 1)

    def trainable(self) -> tuple["Layer", slice]:
        return self.only(lambda parameter: parameter.requires_grad)

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        groups, outputs, _ = self.shape
        blocks = [self._upright(tensor).reshape(groups, outputs, -1) for tensor in tensors]
        return torch.cat(blocks, dim=2) if len(blocks) > 1 else blocks[0]

    def split(self, matrix: Tensor) -> list[Tensor]:
        parts = [matrix[:, :, 0].flatten()] if self.bias else []
        if self.weight:
            shape = self._upright(self.module.weight).shape
            parts.append(self._upright(matrix[:, :, self.bias :].reshape(shape)))
        return parts

    def input_rows(self, x: Tensor, places: Tensor | None = None) -> Tensor:
        """Groups × (samples and positions, or those at ``places``) × inputs."""
        module = self.module
        if self.is_convolution:
            mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
            x = F.pad(self._batched(x), module._reversed_padding_repeated_twice, mode)
            geometry = zip(module.kernel_size, module.stride, module.dilation, strict=True)
            for axis, (size, stride, dilation) in enumerate(geometry, start=2):
                x = x.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
            x = x.movedim(1, 1 + len(module.kernel_size))
        if places is not None:
            # Picked from the view, so that the patches that are not wanted are never copied.
            x = x[None] if x.ndim == 1 else x
            x = x[torch.unravel_index(places, x.shape[: x.ndim - module.weight.ndim + 1])]
        groups, _, inputs = self.shape
        rows = x.reshape(-1, groups, inputs - self.bias)
        return (F.pad(rows, (1, 0), value=1) if self.bias else rows).transpose(0, 1)

    def output_rows(self, y: Tensor) -> Tensor:
        """Groups × (samples and positions) × outputs."""
        y = self._batched(y).movedim(1, -1) if self.is_convolution else y
        return y.reshape(-1, *self.shape[:2]).transpose(0, 1)

    @property
    def is_convolution(self) -> bool:
        return self.module.weight.ndim > 2

    def _batched(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.ndim == self.module.weight.ndim else tensor[None]

    def _upright(self, tensor: Tensor) -> Tensor:
        return tensor.T if tensor.ndim == 2 and _is_transposed(self.module) else tensor


def factorable_layers(
    weights: Weights, parameters: Mapping[str, Tensor], rank: int | None = None
) -> dict[str, Layer]:
    """The plain layers whose weight is among ``parameters`` and theirs alone.

    Without a ``rank``, those are left out whose whole factors would be too large.
    """
    modules = weights.modules()
    owners = Counter(id(p) for module in weights.model.modules() for p in module.parameters(recurse=False))
    chosen = {id(p) for p in parameters.values() if owners[id(p)] == 1 and not nn.parameter.is_lazy(p)}
    layers = {
        name: Layer(module, id(module._parameters.get("bias")) in chosen)
        for name, module in modules.items()
        if (type(module).forward in _FORWARDS or _is_transposed(module))
        and id(module._parameters.get("weight")) in chosen
    }
    return {name: layer for name, layer in layers.items() if rank or max(layer.shape[1:]) <= MAX_SIDE}
