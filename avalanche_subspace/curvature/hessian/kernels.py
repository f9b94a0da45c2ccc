"""Layers that are cheap to differentiate twice, swapped in while a Hessian's graph is built.

Autograd's own second derivatives of a convolution and of BatchNorm take slow routes, and those of
ReLU and max pooling fill and pass on tensors of zeros. These replacements are for speed alone:
``SecondOrderLoss`` compares them with autograd's own on each model, and drops them if they differ.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

Pair = tuple[Tensor | None, Tensor | None]


class _Linear:
    """The bilinear map of ``F.linear`` on a matrix of inputs, and its two transposes."""

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def transposed(self, grad: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> Pair:
        return grad @ weight if wanted[0] else None, grad.T @ x if wanted[1] else None


@dataclass(frozen=True)
class _Convolution:
    """The bilinear map of ``F.conv2d``, and its two transposes."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def transposed(self, grad: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> Pair:
        geometry = (self.stride, self.padding, self.dilation, False, (0, 0), self.groups)
        by_x, by_weight, _ = torch.ops.aten.convolution_backward(
            grad, x, weight, None, *geometry, (wanted[0], wanted[1], False)
        )
        return by_x if wanted[0] else None, by_weight if wanted[1] else None


def _sum_by_channel(grad: Tensor) -> Tensor:
    return grad.movedim(1, -1).flatten(0, -2).sum(0)


class _Layer(Function):
    """y = layer(x, weight) + bias. Only Hessian products run in ``dtype``; y and the gradient do not."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: Any, dtype: Any) -> Any:
        ctx.layer = layer
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight, x.detach().to(dtype), weight.detach().to(dtype))
        return layer.apply(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * 5
        x, weight, low_x, low_weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        if torch.is_grad_enabled():
            grads = _LayerGradient.apply(grad, x, weight, low_x, low_weight, ctx.layer, wanted)
            return *grads, None, None
        grads = ctx.layer.transposed(grad.to(low_x.dtype), low_x, low_weight, wanted)
        return *grads, _sum_by_channel(grad) if wanted[2] else None, None, None


class _LayerGradient(Function):
    """The gradients of a ``_Layer``, whose own derivative needs first-order kernels only."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        grad, x, weight, low_x, low_weight, ctx.layer, wanted = arguments
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad.to(low_x.dtype), low_x, low_weight)
        by_x, by_weight = ctx.layer.transposed(grad, x, weight, wanted)
        return by_x, by_weight, _sum_by_channel(grad) if wanted[2] else None

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        grad, x, weight = ctx.saved_tensors
        dx, dweight, dbias = (None if t is None else t.to(x.dtype) for t in tangents)
        by_x = by_weight = None
        if dweight is None:
            dweight = torch.zeros_like(weight)
        by_grad = ctx.layer.apply(x, dweight, dbias)
        if dx is not None:
            by_grad += ctx.layer.apply(dx, weight)
        wanted = (ctx.needs_input_grad[1], ctx.needs_input_grad[2] and dx is not None)
        if any(wanted):
            by_x, by_weight = ctx.layer.transposed(grad, x if dx is None else dx, dweight, wanted)
        return by_grad, by_x, by_weight, None, None, None, None


def _two(value: int | Sequence[int]) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


class _Gate(Function):
    """``x`` where ``result`` is positive, and 0 elsewhere. It is linear in ``x``, so its own derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, result: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(result)
        return torch.ops.aten.threshold_backward(x, result, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return None if grad is None else _Gate.apply(grad, ctx.saved_tensors[0].detach()), None


class _ReLU(_Gate):
    @staticmethod
    def forward(ctx: Any, x: Tensor, inplace: Any) -> Any:
        if inplace:
            ctx.mark_dirty(x)
        result = F.relu(x, inplace)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(result)
        return result


class FastKernels:
    """``replacements`` maps torch's functions to ours, which return None for what they do not cover.

    ``dtype`` is the precision of the matrix products and convolutions inside a Hessian product,
    or None for that of the weights.
    """

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        self._dtype = dtype
        self.replacements: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
            F.linear: self._linear,
            F.conv2d: self._conv2d,
            F.batch_norm: self._batch_norm,
            F.relu: self._relu,
            torch.relu: self._relu,
            F.max_pool2d: self._max_pool2d,
            Tensor.view: self._view,
        }

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if self._dtype is None or weight.ndim != 2 or input.ndim != 2:
            return None
        return _Layer.apply(input, weight, bias, _Linear(), self._dtype)

    def _conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        if isinstance(padding, str) or input.ndim != 4:
            return None
        if weight.shape[2:] == (1, 1) and not any(_two(padding)):
            # On few channels, torch's strided channels-last 1×1 kernel for AVX2 corrupts memory.
            rows, columns = _two(stride)
            input, stride = input[:, :, ::rows, ::columns], 1
        layer = _Convolution(_two(stride), _two(padding), _two(dilation), groups)
        x = input.contiguous(memory_format=torch.channels_last)
        return _Layer.apply(x, weight, bias, layer, self._dtype or weight.dtype)

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor | None:
        if training or running_mean is None or running_var is None or weight is None or bias is None:
            return None
        scale = weight * (running_var + eps).rsqrt()
        shape = (-1,) + (1,) * (input.ndim - 2)
        return (input * scale.view(shape)).add_((bias - running_mean * scale).view(shape))

    def _relu(self, input: Tensor, inplace: bool = False) -> Tensor:
        return _ReLU.apply(input, inplace)

    def _max_pool2d(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        if input.ndim != 4:
            return None
        _, winners = F.max_pool2d(input.detach(), *args, **kwargs | {"return_indices": True})
        pixels = input.permute(0, 2, 3, 1).flatten(1, 2)
        winners = winners.permute(0, 2, 3, 1)
        return pixels.gather(1, winners.flatten(1, 2)).view(winners.shape).permute(0, 3, 1, 2)

    def _view(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        # Convolutions now give channels-last maps, which a model's own flattening cannot view.
        if kwargs or isinstance(args[0], torch.dtype):
            return None
        return input.reshape(*args)
