"""Whole-batch versions of the transforms in the MNIST and CIFAR benchmarks.

The images may be on any device. Random numbers are always drawn on the CPU.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision import transforms

BatchTransform = Callable[[Tensor], Tensor]


class UnbatchableError(Exception):
    """The data set or a transform has no known whole-batch equivalent, so it is read sample by sample."""


def to_unit_range(images: Tensor) -> Tensor:
    return images.float().div_(255)


def batched(steps: Sequence[Any], *, pillow: bool) -> list[BatchTransform]:
    """Convert torchvision transforms to equivalents on N × C × H × W tensors, or raise ``UnbatchableError``.

    ``pillow`` says that the originals take Pillow images. The equivalents then take uint8 tensors.
    """
    result: list[BatchTransform] = []
    for step in steps:
        kind = type(step)
        if kind is transforms.ToTensor and pillow:
            result.append(to_unit_range)
            pillow = False
        elif kind is transforms.Normalize and not pillow:
            mean, std = (torch.as_tensor(values).view(-1, 1, 1) for values in (step.mean, step.std))
            result.append(partial(_normalize, mean, std))
        elif kind is transforms.RandomHorizontalFlip:
            result.append(partial(_flip, step.p))
        elif kind is transforms.RandomCrop and _pads_with_zeros(step):
            result.append(partial(_crop, step.size, step.padding))
        elif kind is transforms.ColorJitter and pillow and _changes_brightness_only(step):
            result.append(partial(_brighten, *step.brightness))
        else:
            raise UnbatchableError
    if pillow:
        raise UnbatchableError
    return result


def _pads_with_zeros(crop: Any) -> bool:
    plain = crop.padding_mode == "constant" and crop.fill == 0 and not crop.pad_if_needed
    return plain and isinstance(crop.padding, int)


def _changes_brightness_only(jitter: Any) -> bool:
    return jitter.brightness is not None and not (jitter.contrast or jitter.saturation or jitter.hue)


def _brighten(low: float, high: float, images: Tensor) -> Tensor:
    factors = torch.empty(len(images), 1, 1, 1).uniform_(low, high).to(images.device)
    return (images * factors).clamp_(max=255).to(torch.uint8)


def _normalize(mean: Tensor, std: Tensor, images: Tensor) -> Tensor:
    return (images - mean.to(images.device)).div_(std.to(images.device))


def _flip(probability: float, images: Tensor) -> Tensor:
    flipped = (torch.rand(len(images)) < probability).nonzero()[:, 0].to(images.device)
    return images.index_copy(0, flipped, images[flipped].flip(-1))


def _crop(size: Sequence[int], padding: int, images: Tensor) -> Tensor:
    # A view of every possible crop, indexed by its top left corner.
    windows = F.pad(images, (padding,) * 4).unfold(2, size[0], 1).unfold(3, size[1], 1)
    top = torch.randint(windows.shape[2], (len(images),))
    left = torch.randint(windows.shape[3], (len(images),))
    return windows[torch.arange(len(images)), :, top, left].contiguous()
