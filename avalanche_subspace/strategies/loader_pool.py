"""Loader processes that outlive a pass, for systems where starting one means importing torch again."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import dill
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from avalanche_subspace.core.isolation import private_randomness

_idle: defaultdict[tuple[int, bool], list[DataLoader[Any]]] = defaultdict(list)


def read_in_pool(
    dataset: Any, groups: Sequence[Tensor], workers: int, *, pin_memory: bool, salt: int = 0
) -> Iterator[Any]:
    """The batches at these indices. Each has its own seed, so nothing depends on what a worker did before."""
    idle = _idle[workers, pin_memory]
    # A pass may start inside another, as an evaluation does, and then gets other workers.
    loader: Any = idle.pop() if idle else _new_loader(workers, pin_memory)
    seeds = (torch.randint(2**31, (len(groups),)) + salt).tolist()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "dataset")
        file.write_bytes(dill.dumps(dataset, byref=True))
        loader.sampler[:] = [
            (file, seed, indices.tolist()) for seed, indices in zip(seeds, groups, strict=True)
        ]
        yield from loader
    idle.append(loader)


def _new_loader(workers: int, pin_memory: bool) -> DataLoader[Any]:
    return DataLoader(
        _AnyDataset(),
        batch_size=None,
        sampler=[],
        num_workers=workers,
        pin_memory=pin_memory,
        persistent_workers=True,
        generator=torch.Generator(),
    )


class _AnyDataset(Dataset[Any]):
    def __getitem__(self, order: tuple[Path, int, list[int]]) -> Any:
        file, seed, indices = order
        dataset = _opened(file)
        with private_randomness(seed):
            return dataset.collate_fn([dataset[index] for index in indices])


@lru_cache(maxsize=1)
def _opened(file: Path) -> Any:
    return dill.loads(file.read_bytes())
