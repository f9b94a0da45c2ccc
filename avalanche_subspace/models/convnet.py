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
    """``depth`` 3×3 convolutions with BatchNorm and ReLU, for images of any size.

    Each has twice the channels of the one before, on half the side. The features are the last one's means.
    With ``classes=None`` the head grows.
    """
    check_counts(channels=channels, width=width, depth=depth)
    if task_heads and classes is not None:
        raise ValueError("classes has no effect with task_heads. Leave it out.")
    layers: list[nn.Module] = []
    for size in (width << level for level in range(depth)):
        layers += [
            nn.Conv2d(channels, size, 3, padding=1, bias=False),
            nn.BatchNorm2d(size),
            nn.MaxPool2d(2),
            nn.ReLU(),
        ]
        channels = size
    del layers[-2]
    features = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(
        memory_format=torch.channels_last
    )
    return TaskHeads(features, channels) if task_heads else OneHead(features, channels, classes)
