"""Avalanche benchmarks from scikit-learn's digits, an .npz file or a folder of images."""

from avalanche_subspace.datasets.arrays import SplitDigits, SplitNpz
from avalanche_subspace.datasets.half_first import HalfFirstCIFAR100, HalfFirstImageNet
from avalanche_subspace.datasets.images import SplitImageFolder

__all__ = ["HalfFirstCIFAR100", "HalfFirstImageNet", "SplitDigits", "SplitImageFolder", "SplitNpz"]
