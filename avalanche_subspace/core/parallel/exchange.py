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
class Exchange:
    """Every process must make the same calls in the same order. With one process they cost nothing.

    Attributes:
        group: the process group for tensors. Other objects go through the default one.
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
        """The value that ``source`` has."""
        box = [value if self.rank == source else None]
        if self.size > 1:
            dist.broadcast_object_list(box, source)
        return box[0]  # type: ignore[return-value]

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """The same for a tensor, whose shape all know."""
        if self.size > 1:
            tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
            dist.broadcast(tensor, source, self.group)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Everyone's tensor, along a new first dimension."""
        everyone = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(everyone.unbind()), tensor.contiguous(), self.group)
        return everyone

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the processes. It may overwrite ``tensor``."""
        if self.size > 1:
            dist.all_reduce(tensor := tensor.contiguous(), group=self.group)
        return tensor

    def all_reduce_dict(self, tensors: Mapping[Key, Tensor], device: torch.device) -> dict[Key, Tensor]:
        """Sums by key, where a process may lack some keys."""
        layouts = self.all_gather_object(
            {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
        )
        return {
            key: self.all_reduce(
                tensors[key] if key in tensors else torch.zeros(shape, dtype=dtype, device=device)
            )
            for key, (shape, dtype) in {k: v for layout in layouts for k, v in layout.items()}.items()
        }
