"""What a model gives: finding its logits, and which of them count."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from avalanche_subspace.core.tensors import at_least_float32, row_chunks

# Features at this root mean square weigh about as much as logits do.
FEATURE_SIZE = 4.0
IGNORED_LABEL = -100
# What Avalanche's heads give for a class that they have not learned.
MASKED_LOGIT = -1000.0


def field_of(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def logits_of(outputs: Any) -> Any:
    """The field ``logits`` of a model's output if it has one, and else the output itself."""
    logits = field_of(outputs, "logits")
    return outputs if logits is None else logits


def differentiable_outputs(outputs: Any) -> list[Tensor]:
    leaves = tree_leaves(logits_of(outputs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if not tensors:
        raise TypeError(
            f"The model gave a {type(outputs).__name__} with no .logits and no tensor of real numbers in it."
        )
    return [tensor for tensor in tensors if tensor.requires_grad or not torch.is_grad_enabled()]


def in_logits_units(features: list[Tensor]) -> list[Tensor]:
    return [FEATURE_SIZE * each / each.detach().square().mean().sqrt().clamp(min=1e-12) for each in features]


def positions_in_loss(outputs: Any) -> Tensor | None:
    """A mask for the logits of a sequence or an image, if the model computes its own loss from them."""
    loss, logits = field_of(outputs, "loss"), field_of(outputs, "logits")
    if not all(isinstance(each, Tensor) and each.requires_grad for each in (loss, logits)) or logits.ndim < 3:
        return None
    [gradient] = torch.autograd.grad(loss.sum(), logits, retain_graph=True, allow_unused=True)
    return None if gradient is None else gradient.any(dim=_class_axis(logits), keepdim=True)


def without_ignored(logits: Tensor, labels: Any, criterion: Any) -> Tensor:
    """With zeros where a cross-entropy ignores the label."""
    if isinstance(labels, Tensor) and labels.dtype == torch.long and logits.ndim == labels.ndim + 1:
        ignored = labels == getattr(criterion, "ignore_index", IGNORED_LABEL)
        for axis in (1, labels.ndim) if ignored.any() else ():
            if logits.select(axis, 0).shape == labels.shape:
                return logits.masked_fill(ignored.unsqueeze(axis).to(logits.device), 0)
    return logits


def centred_like(values: Tensor, logits: Tensor) -> Tensor:
    """``values``, less their mean over the classes that ``logits`` has learned. A single logit has none."""
    if logits.ndim < 2 or logits.shape[axis := _class_axis(logits)] == 1:
        return values
    learned = (logits != MASKED_LOGIT) & logits.isfinite()
    return values - (values * learned).sum(axis, keepdim=True) / learned.sum(axis, keepdim=True).clamp(min=1)


def fisher_like(signs: Tensor, logits: Tensor) -> Tensor:
    """Directions whose second moment is the Fisher information of the softmax, or of one logit's sigmoid."""
    if logits.ndim < 2 or logits.shape[axis := _class_axis(logits)] == 1:
        return signs * (logits.sigmoid() * (-logits).sigmoid()).sqrt()
    shares = logits.softmax(dim=axis)
    weighted = shares.sqrt().mul_(signs)
    return weighted.sub_(shares.mul_(weighted.sum(axis, keepdim=True)))


@torch.no_grad()
def softmax_spread(logits: Tensor) -> float:
    """The sum over the rows of 1 − Σp², which is that Fisher information's trace."""
    if logits.ndim < 2 or logits.shape[axis := _class_axis(logits)] == 1:
        return (2 * logits.sigmoid() * (-logits).sigmoid()).sum().item()
    rows = logits.movedim(axis, -1).flatten(0, -2)
    blocks = (at_least_float32(rows[some]) for some in row_chunks(rows.shape))
    return sum(
        ((1 - block.softmax(dim=1).square().sum(dim=1)) * block.any(dim=1)).sum().item() for block in blocks
    )


def counted_outputs(logits: Tensor) -> int:
    """The samples, tokens or pixels. Those that count for nothing have been set to 0."""
    rows = logits.any(dim=_class_axis(logits)) if logits.ndim > 1 else torch.ones_like(logits)
    return int(torch.count_nonzero(rows)) or rows.numel()  # A head may start at 0.


def counted_numbers(logits: Tensor) -> int:
    """Their outputs, without the classes that a head has not learned."""
    if logits.ndim < 2:
        return logits.numel()
    axis = _class_axis(logits)
    return counted_outputs(logits) * int(
        (logits.detach().movedim(axis, -1).flatten(0, -2).amax(dim=0) > MASKED_LOGIT).sum()
    )


def _class_axis(logits: Tensor) -> int:
    return 1 if logits.ndim > 3 else -1
