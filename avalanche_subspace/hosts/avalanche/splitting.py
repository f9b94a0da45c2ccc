"""Data-parallel training of an unmodified Avalanche strategy.

Every process runs the whole strategy from the same seed, so loaders, memories, plugins and metrics see
what they would see in a single process. Only ``forward`` and ``backward`` are divided among them.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
from avalanche.core import SupervisedPlugin
from avalanche.models.utils import is_multi_task_module
from avalanche.training import supervised
from avalanche.training.plugins import FeatureDistillationPlugin, MIRPlugin
from avalanche.training.templates import SupervisedMetaLearningTemplate

from avalanche_subspace.core.isolation import derived_seed, replaced
from avalanche_subspace.core.parallel import Averaging, ProcessGroup
from avalanche_subspace.core.tensors import at_least_float32, flatten
from avalanche_subspace.hosts.avalanche.strategy import Strategy, position, process_group_of

# The strategies and plugins that cannot run in several processes, each with the reason.
_UNSPLITTABLE: list[tuple[Any, str]] = [
    (SupervisedMetaLearningTemplate, "updates the weights in inner and outer loops of its own"),
    (MIRPlugin, "takes a gradient of its own from each mini-batch"),
    (
        (supervised.FeatureReplay, FeatureDistillationPlugin),
        "reads features that the forward pass has stored",
    ),
    (supervised.StreamingLDA, "takes no gradient steps"),
    ((supervised.AR1, supervised.ExpertGateStrategy, supervised.LearningToPrompt), "has a loop of its own"),
]
# The relative distance between two processes' weights that rounding errors can explain.
_WEIGHT_TOLERANCE = 1e-3


def refuse_unsplittable(strategy: Strategy) -> None:
    """Raise a ValueError if the strategy or one of its plugins cannot run in several processes."""
    for kind, reason in _UNSPLITTABLE:
        for part in (strategy, *strategy.plugins):
            if isinstance(part, kind):
                raise ValueError(
                    f"{type(part).__name__} cannot run in several processes, because it {reason}."
                )


@contextmanager
def split(strategy: Any, process_group: ProcessGroup) -> Iterator[None]:
    """Make ``strategy`` data-parallel within this context. It must not be checkpointed there."""
    if process_group.size == 1:
        yield
        return
    original_forward = strategy.forward
    original_backward = strategy.backward
    averaging = Averaging(process_group)

    def forward_on_shard(*fields: Any) -> Any:
        with replaced(strategy, "mbatch", list(fields)):
            return original_forward(), getattr(strategy, "other_outputs", None)

    def forward() -> Any:
        model = strategy.model
        # Sharding is switched off while a plugin runs the strategy for passes of its own.
        current_group = process_group_of(strategy)
        if current_group.size == 1:
            return original_forward()
        if is_multi_task_module(model) and not process_group.can_shard_tasks(model, strategy.mb_task_id):
            return original_forward()
        outputs, other_outputs = current_group.run_sharded(model, forward_on_shard, *strategy.mbatch)
        if other_outputs:
            strategy.other_outputs = other_outputs
        return outputs

    def backward() -> None:
        with averaging(strategy.model, strategy.loss) as loss, replaced(strategy, "loss", loss):
            original_backward()

    # The passes' seeds follow the run's progress, so that a resumed run draws what an unbroken one does.
    first_pass = derived_seed(strategy.clock.train_iterations, getattr(strategy, "epochs_done", 0))
    shared_by = replace(process_group, pass_counter=count(first_pass))
    synchroniser = _ReplicaSynchroniser(process_group)
    with ExitStack() as stack:
        stack.enter_context(
            patch.multiple(strategy, create=True, forward=forward, backward=backward, shared_by=shared_by)
        )
        strategy.plugins.insert(0, synchroniser)
        stack.callback(strategy.plugins.remove, synchroniser)
        yield


class _ReplicaSynchroniser(SupervisedPlugin):
    """After each epoch, copies the first process's model to the others, and checks that they had agreed.

    Averaged gradients keep the weights identical, unless some other work differs between the processes.
    """

    def __init__(self, process_group: ProcessGroup) -> None:
        super().__init__()
        self._process_group = process_group

    def before_training(self, strategy: Strategy, **kwargs: Any) -> None:
        # A checkpoint holds the state of only the first process's CUDA generator.
        if strategy.device.type == "cuda":
            state = self._process_group.broadcast_object(torch.cuda.get_rng_state(strategy.device))
            torch.cuda.set_rng_state(state, strategy.device)

    @torch.no_grad()
    def after_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        before = at_least_float32(flatten(strategy.model.parameters()))
        self._broadcast_model(strategy)
        after = at_least_float32(flatten(strategy.model.parameters()))
        if torch.dist(before, after) > _WEIGHT_TOLERANCE * before.norm():
            what_differs = "weights"
        elif self._generators_differ():
            what_differs = "random generators"
        else:
            return
        raise RuntimeError(
            f"The processes' {what_differs} differ {position(strategy)}. "
            "The strategy, a plugin or the data depends on something besides the seed. Use one process."
        )

    def after_training(self, strategy: Strategy, **kwargs: Any) -> None:
        self.after_training_epoch(strategy)

    def _broadcast_model(self, strategy: Strategy) -> None:
        """Copy the first process's parameters and buffers, in one broadcast for each dtype and device."""
        groups = defaultdict(list)
        for tensor in (*strategy.model.parameters(), *strategy.model.buffers()):
            groups[tensor.dtype, tensor.device].append(tensor)
        for tensors in groups.values():
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).to(strategy.device)
            pieces = self._process_group.broadcast(flat).split([tensor.numel() for tensor in tensors])
            for tensor, values in zip(tensors, pieces, strict=True):
                tensor.copy_(values.view(tensor.shape))

    def _generators_differ(self) -> bool:
        states = self._process_group.all_gather_object(torch.get_rng_state().numpy().tobytes())
        return len(set(states)) > 1
