"""The networks of Douillard et al., "PODNet" (ECCV 2020), and their two-branch form in AANet."""

import copy
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace.core import migration
from avalanche_subspace.core.checks import check_choice, check_counts
from avalanche_subspace.core.state import StateDict
from avalanche_subspace.models.incremental import IncrementalNetwork, Outputs


class PODBlock(nn.Module):
    """A residual block. Without ``projection``, a downsampling shortcut subsamples and adds zero channels."""

    def __init__(self, inputs: int, width: int, *, projection: bool = False, relu: bool = False) -> None:
        super().__init__()
        stride = width // inputs
        self.residual = nn.Sequential(
            *_conv_bn(inputs, width, 3, stride), nn.ReLU(inplace=True), *_conv_bn(width, width, 3)
        )
        self.shortcut = nn.Sequential(*_conv_bn(inputs, width, 1)) if projection and stride > 1 else None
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
    # Slicing would give a gradient that is not channels-last, and make BatchNorm's backward ten times slower.
    return F.avg_pool2d(x, 1, stride=2)


def _conv_bn(inputs: int, width: int, size: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, width, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return [convolution, nn.BatchNorm2d(width)]


def _cifar_levels(width: int, blocks: int) -> list[list[nn.Module]]:
    """The layers of ResNet-32, in four levels whose outputs are the distilled feature maps."""

    def stage(inputs: int, outputs: int, count: int) -> list[nn.Module]:
        return [PODBlock(inputs if index == 0 else outputs, outputs) for index in range(count)]

    return [
        [*_conv_bn(3, width, 3), nn.ReLU(inplace=True), *stage(width, width, blocks)],
        stage(width, 2 * width, blocks),
        stage(2 * width, 4 * width, blocks - 1),
        stage(4 * width, 4 * width, 1),
    ]


def _imagenet_levels(width: int, blocks: int) -> list[list[nn.Module]]:
    """The layers of ResNet-18 with a 3×3 stem, in four levels. No level ends with a ReLU."""

    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [
            PODBlock(inputs if index == 0 else outputs, outputs, projection=True, relu=index < blocks - 1)
            for index in range(blocks)
        ]

    stem = [*_conv_bn(3, width, 3), nn.ReLU(inplace=True), nn.MaxPool2d(3, stride=2, padding=1)]
    return [
        stem + stage(width, width),
        stage(width, 2 * width),
        stage(2 * width, 4 * width),
        stage(4 * width, 8 * width),
    ]


class _ResNetLayout(NamedTuple):
    make_levels: Callable[[int, int], list[list[nn.Module]]]
    default_width: int
    default_blocks: int
    widening: int  # The last stage's width divided by the first's.


_LAYOUTS = {
    "cifar": _ResNetLayout(_cifar_levels, default_width=16, default_blocks=5, widening=4),
    "imagenet": _ResNetLayout(_imagenet_levels, default_width=64, default_blocks=2, widening=8),
}


class ScaledConvolution(nn.Module):
    """A convolution of AANet's stable branch: a frozen kernel times a learned factor per channel pair."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.weight = convolution.weight.requires_grad_(False)
        self.factors = nn.Parameter(self.weight.new_ones(*self.weight.shape[:2], 1, 1))
        self.stride = convolution.stride
        self.padding = convolution.padding

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight * self.factors, None, self.stride, self.padding)


class PODResNet(IncrementalNetwork):
    """PODNet's ResNet with its local similarity classifier, whose scores lie in [−4, 0].

    Args:
        layout: the ResNet-32 for ``"cifar"``, or the ResNet-18 for ``"imagenet"``.
        blocks: the blocks in each stage, by default 5 for CIFAR and 2 for ImageNet.
        width: the channels of the first stage, by default 16 for CIFAR and 64 for ImageNet.
        proxies: the number of weight vectors that the classifier has for each class.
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
        make_levels, default_width, default_blocks, widening = _LAYOUTS[layout]
        width = default_width if width is None else width
        blocks = default_blocks if blocks is None else blocks
        check_counts(width=width, proxies=proxies)
        check_counts(2, blocks=blocks)
        self.levels = nn.ModuleList(nn.Sequential(*layers) for layers in make_levels(width, blocks))
        self.levels.to(memory_format=torch.channels_last)
        self.stable_levels: nn.ModuleList | None = None
        self.proxies = nn.ParameterList()
        # The learned factor on the scores in the NCA loss. Predictions do not use it.
        self.scale = nn.Parameter(torch.ones(()))
        self.feature_size = widening * width
        self.proxies_per_class = proxies

    def add_stable_branch(self) -> None:
        """Turn this into AANet's two-branch network, without changing its outputs.

        ``levels`` becomes the plastic branch, and a copy with frozen kernels the stable one. Each level's
        output is s · stable + (1 − s) · plastic, where s is its entry of ``stable_share``.
        """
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
            output = level(x)
            if self.stable_levels is not None:
                share = self.stable_share[index].to(output.dtype)
                output = output.lerp(self.stable_levels[index](x), share)
            maps.append(output)
            x = output
        features = F.avg_pool2d(x.to(self.scale.dtype), x.shape[2:]).flatten(1)
        with torch.autocast(x.device.type, enabled=False):
            return Outputs(local_similarity(features, self.proxies, self.proxies_per_class), features, maps)


def local_similarity(features: Tensor, blocks: Iterable[Tensor], per_class: int) -> Tensor:
    """The scores of PODNet's local similarity classifier, from ``blocks`` with ``per_class`` proxies a class.

    With s_ck = 2 cos(f, θ_ck) − 2 for the k-th proxy θ_ck of class c, the score is Σ_k softmax_k(s_ck) s_ck.
    """
    proxies = torch.cat([features.new_empty(0, features.shape[1]), *blocks])
    cosines = F.normalize(features, dim=1) @ F.normalize(proxies, dim=1).T
    similarities = (2 * cosines - 2).view(len(features), len(proxies) // per_class, per_class)
    return (similarities.softmax(dim=2) * similarities).sum(dim=2)
