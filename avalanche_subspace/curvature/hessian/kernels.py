"""Faster second derivatives of common layers, substituted while a Hessian's graph is built.

Autograd's own second derivatives of convolutions and BatchNorm are slow, and those of ReLU and max pooling
allocate and propagate tensors of zeros. The substitutes here exist for speed alone: ``SecondOrderLoss``
compares them with autograd's own on each model, and drops them if the results differ.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

OptionalGradients = tuple[Tensor | None, Tensor | None]


class _LinearMap:
    """``F.linear`` on a matrix of inputs, and its gradients with respect to the input and the weight."""

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def gradients(
        self, grad_y: Tensor, x: Tensor, weight: Tensor, needed: Sequence[bool]
    ) -> OptionalGradients:
        grad_x = grad_y @ weight if needed[0] else None
        grad_weight = grad_y.T @ x if needed[1] else None
        return grad_x, grad_weight


@dataclass(frozen=True)
class _ConvolutionMap:
    """``F.conv2d``, and its gradients with respect to the input and the weight."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def gradients(
        self, grad_y: Tensor, x: Tensor, weight: Tensor, needed: Sequence[bool]
    ) -> OptionalGradients:
        geometry = (self.stride, self.padding, self.dilation, False, (0, 0), self.groups)
        grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
            grad_y, x, weight, None, *geometry, (needed[0], needed[1], False)
        )
        return grad_x if needed[0] else None, grad_weight if needed[1] else None


def _bias_gradient(grad_y: Tensor) -> Tensor:
    return grad_y.movedim(1, -1).flatten(0, -2).sum(0)


class _Bilinear(Function):
    """y = f(x, W) + b, where f is a ``_LinearMap`` or a ``_ConvolutionMap``.

    y and the loss's gradient are computed in the weights' precision. Only the backward passes of a
    Hessian-vector product run in ``dtype``, on the copies ``low_x`` and ``low_weight``.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: Any, dtype: Any) -> Any:
        ctx.layer = layer
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight, x.detach().to(dtype), weight.detach().to(dtype))
        return layer.apply(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None) -> Any:
        if grad_y is None:
            return (None,) * 5
        x, weight, low_x, low_weight = ctx.saved_tensors
        needed = ctx.needs_input_grad
        if torch.is_grad_enabled():  # This is the gradient pass, with create_graph=True.
            gradients = _BilinearBackward.apply(grad_y, x, weight, low_x, low_weight, ctx.layer, needed)
            return *gradients, None, None
        grad_x, grad_weight = ctx.layer.gradients(grad_y.to(low_x.dtype), low_x, low_weight, needed)
        grad_bias = _bias_gradient(grad_y) if needed[2] else None
        return grad_x, grad_weight, grad_bias, None, None


class _BilinearBackward(Function):
    """The backward pass of ``_Bilinear``, as a function whose own derivative needs first-order kernels only.

    It maps (∂y, x, W) to (∂x, ∂W, ∂b). For incoming gradients (dx, dW, db) of those three, the gradient
    of ∂y is f(x, dW) + f(dx, W) + db. Those of x and W are f's ordinary gradients, taken at (dx, dW).
    """

    @staticmethod
    def forward(
        ctx: Any,
        grad_y: Tensor,
        x: Tensor,
        weight: Tensor,
        low_x: Tensor,
        low_weight: Tensor,
        layer: Any,
        needed: Sequence[bool],
    ) -> Any:
        ctx.layer = layer
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad_y.to(low_x.dtype), low_x, low_weight)
        grad_x, grad_weight = layer.gradients(grad_y, x, weight, needed)
        grad_bias = _bias_gradient(grad_y) if needed[2] else None
        return grad_x, grad_weight, grad_bias

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        grad_y, x, weight = ctx.saved_tensors
        dx, dweight, dbias = (None if tensor is None else tensor.to(x.dtype) for tensor in incoming)
        if dweight is None:
            dweight = torch.zeros_like(weight)
        grad_grad_y = ctx.layer.apply(x, dweight, dbias)
        if dx is not None:
            grad_grad_y += ctx.layer.apply(dx, weight)
        grad_x = grad_weight = None
        needed = (ctx.needs_input_grad[1], ctx.needs_input_grad[2] and dx is not None)
        if any(needed):
            # Without dx, the weight's gradient is not needed, and x supplies only the shape.
            grad_x, grad_weight = ctx.layer.gradients(grad_y, x if dx is None else dx, dweight, needed)
        return grad_grad_y, grad_x, grad_weight, None, None, None, None


def _pair(value: int | Sequence[int]) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


class _ReLUMask(Function):
    """Zeroes ``x`` where a ReLU's ``result`` is not positive. The backward pass applies the same mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, result: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(result)
        return torch.ops.aten.threshold_backward(x, result, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None
        [result] = ctx.saved_tensors
        return _ReLUMask.apply(grad, result.detach()), None


class _ReLU(_ReLUMask):
    """A ReLU whose mask counts as a constant, so that its zero second derivative is never computed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, inplace: Any) -> Any:
        if inplace:
            ctx.mark_dirty(x)
        result = F.relu(x, inplace)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(result)
        return result


class FastKernels:
    """The table of substitutes, in ``replacements``. Each returns None for arguments that it does not cover.

    ``dtype`` is the precision of the matrix products and convolutions inside a Hessian-vector product.
    None means the precision of the weights.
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
        return _Bilinear.apply(input, weight, bias, _LinearMap(), self._dtype)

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
        if weight.shape[2:] == (1, 1) and not any(_pair(padding)):
            # On few channels, torch's strided channels-last 1×1 kernel for AVX2 corrupts memory.
            row_stride, column_stride = _pair(stride)
            input = input[:, :, ::row_stride, ::column_stride]
            stride = 1
        layer = _ConvolutionMap(_pair(stride), _pair(padding), _pair(dilation), groups)
        x = input.contiguous(memory_format=torch.channels_last)
        return _Bilinear.apply(x, weight, bias, layer, self._dtype or weight.dtype)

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
        # With running statistics, BatchNorm is an affine map of each channel.
        scale = weight * (running_var + eps).rsqrt()
        shape = (-1,) + (1,) * (input.ndim - 2)
        return (input * scale.view(shape)).add_((bias - running_mean * scale).view(shape))

    def _relu(self, input: Tensor, inplace: bool = False) -> Tensor:
        return _ReLU.apply(input, inplace)

    def _max_pool2d(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        if input.ndim != 4:
            return None
        # Once the positions of the maxima are known, pooling is a gather, which is linear.
        _, positions = F.max_pool2d(input.detach(), *args, **kwargs | {"return_indices": True})
        pixels = input.permute(0, 2, 3, 1).flatten(1, 2)
        positions = positions.permute(0, 2, 3, 1)
        return pixels.gather(1, positions.flatten(1, 2)).view(positions.shape).permute(0, 3, 1, 2)

    def _view(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        # The convolutions above return channels-last maps, which a model's own ``view`` cannot flatten.
        if kwargs or isinstance(args[0], torch.dtype):
            return None
        return input.reshape(*args)
