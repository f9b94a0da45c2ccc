"""The networks of Asadli et al., "Does Catastrophic Forgetting Happen in Tiny Subspaces?"."""

import torch
from avalanche.models import IncrementalClassifier, MultiHeadClassifier, MultiTaskModule
from torch import Tensor, nn

from avalanche_subspace.core.checks import check_counts


def _dense_layers(input_size: int, width: int, depth: int, bias: bool = True) -> nn.Sequential:
    check_counts(input_size=input_size, width=width, depth=depth)
    layers: list[nn.Module] = [nn.Flatten()]
    for size in [input_size] + [width] * (depth - 1):
        layers += [nn.Linear(size, width, bias), nn.ReLU()]
    return nn.Sequential(*layers)


def _convolutions(channels: int, width: int) -> nn.Sequential:
    check_counts(channels=channels, width=width)
    layers: list[nn.Module] = []
    for size in (channels, width):
        # ReLU and max pooling commute, and pooling first leaves ReLU a quarter of the values.
        layers += [nn.Conv2d(size, width, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten()).to(memory_format=torch.channels_last)


class OneHead(nn.Module):
    """A feature extractor with one linear head, which grows with the classes if ``classes`` is None."""

    def __init__(self, features: nn.Module, size: int, classes: int | None, bias: bool = True) -> None:
        super().__init__()
        self.features = features
        self.classifier = IncrementalClassifier(size) if classes is None else nn.Linear(size, classes, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x))


class TaskHeads(MultiTaskModule):
    """A feature extractor with a linear head for each task."""

    def __init__(self, features: nn.Module, size: int) -> None:
        super().__init__()
        self.features = features
        self.classifier = MultiHeadClassifier(size)

    def forward(self, x: Tensor, task_labels: Tensor | int | None) -> Tensor:
        return self.classifier(self.features(x), task_labels)

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        return self.forward(x, task_label)


class MLP(OneHead):
    """A multilayer perceptron with ``depth`` hidden ReLU layers and no dropout.

    With ``classes=None`` the head grows as classes arrive, and has a bias whatever ``bias`` says.
    """

    def __init__(
        self,
        *,
        input_size: int = 784,
        width: int = 100,
        depth: int = 2,
        classes: int | None = 10,
        bias: bool = True,
    ) -> None:
        super().__init__(_dense_layers(input_size, width, depth, bias), width, classes, bias)


class MultiHeadMLP(TaskHeads):
    """``MLP`` with a head for each task."""

    def __init__(self, *, input_size: int = 784, width: int = 100, depth: int = 2) -> None:
        super().__init__(_dense_layers(input_size, width, depth), width)


class CNN(OneHead):
    """A network of two 3×3 convolutions, each with ReLU and 2×2 max pooling.

    With ``classes=None`` the head grows as classes arrive.
    """

    def __init__(
        self, *, channels: int = 3, image_size: int = 32, width: int = 32, classes: int | None = 10
    ) -> None:
        super().__init__(_convolutions(channels, width), width * (image_size // 4) ** 2, classes)


class MultiHeadCNN(TaskHeads):
    """``CNN`` with a head for each task."""

    def __init__(self, *, channels: int = 3, image_size: int = 32, width: int = 32) -> None:
        super().__init__(_convolutions(channels, width), width * (image_size // 4) ** 2)
