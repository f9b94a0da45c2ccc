"""Avalanche benchmarks from scikit-learn's digits, .npz files, folders of images or labelled texts."""

from avalanche_subspace.datasets.arrays import DomainNpz, SplitDigits, SplitNpz
from avalanche_subspace.datasets.half_first import HalfFirstCIFAR100, HalfFirstImageNet
from avalanche_subspace.datasets.images import DomainImageFolder, SplitImageFolder
from avalanche_subspace.datasets.texts import SplitText

__all__ = [
    "DomainImageFolder",
    "DomainNpz",
    "HalfFirstCIFAR100",
    "HalfFirstImageNet",
    "SplitDigits",
    "SplitImageFolder",
    "SplitNpz",
    "SplitText",
]
