"""Synchronised BatchNorm, whose batch statistics cover the samples of all processes.

torch's ``SyncBatchNorm`` works on a GPU only, so the CPU case is implemented here. Calls are intercepted
and no layer is converted, so a model's checkpoints do not depend on the number of processes.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from avalanche_subspace.core.parallel.exchange import Collectives
from avalanche_subspace.core.tensors import at_least_float32


@contextmanager
def synchronised_batch_norm(model: nn.Module, process_group: Collectives) -> Iterator[None]:
    """Synchronise every ``F.batch_norm`` call made by this model's layers. Other models are not affected."""
    mode = _SyncBatchNormMode(process_group)
    with ExitStack() as stack:
        for layer in filter(_may_call_batch_norm, model.modules()):
            stack.enter_context(layer.register_forward_pre_hook(mode.begin))
            stack.enter_context(layer.register_forward_hook(mode.end, always_call=True))
        yield


def _may_call_batch_norm(layer: nn.Module) -> bool:
    """Whether the layer is a BatchNorm, or a custom layer with state, which may call ``F.batch_norm`` too."""
    is_custom = not type(layer).__module__.startswith("torch.") and bool(layer._parameters or layer._buffers)
    return is_custom or isinstance(layer, _BatchNorm)


class _SyncBatchNormMode(TorchFunctionMode):
    """Redirects ``F.batch_norm`` between the forward hooks ``begin`` and ``end``."""

    def __init__(self, process_group: Collectives) -> None:
        super().__init__()
        self._process_group = process_group

    def begin(self, *_: Any) -> None:
        self.__enter__()

    def end(self, *_: Any) -> None:
        self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm:
            return _batch_norm(self._process_group, *args, **kwargs)
        return func(*args, **kwargs)


def _batch_norm(
    process_group: Collectives,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    if input.is_cuda:
        layer = nn.SyncBatchNorm(
            input.shape[1], eps, momentum, affine=False, process_group=process_group.group
        )
        layer._parameters.update(weight=weight, bias=bias)
        layer._buffers.update(running_mean=running_mean, running_var=running_var)
        return layer(input)
    with torch.no_grad():
        mean, variance, count = _global_statistics(process_group, input)
        if running_mean is not None:
            running_mean.lerp_(mean.to(running_mean), momentum)
            unbiased_variance = variance * count / (count - 1)
            running_var.lerp_(unbiased_variance.to(running_var), momentum)
    return _SyncBatchNormOnCPU.apply(input, weight, bias, mean, variance, count, eps, process_group)


def _global_statistics(process_group: Collectives, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean, biased variance and number of values, over all processes.

    From each process's μᵢ, σᵢ² and nᵢ: μ = Σ nᵢ μᵢ / n, and σ² = Σ nᵢ (σᵢ² + (μᵢ − μ)²) / n.
    """
    local_mean, local_variance = torch.batch_norm_update_stats(at_least_float32(x), None, None, 0.0)
    local_count = torch.full_like(local_mean, x.numel() // x.shape[1])
    local = torch.stack([local_mean, local_variance, local_count])
    means, variances, counts = process_group.all_gather(local).unbind(dim=1)
    count = counts.sum(dim=0)
    mean = (counts * means).sum(dim=0) / count
    variance = (counts * (variances + (means - mean).square())).sum(dim=0) / count
    return mean, variance, count


class _SyncBatchNormOnCPU(torch.autograd.Function):
    """y = γ x̂ + β with x̂ = (x − μ) / σ, where μ and σ are the statistics over all processes.

    The gradient is ∂x = (γ / σ) · (∂y − mean(∂y) − x̂ · mean(∂y · x̂)), with means over all processes.
    """

    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Any,
        bias: Any,
        mean: Tensor,
        variance: Tensor,
        count: Tensor,
        eps: float,
        process_group: Collectives,
    ) -> Tensor:
        context.eps = eps
        context.process_group = process_group
        context.save_for_backward(x, weight, mean, variance, count)
        return F.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)

    @staticmethod
    def backward(context: Any, grad_y: Tensor) -> tuple[Any, ...]:
        x, weight, mean, variance, count = context.saved_tensors
        if weight is None:
            weight = torch.ones_like(mean)
        inverse_std = (variance + context.eps).rsqrt()
        # The first term, which treats the statistics as constants.
        grad_x, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad_y, x, weight, mean, variance, None, None, False, context.eps, [True] * 3
        )
        # For tensors this small, gathering and summing is quicker than all_reduce.
        sums = context.process_group.all_gather(torch.stack([grad_weight, grad_bias])).sum(dim=0)
        variance_term, mean_term = sums * weight * inverse_std / count
        # The other two terms are slope · x + intercept in each channel.
        slope = -variance_term * inverse_std
        intercept = variance_term * inverse_std * mean - mean_term
        shape = (-1,) + (1,) * (x.ndim - 2)
        grad_x.addcmul_(x, slope.view(shape)).add_(intercept.view(shape))
        gradients = (grad_x, grad_weight, grad_bias, None, None, None, None, None)
        return tuple(
            gradient if needed else None
            for gradient, needed in zip(gradients, context.needs_input_grad, strict=True)
        )
