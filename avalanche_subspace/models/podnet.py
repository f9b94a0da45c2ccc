"""The networks of Douillard et al., "PODNet" (ECCV 2020), and their two-branch form in AANet."""

import copy
from collections.abc import Iterable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace.core import migration
from avalanche_subspace.core.checks import check_choice, check_counts
from avalanche_subspace.core.state import StateDict
from avalanche_subspace.models.incremental import IncrementalNetwork, Outputs


class PODBlock(nn.Module):
    """A residual block. Without a ``projection``, its shortcut drops pixels and appends zero channels."""

    def __init__(self, inputs: int, width: int, *, projection: bool = False, relu: bool = False) -> None:
        super().__init__()
        stride = width // inputs
        self.residual = nn.Sequential(
            *_layer(inputs, width, 3, stride), nn.ReLU(True), *_layer(width, width, 3)
        )
        self.shortcut = nn.Sequential(*_layer(inputs, width, 1)) if projection and stride > 1 else None
        self.relu = relu

    def __setstate__(self, state: StateDict) -> None:
        super().__setstate__(state)
        migration.pod_block(self)

    def forward(self, x: Tensor) -> Tensor:
        y = self.residual(x)
        if self.shortcut is not None:
            # On few channels, torch's strided 1×1 kernel for AVX2 corrupts memory.
            x = self.shortcut(_every_other_pixel(x))
        elif y.shape[1] > x.shape[1]:
            x = F.pad(_every_other_pixel(x), (0, 0, 0, 0, 0, y.shape[1] - x.shape[1]))
        return F.relu(y + x, inplace=True) if self.relu else y + x


def _every_other_pixel(x: Tensor) -> Tensor:
    # The gradient of a slice or a mean is not channels last, which makes BatchNorm's ten times slower.
    return F.avg_pool2d(x, 1, stride=2)


def _layer(inputs: int, width: int, size: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, width, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return [convolution, nn.BatchNorm2d(width)]


def _cifar_levels(width: int, blocks: int) -> list[list[nn.Module]]:
    def stage(inputs: int, outputs: int, count: int) -> list[nn.Module]:
        return [PODBlock(size, outputs) for size in [inputs] + [outputs] * (count - 1)]

    return [
        [*_layer(3, width, 3), nn.ReLU(True), *stage(width, width, blocks)],
        stage(width, 2 * width, blocks),
        stage(2 * width, 4 * width, blocks - 1),
        stage(4 * width, 4 * width, 1),
    ]


def _imagenet_levels(width: int, blocks: int) -> list[list[nn.Module]]:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        sizes = enumerate([inputs] + [outputs] * (blocks - 1), start=1)
        return [PODBlock(size, outputs, projection=True, relu=place < blocks) for place, size in sizes]

    stem = [*_layer(3, width, 3), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    return [stem + stage(width, width), *(stage(factor * width, 2 * factor * width) for factor in (1, 2, 4))]


# The levels, the first stage's width, the blocks in a stage, and the last stage's width over the first's.
_LAYOUTS = {"cifar": (_cifar_levels, 16, 5, 4), "imagenet": (_imagenet_levels, 64, 2, 8)}


class ScaledConvolution(nn.Module):
    """A frozen kernel times one learned factor for each pair of channels."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.weight = convolution.weight.requires_grad_(False)
        self.factors = nn.Parameter(self.weight.new_ones(*self.weight.shape[:2], 1, 1))
        self.stride, self.padding = convolution.stride, convolution.padding

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight * self.factors, None, self.stride, self.padding)


class PODResNet(IncrementalNetwork):
    """PODNet's ResNet with its local similarity classifier, whose scores lie in [−4, 0].

    Args:
        layout: the ResNet-32 for ``"cifar"``, or the ResNet-18 for ``"imagenet"``.
        blocks: the blocks in each stage, by default 5 and 2.
        width: the channels of the first stage, by default 16 and 64.
        proxies: the number of vectors that stand for each class.
    """

    stable_share: Tensor

    def __init__(
        self,
        *,
        layout: Literal["cifar", "imagenet"] = "cifar",
        blocks: int | None = None,
        width: int | None = None,
        proxies: int = 10,
    ) -> None:
        super().__init__()
        check_choice("layout", layout, tuple(_LAYOUTS))
        make_levels, usual_width, usual_blocks, widening = _LAYOUTS[layout]
        width, blocks = usual_width if width is None else width, usual_blocks if blocks is None else blocks
        check_counts(width=width, proxies=proxies)
        check_counts(2, blocks=blocks)
        self.levels = nn.ModuleList(nn.Sequential(*layers) for layers in make_levels(width, blocks))
        self.levels.to(memory_format=torch.channels_last)
        self.stable_levels: nn.ModuleList | None = None
        self.proxies = nn.ParameterList()
        # It multiplies the scores in the loss only.
        self.scale = nn.Parameter(torch.ones(()))
        self.feature_size, self.proxies_per_class = widening * width, proxies

    def add_stable_branch(self) -> None:
        """Become AANet's network, without a change in output. ``levels`` is then the plastic branch."""
        self.stable_levels = copy.deepcopy(self.levels)
        for parent in list(self.stable_levels.modules()):
            for name, child in parent.named_children():
                if isinstance(child, nn.Conv2d):
                    setattr(parent, name, ScaledConvolution(child))
        self.register_buffer("stable_share", self.scale.new_full((len(self.levels),), 0.5))

    def class_parameters(self) -> Iterable[Tensor]:
        return self.proxies

    def _add_block(self, classes: int) -> None:
        block = torch.randn(classes * self.proxies_per_class, self.feature_size) / self.feature_size**0.5
        self.proxies.append(nn.Parameter(block.to(self.scale)))

    def _run(self, x: Tensor) -> Outputs:
        maps = []
        for index, level in enumerate(self.levels):
            plastic = level(x)
            if self.stable_levels is not None:
                share = self.stable_share[index].to(plastic.dtype)
                plastic = plastic.lerp(self.stable_levels[index](x), share)
            maps.append(x := plastic)
        features = F.avg_pool2d(x.to(self.scale.dtype), x.shape[2:]).flatten(1)
        with torch.autocast(x.device.type, enabled=False):
            return Outputs(local_similarity(features, self.proxies, self.proxies_per_class), features, maps)


def local_similarity(features: Tensor, blocks: Iterable[Tensor], per_class: int) -> Tensor:
    """For each class, its proxies' values of 2·cos − 2, weighted by their softmax."""
    proxies = torch.cat([features.new_empty(0, features.shape[1]), *blocks])
    cosines = F.normalize(features, dim=1) @ F.normalize(proxies, dim=1).T
    similarities = (2 * cosines - 2).view(len(features), len(proxies) // per_class, per_class)
    return (similarities.softmax(dim=2) * similarities).sum(dim=2)
