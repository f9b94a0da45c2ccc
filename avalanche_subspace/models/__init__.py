"""Small MLPs and CNNs, pretrained backbones, and the networks of PODNet, AANet and DyTox."""

from avalanche_subspace.core.migration import place_moved_classes
from avalanche_subspace.models.convnet import ConvNet
from avalanche_subspace.models.dytox import DyToxTransformer
from avalanche_subspace.models.podnet import PODResNet
from avalanche_subspace.models.pretrained import PretrainedText, PretrainedVision
from avalanche_subspace.models.study import CNN, MLP, MultiHeadCNN, MultiHeadMLP

__all__ = [
    "CNN",
    "MLP",
    "ConvNet",
    "DyToxTransformer",
    "MultiHeadCNN",
    "MultiHeadMLP",
    "PODResNet",
    "PretrainedText",
    "PretrainedVision",
]

place_moved_classes("models")
