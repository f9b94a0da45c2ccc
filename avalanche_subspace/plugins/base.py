"""What all our plugins share: they refuse what they cannot serve, and never do nothing in silence."""

import weakref
from collections.abc import Hashable, Sized
from typing import Any, ClassVar

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor, nn

from avalanche_subspace.core.state import Arguments, PlainState
from avalanche_subspace.core.tensors import at_least_float32
from avalanche_subspace.core.weights import are_initialised
from avalanche_subspace.hosts.avalanche.objective import StrategyObjective
from avalanche_subspace.hosts.avalanche.strategy import Strategy
from avalanche_subspace.hosts.avalanche.support import Need, refuse_unsupported


class Adapter(PlainState, SupervisedPlugin):
    """A subclass that overrides one of these hooks calls it too."""

    _NEEDS: ClassVar[tuple[Need, ...]] = ()
    MEASURES: ClassVar[bool] = False

    def __init__(self) -> None:
        super().__init__()
        self.measured: dict[Hashable, Any] = {}
        self._checked = False
        self._awaiting_step = False
        # The strategy and the model of the latest training, and a fingerprint of the weights after it.
        self._served: tuple[weakref.ref[Any], weakref.ref[Any], Tensor] | None = None

    def before_training(self, strategy: Strategy, **kwargs: Any) -> None:
        refuse_unsupported(strategy, self, self._NEEDS)
        if self._has_new_model(strategy):
            self._meet_new_model()
            self._checked = False
        if not self._checked:
            self._check(strategy)
            self._checked = True

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        self._awaiting_step = Need.STEPS in self._NEEDS
        self.measured.clear()

    def before_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        # A plugin may have stopped the training before its first step.
        self._awaiting_step &= not strategy._stop_training

    def after_update(self, strategy: Strategy, **kwargs: Any) -> None:
        self._awaiting_step = False

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        loader = strategy.dataloader
        if self._awaiting_step and strategy.train_epochs and (not isinstance(loader, Sized) or len(loader)):
            raise RuntimeError(
                f"{type(strategy).__name__} trained an experience without calling its plugins' before_update "
                f"and after_update, so {type(self).__name__} did nothing. Call self._before_update() and "
                "self._after_update() around each step of the optimiser."
            )

    def after_training(self, strategy: Strategy, **kwargs: Any) -> None:
        self.measured.clear()
        self._served = weakref.ref(strategy), weakref.ref(strategy.model), _fingerprint(strategy.model)

    def _check(self, strategy: Strategy) -> None:
        """Refuse, before the first training, what would fail later."""

    def _meet_new_model(self) -> None:
        raise ValueError(
            f"This {type(self).__name__} has served another strategy, and what it keeps belongs to that "
            "strategy's model. Make a new plugin for each model."
        )

    def _has_new_model(self, strategy: Strategy) -> bool:
        if self._served is None:
            return False
        served, model, fingerprint = self._served
        same = served() is strategy or model() is strategy.model
        return not (same or torch.equal(fingerprint, _fingerprint(strategy.model)))


def objective_of(strategy: Strategy, train_arguments: Arguments) -> StrategyObjective:
    """Plugins that measure the old tasks' curvature find one another's measurements in it."""
    objective = StrategyObjective(strategy, train_arguments)
    sharing = [plugin for plugin in strategy.plugins if isinstance(plugin, Adapter) and plugin.MEASURES]
    if len(sharing) > 1:
        objective.measured = sharing[0].measured
    return objective


def _fingerprint(model: nn.Module) -> Tensor:
    sums = [
        at_least_float32(parameter.detach()).sum()
        for parameter in model.parameters()
        if are_initialised([parameter])
    ]
    return torch.stack([total.to(sums[0]) for total in sums]).cpu() if sums else torch.zeros(0)
