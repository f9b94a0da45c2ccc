"""Loader workers that are reused across data sets, for systems that spawn processes instead of forking.

A spawned worker has to import torch again, which is too slow to repeat for every pass over the data. These
workers persist, and receive each data set through a temporary file.
"""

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

# The loaders that no pass is using, by their number of workers and whether they pin memory.
_idle_loaders: defaultdict[tuple[int, bool], list[DataLoader[Any]]] = defaultdict(list)


def read_in_pool(
    dataset: Any, index_batches: Sequence[Tensor], workers: int, *, pin_memory: bool, seed_offset: int = 0
) -> Iterator[Any]:
    """Yield the batches at these indices. Each has its own seed, so a worker's history does not affect it."""
    idle = _idle_loaders[workers, pin_memory]
    # A pass may start inside another, as an evaluation does, and then gets other workers.
    loader: Any = idle.pop() if idle else _new_loader(workers, pin_memory)
    seeds = (torch.randint(2**31, (len(index_batches),)) + seed_offset).tolist()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "dataset")
        file.write_bytes(dill.dumps(dataset, byref=True))
        loader.sampler[:] = [
            (file, seed, indices.tolist()) for seed, indices in zip(seeds, index_batches, strict=True)
        ]
        yield from loader
    idle.append(loader)


def _new_loader(workers: int, pin_memory: bool) -> DataLoader[Any]:
    return DataLoader(
        _BatchRequests(),
        batch_size=None,
        sampler=[],
        num_workers=workers,
        pin_memory=pin_memory,
        persistent_workers=True,
        generator=torch.Generator(),
    )


class _BatchRequests(Dataset[Any]):
    """A data set whose index is a request for one batch: a pickled data set's file, a seed and indices."""

    def __getitem__(self, request: tuple[Path, int, list[int]]) -> Any:
        file, seed, indices = request
        dataset = _load_dataset(file)
        with private_randomness(seed):
            return dataset.collate_fn([dataset[index] for index in indices])


@lru_cache(maxsize=1)
def _load_dataset(file: Path) -> Any:
    return dill.loads(file.read_bytes())
