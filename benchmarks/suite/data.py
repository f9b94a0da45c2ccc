"""The suite's data sets, and the ways in which a stream shifts them."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from avalanche.benchmarks.datasets import default_dataset_location
from sklearn.datasets import load_digits
from torch import Tensor
from torchvision import datasets
from torchvision.transforms.functional import InterpolationMode, rotate

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = 16
# The test samples of all experiences together. The error of a score is then about one point.
TEST_SAMPLES = 2400
# The most new classes in an experience, and the most classes in a stream whose classes stay the same.
_NEW_CLASSES = 10
_FIXED_CLASSES = 20
_GASES = 6


class Pool(NamedTuple):
    """All samples of a data set. ``period`` says when each was recorded, if that is known."""

    x: Tensor
    y: Tensor
    period: Tensor | None = None


class Experience(NamedTuple):
    x: Tensor
    y: Tensor
    test_x: Tensor
    test_y: Tensor


@cache
def load(name: str, banking77: Path | None = None, gas_drift: Path | None = None) -> Pool:
    """Images are in [0, 1], and MNIST has half its side."""
    if name == "digits":
        x, y = map(torch.tensor, load_digits(return_X_y=True))
        return Pool(x.float().view(-1, 1, 8, 8) / 16, y)
    if name == "text":
        return _texts(banking77)
    if name == "gas":
        return _gas(gas_drift)
    data = getattr(datasets, name.upper())(default_dataset_location(name), download=True)
    x = torch.as_tensor(data.data) / 255
    x = F.avg_pool2d(x[:, None], 2) if name == "mnist" else x.permute(0, 3, 1, 2)
    return Pool(x, torch.as_tensor(data.targets))


def _texts(folder: Path | None) -> Pool:
    from transformers import AutoTokenizer

    if folder is None:
        raise ValueError("A stream of text needs --banking77")
    table = pd.concat([pd.read_csv(folder / f"{part}.csv") for part in ("train", "test")])
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    tokens = tokenizer(list(table["text"]), padding="max_length", truncation=True, max_length=TOKENS)
    return Pool(torch.tensor(tokens["input_ids"]), torch.tensor(table["category"].factorize(sort=True)[0]))


def _gas(file: Path | None) -> Pool:
    if file is None:
        raise ValueError("A stream of gas sensors needs --gas-drift")
    arrays = np.load(file)
    x = torch.tensor(arrays["x"]).float().asinh()
    period = torch.tensor(arrays["batch"])
    first = x[period == period.min()]
    labels = torch.tensor(arrays["y"]).unique(return_inverse=True)[1]
    return Pool((x - first.mean(dim=0)) / first.std(dim=0), labels, period)


def experiences(pool: Pool, shift: str, sizes: Sequence[int]) -> list[Experience]:
    """Draw a stream with torch's generator. An experience is smaller than its size if the data runs out."""
    count = len(sizes)
    order = torch.randperm(len(pool.y))
    if shift in ("classes", "regression") and pool.period is None:
        classes = torch.randperm(int(pool.y.max()) + 1)[: _NEW_CLASSES * count].tensor_split(count)
        groups = [order[torch.isin(pool.y[order], group)] for group in classes]
    elif shift == "classes":
        groups = [
            order[torch.isin(pool.y[order], group)] for group in torch.randperm(_GASES).tensor_split(count)
        ]
    elif shift != "none" and pool.period is not None:
        groups = [order[part] for part in pool.period[order].argsort(stable=True).tensor_split(count)]
        groups = [group[torch.randperm(len(group))] for group in groups]
    else:
        groups = list(order[pool.y[order] < _FIXED_CLASSES].tensor_split(count))
    stream = []
    for index, (rows, size) in enumerate(zip(groups, sizes, strict=True)):
        tested = min(TEST_SAMPLES // count, len(rows) // 3)
        rows = rows[: tested + size]
        x, y = _shifted(pool.x[rows], pool.y[rows], shift, index / max(count - 1, 1))
        stream.append(Experience(x[tested:], y[tested:], x[:tested], y[:tested]))
    return stream


def _shifted(x: Tensor, y: Tensor, shift: str, progress: float) -> tuple[Tensor, Tensor]:
    """``progress`` goes from 0 in the first experience to 1 in the last."""
    if shift == "rotated":
        return rotate(x, 120 * progress, InterpolationMode.BILINEAR), y
    if shift == "permuted":
        return x.flatten(2)[:, :, torch.randperm(x[0, 0].numel())].view_as(x), y
    if shift == "recoloured":
        gain = 2 * torch.rand(x.shape[1], 1, 1) - 1
        return 0.5 + (0.3 * gain.sign() + 0.7 * gain) * (x - 0.5), y
    if shift == "regression":
        return _hidden_half(x)
    return x, y


def _hidden_half(x: Tensor) -> tuple[Tensor, Tensor]:
    """Hide the second half of each sample. The targets are eight means over parts of that half."""
    x = x.clone()
    hidden = x[:, x.shape[1] // 2 :] if x.ndim == 2 else x[:, :, x.shape[2] // 2 :]
    targets = F.adaptive_avg_pool1d(hidden.transpose(1, -1).flatten(1)[:, None], 8)[:, 0]
    hidden.zero_()
    return x, targets if x.ndim == 2 else 5 * targets - 1
