"""Avalanche benchmarks from scikit-learn's digits, an .npz file or a folder of images."""

from avalanche_subspace.datasets.arrays import SplitDigits, SplitNpz
from avalanche_subspace.datasets.images import SplitImageFolder

__all__ = ["SplitDigits", "SplitImageFolder", "SplitNpz"]
