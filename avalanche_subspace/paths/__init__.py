"""Paths between two sets of weights, and how to fit, average and draw them, in plain PyTorch."""

from avalanche_subspace.paths.pictures import Landscape
from avalanche_subspace.paths.survey import landscape

__all__ = ["Landscape", "landscape"]
