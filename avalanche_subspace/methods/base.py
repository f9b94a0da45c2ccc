"""The interface between a method and the hosts that run it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor, nn

from avalanche_subspace.core.checks import check_counts
from avalanche_subspace.core.data.objective import Objective
from avalanche_subspace.core.state import StateDict, check_header, with_header
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.hosts.pytorch import Handle, OptimizerHost


@dataclass(frozen=True, kw_only=True)
class MethodConfig:
    """The settings that every method has. Each method's docstring describes them."""

    samples: int
    parameters: list[str] | None

    def __post_init__(self) -> None:
        check_counts(samples=self.samples)


ConfigType = TypeVar("ConfigType", bound=MethodConfig)


class Method(ABC, Generic[ConfigType]):
    """A continual-learning method: a frozen config, hooks around the steps and the tasks, and a state.

    A host calls the hooks in this order, and each does nothing unless a method overrides it.

        begin_task
            after_backward, before_step, (the optimiser's step), after_step
        end_task

    ``MethodPlugin`` is the host for Avalanche, and calls them all. ``attach`` is the host for a plain loop.
    It sees only the optimiser, so it calls the hooks of the middle line, and the user marks the tasks through
    the method's own calls, such as ``consolidate``.
    """

    NAME: ClassVar[str]

    def __init__(self, model: nn.Module | Weights, config: ConfigType) -> None:
        self.weights = Weights.of(model)
        self.weights.check_unsharded()
        self.config = config
        self._host = OptimizerHost(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if "config" in vars(self) and name in vars(self.config):
            raise AttributeError(
                f"{name} is fixed when a {self.NAME} is made. Make a new one, and load this one's "
                "state_dict()."
            )
        super().__setattr__(name, value)

    def attach(self, optimizer: Any) -> Handle:
        """Act on each later ``optimizer.step()``, until the handle's ``remove()``.

        Wrappers such as Lookahead and Accelerate's are welcome, and each update is treated once.
        """
        return self._host.attach(optimizer)

    def state_dict(self) -> StateDict:
        """The method's state as plain data. ``torch.load(weights_only=True)`` opens it."""
        return with_header(self.NAME, self.save())

    def load_state_dict(self, state: StateDict) -> None:
        """Replace the method's state. The settings stay those that this object was given."""
        check_header(self.NAME, self, state)
        self.restore(state)

    @abstractmethod
    def save(self) -> StateDict:
        """The state, without the header that ``state_dict`` adds."""

    @abstractmethod
    def restore(self, state: StateDict) -> None:
        """The inverse of ``save``."""

    def check(self) -> None:
        """Refuse, before any training, what would fail later."""

    def begin_task(self, task: Objective, index: int) -> None:
        """Called with a task's data once the model has its shape for it, before the first step."""

    def after_backward(self) -> None:
        """Called when the gradients are ready, before any method changes them."""

    def before_step(self, optimizer: Any) -> None:
        """Called just before the optimiser's step."""

    def after_step(self, optimizer: Any) -> None:
        """Called just after the optimiser's step."""

    def undo_step(self) -> None:
        """Put the weights back to where ``before_step`` found them, after a step that has failed."""

    def end_task(self, task: Objective, index: int) -> dict[str, float]:
        """Called with the data of a task that has been trained. Returns the figures to log, by tag."""
        return {}

    def after_detach(self) -> None:
        """Called when the last optimiser is detached, after which the user may train freely."""

    def corrected_parameters(self) -> dict[str, Tensor]:
        """The parameters whose steps the method corrects."""
        return {}

    def frozen_statistics(self) -> list[nn.Module]:
        """The layers whose running statistics must not change. The host freezes them."""
        return []
