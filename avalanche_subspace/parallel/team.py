"""The processes that work on one run. Each holds the same model and data, and takes a share of the work."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Team:
    """Every process must make the same calls in the same order. In a team of one they cost nothing.

    Attributes:
        group: the process group for tensors. Other objects go through the default one.
        draws: numbers the calls that need random numbers of their own.
    """

    rank: int = 0
    size: int = 1
    group: Any = None
    draws: Iterator[int] = field(default_factory=count)

    def share_of(self, items: Any) -> Any:
        """This process's items, dealt out in turn."""
        return items[self.rank :: self.size]

    def gathered(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def copied(self, value: Value, source: int = 0) -> Value:
        """The value that ``source`` has."""
        box = [value if self.rank == source else None]
        if self.size > 1:
            dist.broadcast_object_list(box, source)
        return box[0]  # type: ignore[return-value]

    def copied_tensor(self, tensor: Tensor, source: int = 0) -> Tensor:
        """The same for a tensor, whose shape all know."""
        if self.size > 1:
            tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
            dist.broadcast(tensor, source, self.group)
        return tensor

    def stacked(self, tensor: Tensor) -> Tensor:
        """Everyone's tensor, along a new first dimension."""
        everyone = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(everyone.unbind()), tensor.contiguous(), self.group)
        return everyone

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over the processes. It may overwrite ``tensor``."""
        if self.size > 1:
            dist.all_reduce(tensor := tensor.contiguous(), group=self.group)
        return tensor

    def totals(self, tensors: Mapping[Key, Tensor], device: torch.device) -> dict[Key, Tensor]:
        """Sums by key, where a process may lack some keys."""
        layouts = self.gathered({key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()})
        return {
            key: self.total(
                tensors[key] if key in tensors else torch.zeros(shape, dtype=dtype, device=device)
            )
            for key, (shape, dtype) in {k: v for layout in layouts for k, v in layout.items()}.items()
        }


_teams = [Team()]


def current_team() -> Team:
    return _teams[-1]


def all_processes() -> Team:
    """The current team or, in a user's own distributed loop, processes that each hold other data."""
    if current_team().size == 1 and dist.is_available() and dist.is_initialized():
        return Team(dist.get_rank(), dist.get_world_size())
    return current_team()


@contextmanager
def working_in(team: Team) -> Iterator[None]:
    _teams.append(team)
    try:
        yield
    finally:
        _teams.pop()


def alone() -> AbstractContextManager[None]:
    """For work on a share, which is not to be shared again."""
    return working_in(Team())
