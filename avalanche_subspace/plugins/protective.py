"""What the plugins of ``Consolidation``, ``Protection`` and ``GPM`` add to the common adapter."""

from typing import Any, TypeVar

from avalanche.training.plugins import CWRStarPlugin
from torch import nn

from avalanche_subspace.core.data.loaders import Data, Forward
from avalanche_subspace.curvature.curvature import Curvature
from avalanche_subspace.hosts.avalanche.faults import has_plugin, run_before_readers
from avalanche_subspace.hosts.avalanche.objective import StrategyObjective
from avalanche_subspace.hosts.avalanche.strategy import Strategy
from avalanche_subspace.hosts.avalanche.support import Need
from avalanche_subspace.methods.protective import ProtectiveMethod
from avalanche_subspace.plugins.method import MethodPlugin

ProtectiveMethodType = TypeVar("ProtectiveMethodType", bound=ProtectiveMethod[Any])


class ProtectivePlugin(MethodPlugin[ProtectiveMethodType]):
    """Runs a ``ProtectiveMethod``, and offers that method's own calls."""

    NEEDS = (Need.STEPS, Need.SEVERAL_EXPERIENCES, Need.ONE_MODEL, Need.MOVABLE_WEIGHTS)
    MEASURES_CURVATURE = True

    @property
    def treatment(self) -> dict[str, str]:
        return self._save().get("treatment", {})

    def remember(
        self, model: nn.Module, batches: Data | Curvature, *, forward: Forward | None = None
    ) -> None:
        """Protect what a pretrained model does on this data, from the first experience on.

        Args:
            model: the model that the strategy will train.
            batches: any iterable of batches, such as a ``DataLoader``, or a ``Curvature`` of the model.
            forward: ``forward(model, batch)`` gives the outputs. By default the model gets the batch's
                first element. A model with task heads needs it, for example to run its backbone alone.
        """
        self.method_for(model).remember(batches, forward=forward)

    def accept_weights(self) -> None:
        """Say that you have moved the weights on purpose, outside the optimiser's steps."""
        if self._method:
            self._method.accept_weights()

    def before_training(self, strategy: Strategy, **kwargs: Any) -> None:
        super().before_training(strategy)
        run_before_readers(strategy, self)

    def before_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        super().before_training_epoch(strategy)
        method = self.method_for(strategy.model)
        # A strategy that adds shared weights, as AANet does, has a memory to measure them on.
        if hasattr(strategy, "replay_memory") and (names := method.unprotected_parameters()):
            method.add_parameters(StrategyObjective(strategy, kwargs, strategy.replay_memory()), names)
        self._accept_head_reset(strategy)

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        self._accept_head_reset(strategy)
        self._check_stepped(strategy)
        self.method_for(strategy.model).check_unmoved()
        super().after_training_exp(strategy, **kwargs)

    def _accept_head_reset(self, strategy: Strategy) -> None:
        if has_plugin(strategy, CWRStarPlugin):  # It resets and consolidates the head.
            self.accept_weights()
