"""Paths between two sets of weights, and how to fit, average and draw them, in plain PyTorch."""

from avalanche_subspace.paths.loss_landscape import landscape
from avalanche_subspace.paths.pictures import Landscape

__all__ = ["Landscape", "landscape"]
