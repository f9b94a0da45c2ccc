"""The twelve streams of the suite for defaults. They were split in two before any was run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from avalanche.benchmarks.datasets import default_dataset_location
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchvision import datasets
from torchvision.transforms import functional as images

from avalanche_subspace.datasets.splits import Description, domain_stream
from avalanche_subspace.models import PretrainedText

Pair = tuple[Tensor, Tensor]
# The training and the test samples of each task.
Tasks = list[tuple[Pair, Pair]]
ENCODER, TESTED = "sentence-transformers/all-MiniLM-L6-v2", 500


@cache
def _images(name: str) -> tuple[Pair, ...]:
    """At half their side."""
    kind, sets = getattr(datasets, name), []
    for train in (True, False):
        data = kind(default_dataset_location(name.lower()), train, download=True)
        x = torch.as_tensor(data.data)
        x = x[:, None] if x.ndim == 3 else x.permute(0, 3, 1, 2)
        sets.append((x, torch.as_tensor(data.targets)))
    return tuple(sets)


def _task(name: str, size: int, change: Callable[[Tensor], Tensor], classes: Tensor | None = None) -> Any:
    """The ``classes`` are numbered from 0."""
    parts = []
    for (x, y), count in zip(_images(name), (size, TESTED), strict=True):
        rows = torch.randperm(len(y))
        rows = (rows if classes is None else rows[torch.isin(y[rows], classes)])[:count]
        labels = y[rows] if classes is None else (y[rows, None] == classes).long().argmax(dim=1)
        parts.append((change(F.avg_pool2d(x[rows] / 255, 2)), labels))
    return tuple(parts)


def rotated(sizes: Sequence[int], degrees: float) -> Tasks:
    turn = partial(images.rotate, interpolation=images.InterpolationMode.BILINEAR)
    return [_task("MNIST", size, partial(turn, angle=degrees * index)) for index, size in enumerate(sizes)]


def permuted(sizes: Sequence[int]) -> Tasks:
    orders = [torch.randperm(196) for _ in sizes]
    return [
        _task("MNIST", n, lambda x, order=order: x.flatten(1)[:, order])
        for n, order in zip(sizes, orders, strict=True)
    ]


def split(name: str, tasks: int, classes: int, size: int) -> Tasks:
    groups = torch.randperm(len(_images(name)[1][1].unique())).split(classes)[:tasks]
    return [_task(name, size, lambda x: 2 * x - 1 if name != "MNIST" else x, group) for group in groups]


def recoloured(size: int) -> Tasks:
    changes = (lambda x: x, lambda x: -x, lambda x: x.roll(1, dims=1).flip(2), lambda x: x.abs().mT * 2 - 1)
    return [_task("CIFAR10", size, lambda x, change=change: change(2 * x - 1)) for change in changes]


def intents(tasks: int, classes: int, size: int, folder: Path) -> Tasks:
    from transformers import AutoTokenizer

    encode = partial(
        AutoTokenizer.from_pretrained(ENCODER), padding="max_length", truncation=True, max_length=16
    )
    tables = [
        pd.read_csv(folder / f"{part}.csv").sample(frac=1, random_state=0) for part in ("train", "test")
    ]
    names, result = sorted(set(tables[0]["category"])), []
    for group in torch.randperm(len(names)).split(classes)[:tasks]:
        labels = {names[index]: label for label, index in enumerate(group.tolist())}
        parts = [
            table[table["category"].isin(labels)][:n] for table, n in zip(tables, (size, 120), strict=True)
        ]
        result.append(
            tuple(
                (
                    torch.tensor(encode(list(p["text"]))["input_ids"]),
                    torch.tensor(list(p["category"].map(labels))),
                )
                for p in parts
            )
        )
    return result


def short_encoder(task_heads: bool = False) -> nn.Module:
    """MiniLM's first two layers, on its frozen embeddings."""
    model: Any = PretrainedText(ENCODER, task_heads=task_heads)
    network = model.features.network
    network.encoder.layer, network.pooler = network.encoder.layer[:2], None
    network.embeddings.requires_grad_(False)
    return model


@dataclass(frozen=True)
class Stream:
    tasks: Callable[..., Tasks]
    model: dict[str, Any]
    optimizer: dict[str, Any]
    epochs: int = 3
    batch: int = 32

    @property
    def is_text(self) -> bool:
        return getattr(self.tasks, "func", None) is intents

    @property
    def has_task_heads(self) -> bool:
        return self.model.get("task_heads", False)


# Each optimiser's rate is the middle of the grid that plain training is tuned on.
SGD, MOMENTUM, ADAM = (
    {"type": "SGD", "lr": 0.2},
    {"type": "SGD", "lr": 0.03, "momentum": 0.9},
    {"type": "Adam", "lr": 3e-3},
)
_MLP, _DEEP = {"type": "MLP", "input_size": 196}, {"type": "MLP", "input_size": 196, "width": 128, "depth": 3}
_CNN, _TEXT = {"type": "ConvNet", "width": 16, "depth": 3}, {"type": "benchmarks.suite.streams.short_encoder"}
_HEADS, _ADAMW = {"task_heads": True}, {"type": "AdamW", "lr": 5e-4, "fused": True}

DEVELOPMENT = {
    "rotated_sgd": Stream(partial(rotated, [2000] * 5, 36), _MLP, SGD),
    "permuted_adam": Stream(partial(permuted, [2000] * 5), _MLP, ADAM),
    "uneven_adam": Stream(partial(rotated, [4000, 200, 2000, 100, 300], 36), _MLP, ADAM),
    "pairs_momentum": Stream(partial(split, "MNIST", 5, 2, 2000), _MLP | {"classes": 2}, MOMENTUM, epochs=1),
    "cnn_heads_momentum": Stream(partial(split, "CIFAR10", 5, 2, 1000), _CNN | _HEADS, MOMENTUM),
    "encoder_one_head": Stream(partial(intents, 3, 4, 240), _TEXT, _ADAMW, epochs=2, batch=16),
}
HELD_OUT = {
    "rotated_adam": Stream(partial(rotated, [1500] * 6, 50), _DEEP, ADAM, epochs=4, batch=64),
    "uneven_permuted_sgd": Stream(partial(permuted, [500, 3000, 150, 1500, 3000, 100, 800, 200]), _MLP, SGD),
    "very_small_momentum": Stream(partial(permuted, [100] * 10), _DEEP, MOMENTUM, epochs=10, batch=10),
    "cnn_heads_adam": Stream(partial(split, "CIFAR100", 5, 5, 1000), _CNN | _HEADS, ADAM),
    "cnn_recoloured_sgd": Stream(partial(recoloured, 2000), _CNN | {"classes": 10}, SGD, epochs=2),
    "encoder_heads": Stream(partial(intents, 3, 10, 300), _TEXT | _HEADS, _ADAMW, epochs=2, batch=16),
}
STREAMS = DEVELOPMENT | HELD_OUT


def tasks_of(name: str, banking77: Path | None = None, seed: int = 0) -> Tasks:
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return STREAMS[name].tasks(*[banking77] * STREAMS[name].is_text)


def benchmark(name: str, banking77: Path | None = None, seed: int = 0) -> Any:
    """``seed`` draws the samples, the permutations and the classes."""

    def dataset(x: Tensor, y: Tensor) -> Any:
        data: Any = TensorDataset(x, y)
        data.targets = y.tolist()
        return data

    tasks = tasks_of(name, banking77 and Path(banking77), seed)
    about = Description([str(label) for label in tasks[0][0][1].unique().tolist()])
    domains = {str(index): (dataset(*train), dataset(*test)) for index, (train, test) in enumerate(tasks)}
    return domain_stream(domains, about, STREAMS[name].has_task_heads)
