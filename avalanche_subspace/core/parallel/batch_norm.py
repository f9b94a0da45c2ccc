"""BatchNorm with the statistics of all processes' rows.

torch's ``SyncBatchNorm`` does this on a GPU, and refuses a CPU. The model's layers are not converted, so
its checkpoints do not depend on the number of processes.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from avalanche_subspace.core.parallel.exchange import Exchange
from avalanche_subspace.core.tensors import at_least_float32


@contextmanager
def common_statistics(model: nn.Module, process_group: Exchange) -> Iterator[None]:
    """It acts only while one of this model's own layers runs."""
    mode = _CommonStatistics(process_group)
    with ExitStack() as stack:
        for layer in filter(_may_normalise, model.modules()):
            stack.enter_context(layer.register_forward_pre_hook(mode.begin))
            stack.enter_context(layer.register_forward_hook(mode.end, always_call=True))
        yield


def _may_normalise(layer: nn.Module) -> bool:
    """A user's own layer may call ``F.batch_norm`` too."""
    is_custom = not type(layer).__module__.startswith("torch.") and bool(layer._parameters or layer._buffers)
    return is_custom or isinstance(layer, _BatchNorm)


class _CommonStatistics(TorchFunctionMode):
    def __init__(self, process_group: Exchange) -> None:
        super().__init__()
        self._process_group = process_group

    def begin(self, *_: Any) -> None:
        self.__enter__()

    def end(self, *_: Any) -> None:
        self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            return _batch_norm(self._process_group, *args, **kwargs or {})
        return func(*args, **kwargs or {})


def _batch_norm(
    process_group: Exchange,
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
        mean, variance, count = _statistics(process_group, input)
        if running_mean is not None:
            running_mean.lerp_(mean.to(running_mean), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var), momentum)
    return _Normalised.apply(input, weight, bias, mean, variance, count, eps, process_group)


def _statistics(process_group: Exchange, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    own_mean, own_variance = torch.batch_norm_update_stats(at_least_float32(x), None, None, 0.0)
    own = torch.stack([own_mean, own_variance, torch.full_like(own_mean, x.numel() // x.shape[1])])
    means, variances, counts = process_group.all_gather(own).unbind(dim=1)
    count = counts.sum(dim=0)
    mean = (counts * means).sum(dim=0) / count
    return mean, (counts * (variances + (means - mean).square())).sum(dim=0) / count, count


class _Normalised(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor:
        mean, variance, count, context.eps, context.process_group = rest
        context.save_for_backward(x, weight, mean, variance, count)
        return F.batch_norm(x, mean, variance, weight, bias, False, 0.0, context.eps)

    @staticmethod
    def backward(context: Any, by_y: Tensor) -> tuple[Any, ...]:
        x, weight, mean, variance, count = context.saved_tensors
        gain, scale = torch.ones_like(mean) if weight is None else weight, (variance + context.eps).rsqrt()
        by_x, by_weight, by_bias = torch.ops.aten.native_batch_norm_backward(
            by_y, x, gain, mean, variance, None, None, False, context.eps, [True] * 3
        )
        # That is with the statistics fixed. What passes through them is a·x + b for each channel.
        sums = context.process_group.all_gather(torch.stack([by_weight, by_bias])).sum(
            dim=0
        )  # Quicker than all_reduce.
        along, level = sums * gain * scale / count
        a, b = (each.view(-1, *[1] * (x.ndim - 2)) for each in (-along * scale, along * scale * mean - level))
        found = (by_x.addcmul_(x, a).add_(b), by_weight, by_bias)
        return *(
            g if needed else None for g, needed in zip(found, context.needs_input_grad, strict=False)
        ), *[None] * 5
