"""Benchmarks from arrays in memory."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from avalanche_subspace.datasets.splits import class_stream, split_off_test


def SplitDigits(
    n_experiences: int = 5,
    *,
    return_task_id: bool = False,
    seed: int | None = None,
    fixed_class_order: Sequence[int] | None = None,
    first_experience_classes: int | None = None,
) -> Any:
    """scikit-learn's 1,797 digits, as 1 × 8 × 8 images in [0, 1]. A quarter is the test set."""
    from sklearn.datasets import load_digits  # A second's import that other benchmarks do not need.

    digits = load_digits()
    x, y = digits.images[:, None] / 16, digits.target
    train, test = (_dataset(x[rows], y[rows]) for rows in split_off_test(y, 0.25))
    return class_stream(
        train,
        test,
        [str(digit) for digit in range(10)],
        n_experiences=n_experiences,
        return_task_id=return_task_id,
        seed=seed,
        fixed_class_order=fixed_class_order,
        first_experience_classes=first_experience_classes,
    )


def SplitNpz(
    path: str | Path,
    n_experiences: int,
    *,
    return_task_id: bool = False,
    seed: int | None = None,
    fixed_class_order: Sequence[int] | None = None,
    first_experience_classes: int | None = None,
    test_fraction: float = 0.2,
) -> Any:
    """An .npz file with ``x_train``, ``y_train``, ``x_test`` and ``y_test``, or with ``x`` and ``y``.

    Labels may be any integers or strings; classes are numbered in their sorted order. uint8 inputs
    are scaled to [0, 1]. Images with 1, 3 or 4 channels last get them first.
    """
    arrays = _read_arrays(Path(path))
    names = np.unique(np.concatenate([y for _, y in arrays]))
    splits = [(_as_inputs(x), np.searchsorted(names, y)) for x, y in arrays]
    if len(splits) == 1:
        x, y = splits[0]
        splits = [(x[rows], y[rows]) for rows in split_off_test(y, test_fraction)]
    train, test = (_dataset(x, y) for x, y in splits)
    return class_stream(
        train,
        test,
        [str(name) for name in names],
        n_experiences=n_experiences,
        return_task_id=return_task_id,
        seed=seed,
        fixed_class_order=fixed_class_order,
        first_experience_classes=first_experience_classes,
    )


def _read_arrays(path: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = {name.lower(): archive[name] for name in archive.files}
    except (ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not an .npz file of plain arrays: {error}") from error
    suffixes = ["_train", "_test"] if "x_train" in arrays else [""]
    if not all(f"{axis}{suffix}" in arrays for axis in "xy" for suffix in suffixes):
        raise ValueError(
            f"{path} needs the arrays x_train, y_train, x_test and y_test, or x and y. "
            f"It has {', '.join(arrays)}"
        )
    pairs = []
    for suffix in suffixes:
        x, y = arrays[f"x{suffix}"], arrays[f"y{suffix}"]
        if x.ndim < 2 or y.shape not in ((len(x),), (len(x), 1)):
            raise ValueError(
                f"{path}: y{suffix} needs one label a row of x{suffix}; they are {y.shape} and {x.shape}"
            )
        if x.dtype.kind not in "buif" or not np.isfinite(x).all():
            raise ValueError(f"{path}: x{suffix} holds values that are not finite numbers")
        if y.dtype.kind == "f" and (y != y.round()).any():
            raise ValueError(f"{path}: y{suffix} holds fractions or NaN, not class labels")
        pairs.append((x, y.ravel()))
    if len({x.shape[1:] for x, _ in pairs}) > 1:
        raise ValueError(f"{path}: the samples of x_train and x_test differ in shape")
    return pairs


def _as_inputs(x: np.ndarray) -> np.ndarray:
    if x.ndim == 4 and x.shape[3] in (1, 3, 4) and x.shape[1] not in (1, 3, 4):
        x = x.transpose(0, 3, 1, 2)
    return x / np.float32(255) if x.dtype == np.uint8 else x


def _dataset(x: np.ndarray, y: np.ndarray) -> TensorDataset:
    dataset: Any = TensorDataset(
        torch.from_numpy(np.ascontiguousarray(x, np.float32)), torch.from_numpy(y).long()
    )
    dataset.targets = y.tolist()
    return dataset
