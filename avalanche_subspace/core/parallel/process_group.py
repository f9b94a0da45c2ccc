"""Data-parallel forward and backward passes that give the same result as a single process.

Each process runs the network on its shard of a batch, and the outputs are gathered. All processes then
compute the same loss on the whole batch, so the loss may couple its samples in any way.

In the backward pass, a process multiplies the gradient of its own shard's outputs by the number of
processes. A term that bypasses the network, such as a penalty, is differentiated in full by each of them.
The mean of the processes' gradients is therefore the gradient of the loss on the whole batch.
"""

import math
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
from avalanche_subspace.core.parallel.batch_norm import synchronised_batch_norm
from avalanche_subspace.core.parallel.exchange import Collectives
from avalanche_subspace.core.tensors import flat_gradient

Outputs = TypeVar("Outputs")
# Long enough for processes that are merely out of step, and far shorter than torch's own timeout.
RENDEZVOUS_TIMEOUT = timedelta(seconds=60)


@dataclass(frozen=True)
class ProcessGroup(Collectives):
    """The processes that work on one model.

    Attributes:
        same_data: whether all hold the same data, as in the runner. Otherwise each has its own shard already.
        pass_counter: numbers the sharded forward passes, so that each gets a seed of its own.
    """

    same_data: bool = True
    pass_counter: Iterator[int] = field(default_factory=count)

    def shard(self, items: Any) -> Any:
        """This process's share of ``items``, assigned round-robin."""
        return items[self.rank :: self.size] if self.same_data else items

    def run_sharded(
        self, model: nn.Module, function: Callable[..., Outputs], inputs: Any, *more: Any
    ) -> Outputs:
        """Call ``function(inputs, *more)`` on this process's shard, and gather the whole batch's outputs.

        ``function`` runs ``model``, and must return one row for each row of ``inputs``.
        """
        if self.size == 1:
            return function(inputs, *more)
        if not isinstance(inputs, Tensor):
            raise TypeError(f"Processes can share inputs that are one tensor, not a {type(inputs).__name__}")
        total = len(inputs)
        if total < self.size:
            return function(inputs, *more)

        def local_rows(tensor: Tensor) -> Tensor:
            return self.shard(tensor).clone() if tensor.shape[:1] == (total,) else tensor

        # Dropout masks must differ between the processes, while their global generators stay equal.
        seed = derived_seed("rows", next(self.pass_counter), self.rank)
        with private_randomness(seed), synchronised_batch_norm(model, self):
            outputs = function(*tree_map_only(Tensor, local_rows, (inputs, *more)))
        return tree_map_only(Tensor, lambda rows: _GatherOutputs.apply(rows, total, self), outputs)

    def sharded_mean(self, model: nn.Module, mean: Callable[..., Tensor], *fields: Tensor) -> Tensor:
        """Like ``run_sharded``, for a function that returns the mean over its rows."""
        if self.size == 1:
            return mean(*fields)
        return self.run_sharded(model, lambda x, *rest: mean(x, *rest).expand(len(x)), *fields).mean()

    def gradient(self, loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """The flattened gradient of a loss that was computed from the outputs of ``run_sharded``."""
        with replaced(_GatherOutputs, "will_be_averaged", True):
            gradient = flat_gradient(loss, parameters)
        return self.all_reduce(gradient).div_(self.size)

    def gather_rows(self, rows: Tensor, total: int) -> Tensor:
        """Invert ``shard``: put the processes' rows back in their order, and keep the first ``total``."""
        largest_shard = math.ceil(total / self.size)
        padding = rows.new_zeros(largest_shard - len(rows), *rows.shape[1:])
        return self.all_gather(torch.cat([rows, padding])).transpose(0, 1).flatten(0, 1)[:total]

    def can_shard_tasks(self, model: nn.Module, task_labels: Tensor) -> bool:
        """Whether a multi-task model can run on shards of this batch without a deadlock.

        Such a model may run once for each task in its input, and a synchronised BatchNorm waits for all
        processes each time. Every shard must then contain every task.
        """
        if self.size == 1 or not any(isinstance(m, _BatchNorm) and m.training for m in model.modules()):
            return True
        tasks = task_labels.tolist()
        return all(set(tasks[rank :: self.size]) == set(tasks) for rank in range(self.size))


SINGLE_PROCESS = ProcessGroup()


def default_process_group() -> ProcessGroup:
    """The processes of a user's own distributed loop, or a single process if there is no such loop."""
    if not (dist.is_available() and dist.is_initialized()):
        return SINGLE_PROCESS
    process_group = ProcessGroup(dist.get_rank(), dist.get_world_size(), same_data=False)
    _wait_for_all(process_group)
    return process_group


def _wait_for_all(process_group: ProcessGroup) -> None:
    """A barrier that raises an error after a timeout, and leaves ``torch.distributed`` usable if it does."""
    store = _get_default_store()
    counter_key = f"avalanche_subspace/{process_group.rank}"
    call_number = store.add(counter_key, 1)
    arrival_keys = [f"avalanche_subspace/{rank}/{call_number}" for rank in range(process_group.size)]
    store.set(arrival_keys[process_group.rank], "")
    try:
        store.wait(arrival_keys, RENDEZVOUS_TIMEOUT)
    except RuntimeError as error:
        store.add(counter_key, -1)
        store.delete_key(arrival_keys[process_group.rank])
        raise RuntimeError(
            f"Process {process_group.rank} began to measure, and after {RENDEZVOUS_TIMEOUT.seconds} s "
            "some others had not. Every process must make this call, with its own share of the data. "
            "If they are only late, put torch.distributed.barrier() before it."
        ) from error


class _GatherOutputs(torch.autograd.Function):
    """A differentiable ``gather_rows``. Its gradient is right only once it is averaged over the processes."""

    will_be_averaged = False

    @staticmethod
    def forward(context: Any, rows: Tensor, total: int, process_group: ProcessGroup) -> Tensor:
        if rows.shape[:1] != (len(process_group.shard(range(total))),):
            raise ValueError(
                f"The model gave an output of shape {tuple(rows.shape)}, which has not one row for each "
                "sample, so processes cannot share its batches. Use one process."
            )
        context.process_group = process_group
        # Plugins change outputs in place, which autograd forbids on a view that a Function returns.
        return process_group.gather_rows(rows, total).clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if not _GatherOutputs.will_be_averaged:
            raise RuntimeError(
                "The strategy or a plugin takes a gradient of the mini-batch's outputs outside "
                "strategy.backward(), and would see only one process's samples. Use one process."
            )
        return context.process_group.shard(gradient) * context.process_group.size, None, None


class Averaging:
    """A context that averages the gradients of a backward pass over the processes.

    ``DistributedDataParallel`` wraps the loss and not the network. So it also finds weights that only a
    penalty uses, and plugins and checkpoints see the unwrapped model.
    """

    def __init__(self, process_group: ProcessGroup) -> None:
        self._process_group = process_group
        self._wrapper: Any = None
        self._parameters: Sequence[Tensor] = []

    @contextmanager
    def __call__(self, model: nn.Module, loss: Tensor) -> Iterator[Tensor]:
        """Yield the loss to call ``backward`` on."""
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if list(map(id, trainable)) != list(map(id, self._parameters)):  # A head has grown, for example.
            self._wrapper = None  # The old wrapper's hooks must be gone before the new one adds its own.
            self._parameters = trainable
            self._wrapper = DistributedDataParallel(
                _LossModule(model),
                process_group=self._process_group.group,
                init_sync=False,
                find_unused_parameters=True,
            )
        # Activation checkpointing runs BatchNorm again during the backward pass.
        with (
            replaced(_GatherOutputs, "will_be_averaged", True),
            synchronised_batch_norm(model, self._process_group),
        ):
            yield self._wrapper(loss)


class _LossModule(nn.Module):
    """Gives ``DistributedDataParallel`` a model's parameters, but no buffers, which it would overwrite."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # DistributedDataParallel recognises a sparse gradient by the layer that owns the parameter.
        self.sparse = nn.ModuleList(
            layer for layer in model.modules() if getattr(layer, "sparse", False) is True
        )
        self.weights = nn.ParameterList(model.parameters())

    def forward(self, loss: Tensor) -> Tensor:
        return loss
