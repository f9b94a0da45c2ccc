"""Small networks of two kinds that Avalanche lacks for 32×32 images. Both end in a ``classifier``."""

from collections import OrderedDict

import torch
from torch import nn
from torchvision.models import DenseNet


def plain_cnn(classes: int, width: int = 32) -> nn.Module:
    """Three stages of two convolutions, with no shortcuts."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, width), (width, 2 * width), (2 * width, 4 * width)):
        for size, stride in ((inputs, 2), (outputs, 1)):
            convolution = nn.Conv2d(size, outputs, 3, stride, 1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(True)]
    features = nn.Sequential(*layers, nn.AvgPool2d(4), nn.Flatten())
    model = nn.Sequential(OrderedDict(features=features, classifier=nn.Linear(4 * width, classes)))
    return model.to(memory_format=torch.channels_last)


def densenet(classes: int, layers: int = 4, growth: int = 12) -> nn.Module:
    """Three dense blocks, after a stem that halves the image where ImageNet's quarters it."""
    model = DenseNet(growth, (layers,) * 3, 2 * growth, num_classes=classes)
    model.features.conv0 = nn.Conv2d(3, 2 * growth, 3, padding=1, bias=False)
    return model
