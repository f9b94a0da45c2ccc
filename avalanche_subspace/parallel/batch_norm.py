"""BatchNorm with the statistics of all processes' rows.

torch's ``SyncBatchNorm`` does this on a GPU, and refuses a CPU. The model's layers are not converted, so
its checkpoints do not depend on the number of processes.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace._flat import widened
from avalanche_subspace._isolation import replaced
from avalanche_subspace.parallel.team import Team

_plain_batch_norm = F.batch_norm


def common_statistics(team: Team) -> AbstractContextManager[None]:
    return replaced(F, "batch_norm", partial(_batch_norm, team))


def _batch_norm(
    team: Team,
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
        return _plain_batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    if input.is_cuda:
        layer = nn.SyncBatchNorm(input.shape[1], eps, momentum, affine=False, process_group=team.group)
        layer._parameters.update(weight=weight, bias=bias)
        layer._buffers.update(running_mean=running_mean, running_var=running_var)
        return layer(input)
    with torch.no_grad():
        mean, variance, count = _statistics(team, input)
        if running_mean is not None:
            running_mean.lerp_(mean.to(running_mean), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var), momentum)
    return _Normalised.apply(input, weight, bias, mean, variance, count, eps, team)


def _statistics(team: Team, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    own_mean, own_variance = torch.batch_norm_update_stats(widened(x), None, None, 0.0)
    own = torch.stack([own_mean, own_variance, torch.full_like(own_mean, x.numel() // x.shape[1])])
    means, variances, counts = team.stacked(own).unbind(dim=1)
    count = counts.sum(dim=0)
    mean = (counts * means).sum(dim=0) / count
    return mean, (counts * (variances + (means - mean).square())).sum(dim=0) / count, count


class _Normalised(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor:
        mean, variance, count, context.eps, context.team = rest
        context.save_for_backward(x, weight, mean, variance, count)
        return _plain_batch_norm(x, mean, variance, weight, bias, False, 0.0, context.eps)

    @staticmethod
    def backward(context: Any, by_y: Tensor) -> tuple[Any, ...]:
        x, weight, mean, variance, count = context.saved_tensors
        gain, scale = torch.ones_like(mean) if weight is None else weight, (variance + context.eps).rsqrt()
        by_x, by_weight, by_bias = torch.ops.aten.native_batch_norm_backward(
            by_y, x, gain, mean, variance, None, None, False, context.eps, [True] * 3
        )
        # That is with the statistics fixed. What passes through them is a·x + b for each channel.
        sums = context.team.stacked(torch.stack([by_weight, by_bias])).sum(dim=0)  # Quicker than all_reduce.
        along, level = sums * gain * scale / count
        a, b = (each.view(-1, *[1] * (x.ndim - 2)) for each in (-along * scale, along * scale * mean - level))
        found = (by_x.addcmul_(x, a).add_(b), by_weight, by_bias)
        return *(
            g if needed else None for g, needed in zip(found, context.needs_input_grad, strict=False)
        ), *[None] * 5
