"""Kronecker factors of linear and convolutional layers, and a diagonal for all other parameters."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A factor of this side takes 100 MB, and its eigenvectors some seconds. ResNet-18's largest has 4,608.
MAX_SIDE = 5000
_FORWARDS = (nn.Linear.forward, nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)


@dataclass(frozen=True)
class Layer:
    """A layer as one matrix for each group of channels. With ``bias``, that is column 0."""

    module: Any
    bias: bool

    @property
    def parameters(self) -> list[Tensor]:
        return [self.module.bias, self.module.weight] if self.bias else [self.module.weight]

    @property
    def shape(self) -> tuple[int, int, int]:
        """Groups, outputs and inputs."""
        weight, groups = self.module.weight, getattr(self.module, "groups", 1)
        return groups, len(weight) // groups, weight[0].numel() + self.bias

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensor.reshape(*self.shape[:2], -1) for tensor in tensors], dim=2)

    def split(self, matrix: Tensor) -> list[Tensor]:
        weight = matrix[:, :, self.bias :].reshape(self.module.weight.shape)
        return [matrix[:, :, 0].flatten(), weight] if self.bias else [weight]

    def input_rows(self, x: Tensor) -> Tensor:
        """Groups × (samples and positions) × inputs."""
        module = self.module
        if not isinstance(module, nn.Linear):
            mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
            x = F.pad(x, module._reversed_padding_repeated_twice, mode)
            geometry = zip(module.kernel_size, module.stride, module.dilation, strict=True)
            for axis, (size, stride, dilation) in enumerate(geometry, start=2):
                x = x.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
            x = x.movedim(1, 1 + len(module.kernel_size))
        groups, _, inputs = self.shape
        return F.pad(x.reshape(-1, groups, inputs - self.bias), (int(self.bias), 0), value=1).transpose(0, 1)

    def output_rows(self, y: Tensor) -> Tensor:
        """Groups × (samples and positions) × outputs."""
        y = y if isinstance(self.module, nn.Linear) else y.movedim(1, -1)
        return y.reshape(-1, *self.shape[:2]).transpose(0, 1)


def factorable_layers(model: nn.Module, parameters: Mapping[str, Tensor]) -> dict[str, Layer]:
    """The plain layers whose weight is among ``parameters``, is theirs alone, and is not too large."""
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    chosen = {id(p) for p in parameters.values() if owners[id(p)] == 1}
    layers = {
        name: Layer(module, id(module._parameters.get("bias")) in chosen)
        for name, module in model.named_modules()
        if type(module).forward in _FORWARDS and id(module._parameters.get("weight")) in chosen
    }
    return {name: layer for name, layer in layers.items() if max(layer.shape[1:]) <= MAX_SIDE}


@dataclass(frozen=True)
class Moments:
    """Sums over samples. ``inputs`` and ``outputs`` are by layer, and ``diagonal`` by parameter."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    diagonal: dict[str, Tensor]


def second_moments(
    model: nn.Module, parameters: Mapping[str, Tensor], passes: Iterable[Callable[[], Sequence[Tensor]]]
) -> Moments:
    """JᵀJ in factors, for the Jacobian J of the outputs that each of ``passes`` computes.

    That is the Gauss–Newton matrix of the squared change in the outputs. Each pass is carried back
    once, from random signs. A layer that is never called counts among the other parameters.
    """
    layers, moments = factorable_layers(model, parameters), Moments({}, {}, {})
    calls: list[tuple[str, Tensor]] = []

    def record(name: str, _: nn.Module, arguments: Any, keywords: Any, output: Tensor) -> Tensor:
        x = arguments[0] if arguments else keywords["input"]
        _add_gram(moments.inputs, name, layers[name].input_rows(x.detach()))
        calls.append((name, output))
        return output.clone()  # The next operation may work in place.

    hooks = [
        layer.module.register_forward_hook(partial(record, name), with_kwargs=True)
        for name, layer in layers.items()
    ]
    try:
        for forward in passes:
            calls.clear()
            with torch.enable_grad():
                probe = torch.stack([(y * torch.randn_like(y).sign()).sum() for y in forward()]).sum()
            factored = {id(p) for name in moments.inputs for p in layers[name].parameters}
            others = {name: p for name, p in parameters.items() if id(p) not in factored}
            with_graph = [(name, output) for name, output in calls if output.requires_grad]
            sources = [*others.values(), *(output for _, output in with_graph)]
            gradients = torch.autograd.grad(probe, sources, materialize_grads=True)
            # The signs are independent, so the products between samples vanish on average.
            for name, gradient in zip(others, gradients, strict=False):
                moments.diagonal[name] = _widened(gradient).square() + moments.diagonal.get(name, 0)
            for (name, _), gradient in zip(with_graph, gradients[len(others) :], strict=True):
                _add_gram(moments.outputs, name, layers[name].output_rows(gradient))
    finally:
        for hook in hooks:
            hook.remove()
    if not all(total.isfinite().all() for part in vars(moments).values() for total in part.values()):
        raise FloatingPointError("The curvature is not finite")
    return moments


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _add_gram(totals: dict[str, Tensor], name: str, rows: Tensor) -> None:
    rows = _widened(rows)
    totals[name] = rows.mT @ rows + totals.get(name, 0)
