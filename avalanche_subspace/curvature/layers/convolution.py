"""A convolution is a linear layer on patches (Grosse and Martens, 2016)."""

import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace.curvature.layers.linear import LinearLayer

# Neighbouring patches of an image are much alike, so a batch gives a wide convolution at most this many.
_MAX_PATCHES = 2048
# A convolution is wide if a patch has more entries than this.
_WIDE_PATCH = 512


class ConvolutionLayer(LinearLayer):
    @staticmethod
    def describes(module: nn.Module) -> bool:
        return type(module).forward in (nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)

    @property
    def max_rows(self) -> int | None:
        return _MAX_PATCHES if self.inputs > _WIDE_PATCH else None

    def _inputs_last(self, x: Tensor) -> Tensor:
        module = self.module
        mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
        x = F.pad(self._batched(x), module._reversed_padding_repeated_twice, mode)
        geometry = zip(module.kernel_size, module.stride, module.dilation, strict=True)
        for axis, (size, stride, dilation) in enumerate(geometry, start=2):
            x = x.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
        return x.movedim(1, 1 + len(module.kernel_size))

    def _outputs_last(self, y: Tensor) -> Tensor:
        return self._batched(y).movedim(1, -1)

    def _batched(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.ndim == self.module.weight.ndim else tensor[None]
