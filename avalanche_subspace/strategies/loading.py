"""The data loader of this package's strategies."""

import math
import multiprocessing
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from avalanche_subspace.core.isolation import derived_seed
from avalanche_subspace.core.parallel import SINGLE_PROCESS, ProcessGroup
from avalanche_subspace.hosts.avalanche.batches import is_batchable, read_batch
from avalanche_subspace.strategies.loader_pool import read_in_pool


@dataclass
class Batches:
    """Iterates over a data set in batches on ``device``, without balancing. The last batch may be short.

    Attributes:
        size: the batch size.
        repeats: repeated augmentation. An epoch has 1 / repeats of the samples, each this many times.
        workers: the number of loader processes, for data that is read sample by sample.
    """

    dataset: Any
    size: int
    device: torch.device
    shuffle: bool = False
    repeats: int = 1
    workers: int = 0
    process_group: ProcessGroup = SINGLE_PROCESS

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.size)

    def __iter__(self) -> Iterator[list[Tensor]]:
        count = len(self.dataset)
        order = torch.randperm(count) if self.shuffle else torch.arange(count)
        index_batches = order.repeat_interleave(self.repeats)[:count].split(self.size)
        if self.process_group.size > 1 and self._uses_workers():
            return self._read_sharded(index_batches)
        return map(self._on_device, self._read(index_batches))

    def _uses_workers(self) -> bool:
        return not is_batchable(self.dataset) and self.workers > 0

    def _on_device(self, batch: Sequence[Tensor]) -> list[Tensor]:
        return [part.to(self.device, non_blocking=True) for part in batch]

    def _read_sharded(self, index_batches: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Read only this process's shard of each batch, and gather the rest, which saves decoding it."""
        group = self.process_group
        # A process whose shard would be empty reads one sample for its shape. Gathering drops it again.
        shards = [
            group.shard(indices) if group.rank < len(indices) else indices[:1] for indices in index_batches
        ]
        for indices, batch in zip(index_batches, self._read(shards, group.rank), strict=True):
            yield [group.gather_rows(part, len(indices)) for part in self._on_device(batch)]

    def _read(self, index_batches: Sequence[Tensor], rank: int = 0) -> Any:
        if not self._uses_workers():
            return (read_batch(self.dataset, indices, self.device) for indices in index_batches)
        pin_memory = self.device.type == "cuda"
        if _start_method() != "fork":
            return read_in_pool(
                self.dataset, index_batches, self.workers, pin_memory=pin_memory, seed_offset=rank
            )
        return DataLoader(
            self.dataset,
            batch_sampler=[indices.tolist() for indices in index_batches],
            collate_fn=self.dataset.collate_fn,
            num_workers=self.workers,
            worker_init_fn=partial(_seed_worker, rank) if rank else None,
            pin_memory=pin_memory,
        )


def _start_method() -> str:
    """The start method of ``multiprocessing``, without fixing it if the user has not chosen one yet."""
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def _seed_worker(rank: int, worker: int) -> None:
    """Mix the rank into a worker's seed. Otherwise the workers of all processes would augment alike."""
    seed = derived_seed(rank)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
