"""Keep each weight change inside, or out of, the Hessian's top subspace."""

from typing import Any

from avalanche_subspace.core.isolation import derived_seed
from avalanche_subspace.curvature import Subspace
from avalanche_subspace.curvature.hessian.sampling import load_basis
from avalanche_subspace.hosts.avalanche.objective import StrategyObjective
from avalanche_subspace.hosts.avalanche.strategy import Strategy
from avalanche_subspace.hosts.avalanche.support import Need
from avalanche_subspace.methods.projection import SubspaceProjection
from avalanche_subspace.plugins.base import Plugin
from avalanche_subspace.plugins.method import MethodPlugin


class SubspaceProjectionPlugin(MethodPlugin[SubspaceProjection]):
    """From the second experience on, project every step with the current experience's Hessian.

    This is ``SubspaceProjection`` for an Avalanche strategy, with the same settings and ``basis``. The loss
    is the strategy's ``criterion()``, without plugins' penalties, and the data is its ``adapted_dataset``.

    Examples:
        >>> plugin = SubspaceProjectionPlugin("bulk", k=2)
        >>> strategy = Naive(model=model, optimizer=optimizer, plugins=[plugin], **options)
        >>> metrics = strategy.train(benchmark.train_stream)
        >>> len(plugin.basis.values)
        2
    """

    METHOD = SubspaceProjection
    NEEDS = (Need.STEPS, Need.SEVERAL_EXPERIENCES, Need.MOVABLE_WEIGHTS)
    parameters: list[str] | None

    @property
    def basis(self) -> Subspace | None:
        return load_basis(self._state.get("basis")) if self._method is None else self._method.basis

    def after_backward(self, strategy: Strategy, **kwargs: Any) -> None:
        experience = strategy.clock.train_exp_counter
        if experience == 0:
            return
        method = self.method_for(strategy.model)
        if not method.has_data:  # This is the experience's first step, or the first since it was resumed.
            method.follow_objective(
                StrategyObjective(strategy, kwargs), derived_seed("projection", experience)
            )
        super().after_backward(strategy)

    def before_update(self, strategy: Strategy, **kwargs: Any) -> None:
        if self.method_for(strategy.model).has_data:
            super().before_update(strategy)

    def after_update(self, strategy: Strategy, **kwargs: Any) -> None:
        if self.method_for(strategy.model).has_data:
            super().after_update(strategy)
        elif strategy.clock.train_exp_counter == 0:  # The step was made, and was not meant to be projected.
            Plugin.after_update(self, strategy)

    def _on_other_model(self) -> None:
        self._load({})
