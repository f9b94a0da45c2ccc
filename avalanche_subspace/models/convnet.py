"""A small convolutional network with BatchNorm."""

import torch
from torch import nn

from avalanche_subspace.core.checks import check_counts
from avalanche_subspace.models.study import OneHead, TaskHeads


def ConvNet(
    *,
    channels: int = 3,
    width: int = 32,
    depth: int = 4,
    classes: int | None = None,
    task_heads: bool = False,
) -> nn.Module:
    """A network of ``depth`` 3×3 convolutions with BatchNorm and ReLU, for images of any size.

    Each convolution has twice the channels of the one before, at half the resolution. Global average pooling
    gives the features. With ``classes=None`` the head grows as classes arrive.
    """
    check_counts(channels=channels, width=width, depth=depth)
    if task_heads and classes is not None:
        raise ValueError("classes has no effect with task_heads. Leave it out.")
    layers: list[nn.Module] = []
    for level in range(depth):
        out_channels = width * 2**level
        layers += [nn.Conv2d(channels, out_channels, 3, padding=1, bias=False), nn.BatchNorm2d(out_channels)]
        if level < depth - 1:
            layers.append(nn.MaxPool2d(2))
        layers.append(nn.ReLU())
        channels = out_channels
    features = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    features.to(memory_format=torch.channels_last)
    return TaskHeads(features, channels) if task_heads else OneHead(features, channels, classes)
