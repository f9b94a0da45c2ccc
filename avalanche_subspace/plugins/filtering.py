"""The hooks that SubspaceProtectionPlugin and GPMPlugin share."""

from typing import Any, ClassVar

from avalanche.training.plugins import CWRStarPlugin
from torch import nn

from avalanche_subspace.core.checks import check_counts
from avalanche_subspace.core.data.loaders import Data, Forward
from avalanche_subspace.core.state import StateDict
from avalanche_subspace.core.weights import Patterns, as_patterns
from avalanche_subspace.curvature.curvature import Curvature
from avalanche_subspace.hosts.avalanche.faults import has_plugin
from avalanche_subspace.hosts.avalanche.objective import StrategyObjective
from avalanche_subspace.hosts.avalanche.strategy import Strategy, naming_the_step, publish
from avalanche_subspace.hosts.avalanche.support import Need
from avalanche_subspace.hosts.avalanche.weights import AvalancheWeights
from avalanche_subspace.methods.filtering import FilteringMethod
from avalanche_subspace.methods.optimizers import refuse_second_weights
from avalanche_subspace.plugins.base import Adapter, objective_of


class FilteringPlugin(Adapter):
    """Runs a ``_METHOD`` with the plugin's settings: it remembers each experience, and filters each step."""

    _METHOD: ClassVar[Any]
    _NEEDS = (Need.STEPS, Need.SEVERAL_EXPERIENCES, Need.ONE_MODEL, Need.FREE_WEIGHTS)

    def __init__(self, samples: int, parameters: Patterns, freeze_statistics: bool) -> None:
        super().__init__()
        check_counts(samples=samples)
        self.samples = samples
        self.parameters = as_patterns(parameters)
        self.freeze_statistics = freeze_statistics
        self.treatment: dict[str, str] = {}
        self._state: StateDict = {}
        self._method: FilteringMethod | None = None
        self._frozen: list[nn.Module] = []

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
        method = self._bound(model)
        method.remember(batches, forward=forward)
        self._keep(method)

    def accept_weights(self) -> None:
        """Say that you have moved the weights on purpose, outside the optimiser's steps."""
        if self._method:
            self._method.accept_weights()

    def before_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        super().before_training_epoch(strategy)
        method, memory = self._bound(strategy.model), getattr(strategy, "replay_memory", None)
        if memory and (names := method.unaccounted()):  # AANet's second branch, for example.
            method.remember_parameters(StrategyObjective(strategy, kwargs, memory()), names)
            self._keep(method)
        self._allow_the_strategys_moves(strategy)

    def before_training_iteration(self, strategy: Strategy, **kwargs: Any) -> None:
        self._frozen = [norm.eval() for norm in self._bound(strategy.model).held_norms() if norm.training]

    def before_update(self, strategy: Strategy, **kwargs: Any) -> None:
        self._bound(strategy.model).before_step(strategy.optimizer)

    def after_update(self, strategy: Strategy, **kwargs: Any) -> None:
        super().after_update(strategy)
        self._bound(strategy.model).after_step(strategy.optimizer)

    def after_training_iteration(self, strategy: Strategy, **kwargs: Any) -> None:
        while self._frozen:
            self._frozen.pop().train()

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        super().after_training_exp(strategy)
        self._allow_the_strategys_moves(strategy)
        self._bound(strategy.model).check_unmoved()
        self._keep(self._bound(strategy.model))
        self._method = None  # Made anew, so that a setting that was changed meanwhile counts.
        method, experience = self._bound(strategy.model), strategy.clock.train_exp_counter
        with naming_the_step(strategy):
            values = self._end_task(method, objective_of(strategy, kwargs), strategy)
        self._keep(method)
        publish(strategy, self, values, experience)

    def _end_task(self, method: Any, task: StrategyObjective, strategy: Strategy) -> dict[str, float]:
        """Returns what to log."""
        method.remember_task(task, strategy.clock.train_exp_counter)
        filters, tag = method.current_filters(), method.NAME
        values = {f"{tag}_free_share/{name or 'model'}": each.free_share for name, each in filters.items()}
        return values | {f"{tag}/free_share": method.free_share}

    def _allow_the_strategys_moves(self, strategy: Strategy) -> None:
        if has_plugin(strategy, CWRStarPlugin):  # It resets and consolidates the head.
            self.accept_weights()

    def _check(self, strategy: Strategy) -> None:
        refuse_second_weights(strategy.optimizer, type(self).__name__)
        if not self._state.get("kept"):
            self._bound(strategy.model).check()

    def _bound(self, model: nn.Module) -> FilteringMethod:
        if self._method is None or self._method.weights.model is not model:
            settings = self._settings()
            self._method = self._METHOD(AvalancheWeights(model), **settings)
            if self._state:
                self._method.restore(self._state)
        return self._method

    def _keep(self, method: FilteringMethod) -> None:
        self._load(
            {key: value for key, value in method.state_dict().items() if key not in ("version", "method")}
        )

    def _save(self) -> StateDict:
        if self._method:  # Within an experience, it knows where that began.
            self._keep(self._method)
        return self._state

    def _load(self, data: StateDict) -> None:
        self._state, self.treatment = data, data.get("treatment", {})
