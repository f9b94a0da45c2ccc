"""Sending objects and tensors between processes."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Collectives:
    """The collective operations of ``torch.distributed``, in a form that returns their results.

    Every process must make the same calls in the same order. With one process, all but ``all_gather`` work
    without ``torch.distributed``.

    Attributes:
        rank: this process's index.
        size: the number of processes.
        group: torch's process group for tensors. Other objects go through its default group.
    """

    rank: int = 0
    size: int = 1
    group: Any = None

    def all_gather_object(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast_object(self, value: Value, source: int = 0) -> Value:
        """Return the ``value`` of the process ``source``."""
        box = [value if self.rank == source else None]
        if self.size > 1:
            dist.broadcast_object_list(box, source)
        return box[0]  # type: ignore[return-value]

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """Return the ``tensor`` of the process ``source``. It must have the same shape in all processes."""
        if self.size > 1:
            tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
            dist.broadcast(tensor, source, self.group)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Stack the tensors of all processes along a new first dimension."""
        gathered = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(gathered.unbind()), tensor.contiguous(), self.group)
        return gathered

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum ``tensor`` over the processes, possibly in place."""
        if self.size > 1:
            tensor = tensor.contiguous()
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def all_reduce_dict(self, tensors: Mapping[Key, Tensor], device: torch.device) -> dict[Key, Tensor]:
        """Sum the tensors of each key over the processes. A process that lacks a key contributes zeros."""
        local_layout = {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
        layout: dict[Key, tuple[torch.Size, torch.dtype]] = {}
        for other_layout in self.all_gather_object(local_layout):
            layout.update(other_layout)
        sums = {}
        for key, (shape, dtype) in layout.items():
            local = tensors[key] if key in tensors else torch.zeros(shape, dtype=dtype, device=device)
            sums[key] = self.all_reduce(local)
        return sums
