"""Avalanche benchmarks from scikit-learn's digits, .npz files, folders of images or labelled texts.

These arguments mean the same wherever they appear.

| Argument | Meaning |
|---|---|
| ``return_task_id`` | Samples come with their task's number, and each task numbers its classes from 0. |
| ``first_experience_classes`` | A larger first experience. The other classes must divide evenly. |
| ``fixed_class_order`` | Indices into the sorted ``class_names``. By default, ``seed`` shuffles them. |
| ``domains`` | The domains to use, in order. By default all, by name, with day2 before day10. |
| ``test_fraction`` | The share of each class to test on, if the data has no test set. |
| ``normalize`` | Standardises each channel or feature by the first experience's training samples. |
| ``normalize_on`` | ``"all"`` uses the training samples of all experiences instead, future ones included. |
"""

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
