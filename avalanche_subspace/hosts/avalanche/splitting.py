"""One Avalanche strategy in several processes.

Every process runs the whole strategy from the same seed, so loaders, memories, plugins and metrics see
what they would see in one. Only ``forward`` and ``backward`` are shared out.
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

# For a strategy or one of its plugins, why its work cannot be shared.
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
# What rounding can explain between two processes' weights, relative to their norm.
_ROUNDING = 1e-3


def refuse_unsplittable(strategy: Strategy) -> None:
    for kind, reason in _UNSPLITTABLE:
        for part in (strategy, *strategy.plugins):
            if isinstance(part, kind):
                raise ValueError(
                    f"{type(part).__name__} cannot run in several processes, because it {reason}."
                )


@contextmanager
def split(strategy: Any, process_group: ProcessGroup) -> Iterator[None]:
    """Inside, the team shares the strategy's passes. No checkpoint may be saved there."""
    if process_group.size == 1:
        yield
        return
    whole_forward, whole_backward, averaging = strategy.forward, strategy.backward, Averaging(process_group)

    def on_rows(*fields: Any) -> Any:
        with replaced(strategy, "mbatch", list(fields)):
            return whole_forward(), getattr(strategy, "other_outputs", None)

    def forward() -> Any:
        sharing, model = process_group_of(strategy), strategy.model
        if sharing.size == 1 or (
            is_multi_task_module(model) and not process_group.can_share(model, strategy.mb_task_id)
        ):
            return whole_forward()
        outputs, others = sharing.run_sharded(model, on_rows, *strategy.mbatch)
        if others:
            strategy.other_outputs = others
        return outputs

    def backward() -> None:
        with averaging(strategy.model, strategy.loss) as loss, replaced(strategy, "loss", loss):
            whole_backward()

    # From where the run is, so that a resumed one draws what an unbroken one does.
    first_draw = derived_seed(strategy.clock.train_iterations, getattr(strategy, "epochs_done", 0))
    with ExitStack() as stack:
        shared_by = replace(process_group, draws=count(first_draw))
        stack.enter_context(
            patch.multiple(strategy, create=True, forward=forward, backward=backward, shared_by=shared_by)
        )
        strategy.plugins.insert(0, agreement := _Agreement(process_group))
        stack.callback(strategy.plugins.remove, agreement)
        yield


class _Agreement(SupervisedPlugin):
    """Averaged gradients keep the weights identical, unless other work differs between the processes."""

    def __init__(self, process_group: ProcessGroup) -> None:
        super().__init__()
        self._process_group = process_group

    def before_training(self, strategy: Strategy, **kwargs: Any) -> None:
        if (device := strategy.device).type == "cuda":  # A checkpoint has the first process's generator.
            torch.cuda.set_rng_state(
                self._process_group.broadcast_object(torch.cuda.get_rng_state(device)), device
            )

    @torch.no_grad()
    def after_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        model = strategy.model
        own = at_least_float32(flatten(model.parameters()))
        kinds = defaultdict(list)
        for tensor in (*model.parameters(), *model.buffers()):
            kinds[tensor.dtype, tensor.device].append(tensor)
        for tensors in kinds.values():
            first = self._process_group.broadcast(
                torch.cat([t.reshape(-1) for t in tensors]).to(strategy.device)
            )
            for tensor, values in zip(tensors, first.split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(values.view(tensor.shape))
        differ = torch.dist(own, at_least_float32(flatten(model.parameters()))) > _ROUNDING * own.norm()
        if (
            differ
            or len(set(self._process_group.all_gather_object(torch.get_rng_state().numpy().tobytes()))) > 1
        ):
            raise RuntimeError(
                f"The processes' {'weights' if differ else 'random generators'} differ {position(strategy)}. "
                "The strategy, a plugin or the data depends on something besides the seed. Use one process."
            )

    def after_training(self, strategy: Strategy, **kwargs: Any) -> None:
        self.after_training_epoch(strategy)
