"""Running a network on each process's rows of a batch, so that all get the whole batch's outputs.

Every process then computes the same loss, however that loss combines samples. Its gradient has the
process's own rows times the number of processes, and all of any term that bypasses the network. So the
mean of the processes' gradients is the gradient of one process.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.distributed_c10d import _get_default_store
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from avalanche_subspace.core.isolation import derived_seed, private_randomness, replaced
from avalanche_subspace.core.parallel.batch_norm import common_statistics
from avalanche_subspace.core.parallel.exchange import Exchange
from avalanche_subspace.core.tensors import flat_gradient

Outputs = TypeVar("Outputs")
MEETING_TIME = timedelta(seconds=60)


@dataclass(frozen=True)
class ProcessGroup(Exchange):
    """The processes that work on one model.

    Attributes:
        same_data: whether all hold the same data, as in the runner, or each its own.
        draws: numbers the calls that need random numbers of their own.
    """

    same_data: bool = True
    draws: Iterator[int] = field(default_factory=count)

    def shard(self, items: Any) -> Any:
        """This process's items, dealt out in turn."""
        return items[self.rank :: self.size] if self.same_data else items

    def run_sharded(
        self, model: nn.Module, function: Callable[..., Outputs], inputs: Any, *more: Any
    ) -> Outputs:
        """``function(inputs, *more)``, which runs ``model`` and gives one row for each row of ``inputs``."""
        if self.size > 1 and not isinstance(inputs, Tensor):
            raise TypeError(f"Processes can share inputs that are one tensor, not a {type(inputs).__name__}")
        if self.size == 1 or (total := len(inputs)) < self.size:
            return function(inputs, *more)

        def own_rows(tensor: Tensor) -> Tensor:
            return self.shard(tensor).clone() if tensor.shape[:1] == (total,) else tensor

        # Dropout must differ between the processes, and must leave their generators alike.
        seed = derived_seed("rows", next(self.draws), self.rank)
        with private_randomness(seed), common_statistics(model, self):
            outputs = function(*tree_map_only(Tensor, own_rows, (inputs, *more)))
        return tree_map_only(Tensor, lambda rows: _Joined.apply(rows, total, self), outputs)

    def sharded_mean(self, model: nn.Module, mean: Callable[..., Tensor], *fields: Tensor) -> Tensor:
        """The same for a function that gives a mean over its rows."""
        if self.size == 1:
            return mean(*fields)
        return self.run_sharded(model, lambda x, *rest: mean(x, *rest).expand(len(x)), *fields).mean()

    def gradient(self, loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """That of a loss on the outputs of ``by_rows``, as one vector."""
        with replaced(_Joined, "will_be_averaged", True):
            gradient = flat_gradient(loss, parameters)
        return self.all_reduce(gradient).div_(self.size)

    def joined(self, rows: Tensor, total: int) -> Tensor:
        """The ``total`` rows that were dealt out. Rows beyond a process's share are left out."""
        padding = rows.new_zeros(-(-total // self.size) - len(rows), *rows.shape[1:])
        return self.all_gather(torch.cat([rows, padding])).transpose(0, 1).flatten(0, 1)[:total]

    def can_share(self, model: nn.Module, task_labels: Tensor) -> bool:
        """A model may run once for each task in its rows, and its BatchNorm then waits for every process."""
        if self.size == 1 or not any(isinstance(m, _BatchNorm) and m.training for m in model.modules()):
            return True
        tasks = task_labels.tolist()
        return all(set(tasks[rank :: self.size]) == set(tasks) for rank in range(self.size))


SINGLE_PROCESS = ProcessGroup()


def default_process_group() -> ProcessGroup:
    """Those of a user's own distributed loop, once all of them have come here."""
    if not (dist.is_available() and dist.is_initialized()):
        return SINGLE_PROCESS
    process_group, store = (
        ProcessGroup(dist.get_rank(), dist.get_world_size(), same_data=False),
        _get_default_store(),
    )
    meeting = store.add(own := f"avalanche_subspace/{process_group.rank}", 1)
    store.set(f"{own}/{meeting}", "")
    try:
        store.wait(
            [f"avalanche_subspace/{rank}/{meeting}" for rank in range(process_group.size)], MEETING_TIME
        )
    except RuntimeError as error:
        store.add(own, -1)
        store.delete_key(f"{own}/{meeting}")
        raise RuntimeError(
            f"Process {process_group.rank} began to measure, and after {MEETING_TIME.seconds} s some others "
            "had not. Every process must make this call, with its own share of the data. If they are "
            "only late, put torch.distributed.barrier() before it."
        ) from error
    return process_group


class _Joined(torch.autograd.Function):
    will_be_averaged = False

    @staticmethod
    def forward(context: Any, rows: Tensor, total: int, process_group: ProcessGroup) -> Tensor:
        if rows.shape[:1] != (len(process_group.shard(range(total))),):
            raise ValueError(
                f"The model gave an output of shape {tuple(rows.shape)}, which has not one row for each "
                "sample, so processes cannot share its batches. Use one process."
            )
        context.process_group = process_group
        return process_group.joined(
            rows, total
        ).clone()  # Plugins change outputs in place, which a view forbids.

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if not _Joined.will_be_averaged:
            raise RuntimeError(
                "The strategy or a plugin takes a gradient of the mini-batch's outputs outside "
                "strategy.backward(), and would see only one process's samples. Use one process."
            )
        return context.process_group.shard(gradient) * context.process_group.size, None, None


class Averaging:
    """Has DistributedDataParallel average the gradients during a backward pass.

    It wraps the loss and not the network, so it also finds weights that only a penalty uses, and the
    model itself stays bare for plugins and checkpoints.
    """

    def __init__(self, process_group: ProcessGroup) -> None:
        self._process_group = process_group
        self._wrapper: Any = None
        self._parameters: Sequence[Tensor] = []

    @contextmanager
    def __call__(self, model: nn.Module, loss: Tensor) -> Iterator[Tensor]:
        """Gives the loss to call ``backward`` on."""
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if list(map(id, trainable)) != list(map(id, self._parameters)):  # A head has grown, for example.
            self._wrapper, self._parameters = None, trainable
            self._wrapper = DistributedDataParallel(
                _PassesLoss(model),
                process_group=self._process_group.group,
                init_sync=False,
                find_unused_parameters=True,
            )
        # Activation checkpointing runs BatchNorm again on the way back.
        with replaced(_Joined, "will_be_averaged", True), common_statistics(model, self._process_group):
            yield self._wrapper(loss)


class _PassesLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # It knows a sparse gradient by its layer. It is shown no buffers, which it would overwrite.
        self.sparse = nn.ModuleList(
            layer for layer in model.modules() if getattr(layer, "sparse", False) is True
        )
        self.weights = nn.ParameterList(model.parameters())

    def forward(self, loss: Tensor) -> Tensor:
        return loss
