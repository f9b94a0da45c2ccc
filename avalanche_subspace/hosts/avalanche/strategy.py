"""The interface of an Avalanche strategy, and helpers that run one without disturbing its training."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from avalanche.benchmarks.scenarios.online import OnlineCLExperience
from avalanche.evaluation.metric_results import MetricValue
from avalanche.models import SCRModel, TrainEvalModel
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.plugins.clock import Clock
from avalanche.training.supervised import SCR, FeatureReplay
from torch import Tensor, nn

from avalanche_subspace.core import isolation
from avalanche_subspace.core.parallel import SINGLE_PROCESS, ProcessGroup


class Strategy(Protocol):
    """The part of Avalanche's ``SupervisedTemplate`` that this package relies on."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    device: torch.device
    plugins: list[Any]
    evaluator: EvaluationPlugin
    clock: Clock
    train_mb_size: int
    train_epochs: int
    is_training: bool
    # Avalanche's experiences, data sets, loaders and batches have no common type.
    experience: Any
    adapted_dataset: Any
    dataloader: Any
    mbatch: Any
    mb_output: Any
    loss: Tensor
    _criterion: Any
    _stop_training: bool

    @property
    def mb_y(self) -> Any: ...
    def forward(self) -> Any: ...
    def criterion(self) -> Tensor: ...
    def train(self, experiences: Any, **kwargs: Any) -> Any: ...
    def eval(self, experiences: Any, **kwargs: Any) -> Any: ...
    def _unpack_minibatch(self) -> None: ...
    def _train_cleanup(self) -> None: ...


def process_group_of(strategy: Any) -> ProcessGroup:
    """The process group that shares the strategy's forward and backward passes."""
    return getattr(strategy, "shared_by", SINGLE_PROCESS)


def measuring(model: nn.Module) -> AbstractContextManager[None]:
    """Switch off dropout and freeze running statistics, while the model keeps using its training head.

    In evaluation mode, some of Avalanche's models would switch to a nearest-mean classifier.
    """
    return isolation.measuring(model, keep_training=(TrainEvalModel, SCRModel))


@contextmanager
def borrowed(strategy: Strategy, batch: Any) -> Iterator[None]:
    """Make ``batch`` the strategy's current mini-batch, and restore the strategy's attributes on exit.

    Inside, the strategy runs in this process alone, without its process group.
    """
    before = dict(vars(strategy))
    try:
        strategy.mbatch = list(batch) if isinstance(batch, Sequence) else batch
        vars(strategy).pop("shared_by", None)
        strategy._unpack_minibatch()
        if not type(strategy._criterion).__module__.startswith("torch."):
            strategy._criterion = _copy_criterion(strategy._criterion)
        if isinstance(strategy, FeatureReplay):
            strategy.replay_loader = None  # Its criterion would draw from this.
        yield
    finally:
        vars(strategy).clear()
        vars(strategy).update(before)


def _copy_criterion(criterion: Any) -> Any:
    """Copy a criterion and its containers, because some of Avalanche's losses record the classes they see."""
    copied = copy.copy(criterion)
    if copied is not criterion:  # A plain function is its own copy.
        attributes = getattr(copied, "__dict__", {})
        for name, value in attributes.items():
            if isinstance(value, set | list | dict):
                attributes[name] = copy.copy(value)
    return copied


def run_forward(strategy: Strategy) -> Any:
    """The outputs on the current mini-batch, as the strategy's criterion takes them."""
    if not isinstance(strategy, SCR):
        return strategy.forward()
    # SCR adds a second view of each sample in its hooks, around ``forward``.
    first = strategy.forward()
    strategy.mbatch[0] = strategy.augmentations(strategy.mbatch[0])
    return torch.stack([first, strategy.forward()], dim=1)


def is_online(strategy: Strategy) -> bool:
    """Whether the experience is one small piece of a stream, usually a single mini-batch."""
    return isinstance(strategy.experience, OnlineCLExperience)


def publish(strategy: Strategy, origin: Any, values: Mapping[str, Any], step: int) -> None:
    """Send named values to the strategy's loggers."""
    for name, value in values.items():
        strategy.evaluator.publish_metric_value(MetricValue(origin, name, value, step))


def position(strategy: Strategy) -> str:
    """Describe the current step and experience, for error messages."""
    clock = strategy.clock
    return f"at step {clock.train_exp_iterations} of experience {clock.train_exp_counter}"


@contextmanager
def naming_the_step(strategy: Strategy) -> Iterator[None]:
    """Add the current step and a remedy to the message of a ``FloatingPointError``."""
    try:
        yield
    except FloatingPointError as error:
        raise FloatingPointError(f"{error} {position(strategy)}. Try a lower learning rate.") from error
