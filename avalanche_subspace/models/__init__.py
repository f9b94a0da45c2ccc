"""The subspace study's networks, and those of PODNet, AANet and DyTox."""

from avalanche_subspace.models.dytox import DyToxTransformer

# Checkpoints find the two layers here by name.
from avalanche_subspace.models.podnet import PODBlock, PODResNet, ScaledConvolution  # noqa: F401
from avalanche_subspace.models.pretrained import PretrainedText, PretrainedVision
from avalanche_subspace.models.study import CNN, MLP, MultiHeadCNN, MultiHeadMLP

__all__ = [
    "CNN",
    "MLP",
    "DyToxTransformer",
    "MultiHeadCNN",
    "MultiHeadMLP",
    "PODResNet",
    "PretrainedText",
    "PretrainedVision",
]
