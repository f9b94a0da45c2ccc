"""Plain batches of a data set: no balancing, and the last one may be short."""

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
    """With ``repeats``, a shuffled epoch has that share of the samples, each augmented that many times."""

    dataset: Any
    size: int
    device: torch.device
    shuffle: bool = False
    repeats: int = 1
    workers: int = 0
    process_group: ProcessGroup = SINGLE_PROCESS

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.size)

    def __iter__(self) -> Iterator[list[Tensor]]:
        count = len(self.dataset)
        order = torch.randperm(count) if self.shuffle else torch.arange(count)
        groups = order.repeat_interleave(self.repeats)[:count].split(self.size)
        if (process_group := self.process_group).size > 1 and self.workers and not is_batchable(self.dataset):
            return self._read_together(groups, process_group)
        return map(self._on_device, self._read(groups))

    def _on_device(self, batch: Sequence[Tensor]) -> list[Tensor]:
        return [part.to(self.device, non_blocking=True) for part in batch]

    def _read_together(self, groups: Sequence[Tensor], process_group: ProcessGroup) -> Iterator[list[Tensor]]:
        """Decoding files is slower than sending them, so each process reads its share of each batch."""
        shares = [
            process_group.shard(group) if process_group.rank < len(group) else group[:1] for group in groups
        ]
        for group, batch in zip(groups, self._read(shares, process_group.rank), strict=True):
            yield [process_group.joined(part, len(group)) for part in self._on_device(batch)]

    def _read(self, groups: Sequence[Tensor], process: int = 0) -> Any:
        if is_batchable(self.dataset) or not self.workers:
            return (read_batch(self.dataset, indices, self.device) for indices in groups)
        start_method = (
            multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        )
        if start_method != "fork":
            return read_in_pool(
                self.dataset, groups, self.workers, pin_memory=self.device.type == "cuda", salt=process
            )
        return DataLoader(
            self.dataset,
            batch_sampler=[indices.tolist() for indices in groups],
            collate_fn=self.dataset.collate_fn,
            num_workers=self.workers,
            worker_init_fn=partial(_seed_worker, process) if process else None,
            pin_memory=self.device.type == "cuda",
        )


def _seed_worker(process: int, worker: int) -> None:
    """All processes draw the same seeds for their workers, which would augment alike."""
    seed = derived_seed(process)
    for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        set_seed(seed)
