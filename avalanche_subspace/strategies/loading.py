"""Plain batches of a data set: no balancing, and the last one may be short."""

import multiprocessing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from avalanche_subspace.host.batches import is_batchable, read_batch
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

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.size)

    def __iter__(self) -> Iterator[list[Tensor]]:
        count = len(self.dataset)
        order = torch.randperm(count) if self.shuffle else torch.arange(count)
        for batch in self._read(order.repeat_interleave(self.repeats)[:count].split(self.size)):
            yield [part.to(self.device, non_blocking=True) for part in batch]

    def _read(self, groups: Sequence[Tensor]) -> Any:
        if is_batchable(self.dataset):
            return (read_batch(self.dataset, indices, self.device) for indices in groups)
        start_method = (
            multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        )
        if self.workers and start_method != "fork":
            return read_in_pool(self.dataset, groups, self.workers, pin_memory=self.device.type == "cuda")
        return DataLoader(
            self.dataset,
            batch_sampler=[indices.tolist() for indices in groups],
            collate_fn=self.dataset.collate_fn,
            num_workers=self.workers,
            pin_memory=self.device.type == "cuda",
        )
