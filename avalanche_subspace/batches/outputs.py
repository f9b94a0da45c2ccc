"""What a model gives: finding its logits, and which of them count."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# What Avalanche's heads give for a class that they have not learned.
UNSEEN = -1000.0
IGNORED_LABEL = -100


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
    learned = (logits != UNSEEN) & logits.isfinite()
    return values - (values * learned).sum(axis, keepdim=True) / learned.sum(axis, keepdim=True).clamp(min=1)


def counted_outputs(logits: Tensor) -> int:
    """The samples, tokens or pixels. Those that count for nothing have been set to 0."""
    return (
        int(torch.count_nonzero(logits.any(dim=_class_axis(logits)))) if logits.ndim > 1 else logits.numel()
    )


def counted_numbers(logits: Tensor) -> int:
    """Their outputs, without the classes that a head has not learned."""
    if logits.ndim < 2:
        return logits.numel()
    axis = _class_axis(logits)
    return counted_outputs(logits) * int(
        (logits.detach().movedim(axis, -1).flatten(0, -2).amax(dim=0) > UNSEEN).sum()
    )


def _class_axis(logits: Tensor) -> int:
    return 1 if logits.ndim > 3 else -1
