"""The weights with which a task began, to which it goes back if its training diverges."""

import math
from collections.abc import Container
from typing import NamedTuple

from torch import Tensor, nn

from avalanche_subspace.core.data.loaders import LoaderObjective
from avalanche_subspace.core.data.losses import loss_terms, mean_loss
from avalanche_subspace.core.data.objective import Objective
from avalanche_subspace.core.endpoints import Endpoints
from avalanche_subspace.core.state import StateDict
from avalanche_subspace.core.weights import Weights, child_name
from avalanche_subspace.curvature.curvature import Curvature

# Enough samples to compare two losses, at a small share of the cost of measuring the curvature.
_LOSS_SAMPLES = 256
# A task has diverged if its loss ends above so many times the highest initial loss so far.
_DIVERGENCE_FACTOR = 10


class Losses(NamedTuple):
    """The loss on the same samples of a task, before and after its steps."""

    before: float
    after: float

    def keeps_progress(self, loss: float, share: float) -> bool:
        """Whether ``loss`` has this share of the fall from before to after, if there was one."""
        return self.after >= self.before or self.before - loss >= share * (self.before - self.after)


class TaskStart:
    """Counts a task's steps, and copies the tensors that train before the first of them.

    Attributes:
        steps: the steps since the last task ended.
        tensors: the copies, by name.
        highest_loss: the highest loss with which any task has begun.
    """

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.steps = 0
        self.tensors: dict[str, Tensor] = {}
        self.highest_loss = 0.0
        self._trainable_count = 0

    def before_step(self, copied_elsewhere: Container[str]) -> None:
        trainable_count = sum(parameter.requires_grad for parameter in self._weights.model.parameters())
        if not self.steps or trainable_count > self._trainable_count:  # A layer may be unfrozen at any step.
            live = self._weights.trainable() | ({} if self.steps else self._running_statistics())
            self.tensors = self.tensors | {
                name: tensor.detach().clone()
                for name, tensor in live.items()
                if name not in self.tensors
                and name not in copied_elsewhere
                and not nn.parameter.is_lazy(tensor)
            }
        self._trainable_count = trainable_count
        self.steps += 1

    def reset(self) -> None:
        self.steps = 0
        self.tensors = {}

    def describe_divergence(self, endpoints: Endpoints, losses: Losses | None) -> str:
        """What shows that the task has diverged, or an empty text if it has not."""
        if not all(parameter.isfinite().all() for parameter in endpoints.parameters.values()):
            return "its weights are not finite"
        if losses is None:
            return ""
        self.highest_loss = max(self.highest_loss, abs(losses.before))
        is_sound = losses.after <= _DIVERGENCE_FACTOR * self.highest_loss
        return "" if is_sound else f"its loss went from {losses.before:.3g} to {losses.after:.3g}"

    def save(self) -> StateDict:
        """The keys belong to the stored format."""
        return {"steps": self.steps, "tensors": dict(self.tensors), "highest_loss": self.highest_loss}

    def restore(self, state: StateDict) -> None:
        self.steps = state.get("steps", 0)
        self.tensors = dict(state.get("tensors", {}))
        self.highest_loss = state.get("highest_loss", 0.0)

    def _running_statistics(self) -> dict[str, Tensor]:
        return {
            child_name(name, key): buffer
            for name, module in self._weights.modules().items()
            for key, buffer in module.named_buffers(recurse=False)
            if key.startswith("running_")
        }


def losses_at(endpoints: Endpoints, task: Objective | Curvature, seed: int) -> Losses | None:
    """The losses at the start and at the live weights, or None if they are not known."""
    with endpoints.substituted({name: endpoints.start[name] for name in endpoints.changed}):
        before = sampled_loss(task, seed)
    after = sampled_loss(task, seed)
    return None if before is None or after is None or not math.isfinite(before) else Losses(before, after)


def sampled_loss(task: Objective | Curvature, seed: int) -> float | None:
    """The loss on some of a task's samples, which ``seed`` draws, or None if the loss is not known."""
    if isinstance(task, Curvature) or (isinstance(task, LoaderObjective) and not task.knows_loss()):
        return None
    return mean_loss(task, loss_terms(task, _LOSS_SAMPLES, seed))
