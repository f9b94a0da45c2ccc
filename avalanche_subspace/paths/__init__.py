"""Paths between two sets of weights, and how to fit and average them, in plain PyTorch."""

from avalanche_subspace.paths.fourier import FourierPath

__all__ = ["FourierPath"]
