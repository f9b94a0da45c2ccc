"""Between a list of tensors and one flat vector."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from avalanche_subspace.core import mutation

_BLOCK = 1 << 18


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().to_dense().reshape(-1) for tensor in tensors])


def flat_gradient(loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    return at_least_float32(flatten(torch.autograd.grad(loss, parameters, materialize_grads=True)))


def unflatten(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    pieces = vector.split([tensor.numel() for tensor in like])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, like, strict=True)]


@torch.no_grad()
def assign(tensors: Sequence[Tensor], vector: Tensor) -> None:
    for tensor, piece in zip(tensors, unflatten(vector, tensors), strict=True):
        tensor.copy_(piece)
    mutation.allow(tensors)


def at_least_float32(tensor: Tensor) -> Tensor:
    """In float32 at least."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def to_float64(tensor: Tensor) -> Tensor:
    """On the CPU. It moves first, because Apple's mps cannot even cast to float64."""
    return tensor.cpu().double()


def cast_like(double: Tensor, other: Tensor) -> Tensor:
    """The way back from ``in_double``."""
    return double.to(other.dtype).to(other.device)


def common_slice(first: Sequence[int], second: Sequence[int]) -> tuple[slice, ...]:
    """The index of what a tensor keeps when it grows from one of these shapes to the other."""
    return tuple(slice(min(sizes)) for sizes in zip(first, second, strict=True))


def zero_padded(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """``tensor`` in this shape, with zeros for what it lacks."""
    result, corner = tensor.new_zeros(tuple(shape)), common_slice(tensor.shape, shape)
    result[corner] = tensor[corner]
    return result


def resized_like(earlier: Tensor | None, current: Tensor) -> Tensor:
    """``earlier`` in the shape of ``current``, which fills in what it lacks."""
    result = current.detach().clone()
    if earlier is not None and earlier.ndim == current.ndim:
        corner = common_slice(earlier.shape, current.shape)
        result[corner] = earlier[corner]
    return result


def row_chunks(shape: Sequence[int]) -> list[Any]:
    """Indices that cut a large tensor into pieces whose temporary copies stay small."""
    rows = max(_BLOCK // max(math.prod(shape[1:]), 1), 1)
    return [slice(first, first + rows) for first in range(0, shape[0], rows)] if shape else [...]
