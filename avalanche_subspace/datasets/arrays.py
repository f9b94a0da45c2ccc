"""Benchmarks from arrays in memory."""

import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from avalanche_subspace.datasets.splits import (
    TEST_FRACTION,
    Description,
    Extent,
    channel_statistics,
    chosen_domains,
    class_stream,
    digest_of_arrays,
    domain_stream,
    listed,
    refuse_test_fraction,
    remark,
    split_off_test,
)

# Arrays whose largest values differ by this factor are probably not in one unit.
_OTHER_SCALE = 50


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
        Description([str(digit) for digit in range(10)]),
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
    test_fraction: float = TEST_FRACTION,
    normalize: bool = False,
    normalize_on: Extent = "first",
) -> Any:
    """An .npz file with ``x_train``, ``y_train``, ``x_test`` and ``y_test``, or with ``x`` and ``y``.

    Labels may be any integers or strings; classes are numbered in their sorted order. uint8 inputs
    are scaled to [0, 1]. Images with 1, 3 or 4 channels last get them first.
    """
    [(train, test)], about = _read_files([Path(path)], test_fraction)
    benchmark = class_stream(
        train,
        test,
        about,
        n_experiences=n_experiences,
        return_task_id=return_task_id,
        seed=seed,
        fixed_class_order=fixed_class_order,
        first_experience_classes=first_experience_classes,
    )
    if normalize:
        (x, y), first = train.tensors, torch.tensor(sorted(benchmark.original_classes_in_exp[0]))
        _normalize([train, test], x if normalize_on == "all" else x[torch.isin(y, first)], about)
    return about.attach(benchmark, train.targets, test.targets)


def DomainNpz(
    root: str | Path,
    *,
    domains: Sequence[str] | None = None,
    return_task_id: bool = False,
    test_fraction: float = TEST_FRACTION,
    normalize: bool = False,
    normalize_on: Extent = "first",
) -> Any:
    """A folder with one .npz file for each experience. Each is read as by ``SplitNpz``.

    ``domains`` gives their order, by name without the suffix. By default that is the order of the names.
    """
    files = {
        path.stem: path
        for path in Path(root).iterdir()
        if path.suffix.lower() == ".npz" and path.name[0] != "."
    }
    names = chosen_domains(files, domains, root)
    splits, about = _read_files([files[name] for name in names], test_fraction)
    if normalize:
        known = torch.cat([train.tensors[0] for train, _ in splits[: None if normalize_on == "all" else 1]])
        _normalize([dataset for pair in splits for dataset in pair], known, about)
    return domain_stream(dict(zip(names, splits, strict=True)), about, return_task_id)


def _normalize(datasets: list[Any], known: torch.Tensor, about: Description) -> None:
    """In the data sets themselves, which a benchmark may hold already."""
    about.normalization = channel_statistics(known.numpy())
    mean, deviation = (np.reshape(values, (-1, *[1] * (known.ndim - 2))) for values in about.normalization)
    for dataset in datasets:
        x, y = dataset.tensors
        dataset.tensors = torch.from_numpy((x.numpy() - mean) / deviation).float(), y


def _read_files(paths: list[Path], test_fraction: float) -> tuple[list[tuple[Any, Any]], Description]:
    """Each file's training and test set."""
    files = [_read_arrays(path) for path in paths]
    _check_alike([pair for pairs in files for pair in pairs], listed(paths))
    names = np.unique(np.concatenate([y for pairs in files for _, y in pairs]))
    about, splits = Description([_name(name) for name in names]), []
    for path, pairs in zip(paths, files, strict=True):
        parts = [(_as_inputs(x), np.searchsorted(names, y)) for x, y in pairs]
        if len(parts) == 1:
            [(x, y)] = parts
            parts = [(x[rows], y[rows]) for rows in split_off_test(y, test_fraction)]
            about.findings.append(f"{path.name}: {test_fraction:.0%} of each class is held out for testing.")
        else:
            refuse_test_fraction(test_fraction, path)
            if _differ_in_scale(peaks := [float(np.abs(x).max(initial=0)) for x, _ in parts]):
                raise ValueError(
                    f"{path}: x_train and x_test are on different scales. They reach {listed(peaks)}."
                )
        splits.append(parts)
    inputs = np.concatenate([train[0] for train, _ in splits]).astype(np.float32, copy=False)
    about.findings.append(
        f"Inputs have the shape {inputs.shape[1:]}, and values from {inputs.min():.4g} to {inputs.max():.4g}."
    )
    about.fingerprint = partial(
        digest_of_arrays, [array for parts in splits for pair in parts for array in pair]
    )
    return [(_dataset(*train), _dataset(*test)) for train, test in splits], about


def _name(label: Any) -> str:
    return label.decode() if isinstance(label, bytes) else str(label)


def _check_alike(pairs: list[tuple[np.ndarray, np.ndarray]], source: str) -> None:
    if len({x.shape[1:] for x, _ in pairs}) > 1:
        raise ValueError(f"{source}: the samples differ in shape: {listed(x.shape[1:] for x, _ in pairs)}")
    if len({y.dtype.kind in "SU" for _, y in pairs}) > 1:
        raise ValueError(f"{source}: some labels are text and others are numbers. Store them all alike.")
    peaks = [float(np.abs(_as_inputs(x)).max(initial=0)) for x, _ in pairs]
    if len({x.dtype == np.uint8 for x, _ in pairs}) > 1 and max(peaks) > 1:
        raise ValueError(
            f"{source}: the inputs have the types {listed(x.dtype for x, _ in pairs)}. Only uint8 is scaled "
            "to [0, 1], so they would be on different scales. Store them all in one type."
        )
    if _differ_in_scale(peaks):
        remark(
            f"{source}: the arrays seem to be on different scales. Their largest values are {listed(peaks)}."
        )


def _differ_in_scale(peaks: list[float]) -> bool:
    return max(peaks) > _OTHER_SCALE * min(peaks)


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
    if unused := sorted(arrays.keys() - {axis + suffix for axis in "xy" for suffix in suffixes}):
        if not suffixes[0] and any("test" in name for name in unused):
            raise ValueError(
                f"{path}: {listed(unused)} would not be used. A test set of your own needs the names "
                f"x_train, "
                "y_train, x_test and y_test."
            )
        remark(f"{path}: the arrays {listed(unused)} are not used.")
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
