"""Stop forgetting with one line and no settings."""

from dataclasses import asdict
from typing import Any

from avalanche_subspace.core.checks import check_counts, check_range
from avalanche_subspace.core.weights import Patterns
from avalanche_subspace.curvature.factors import RANK
from avalanche_subspace.hosts.avalanche.faults import request_final_evaluation, run_before_consumers
from avalanche_subspace.hosts.avalanche.objective import StrategyObjective
from avalanche_subspace.hosts.avalanche.strategy import Strategy
from avalanche_subspace.methods.consolidation import Consolidation
from avalanche_subspace.plugins.filtering import FilteringPlugin


class ConsolidationPlugin(FilteringPlugin):
    """Learn experience after experience without forgetting, with no stored sample and nothing to tune.

    This is ``Consolidation`` for an Avalanche strategy, with the same settings. It consolidates each
    experience when that ends, and logs the outcome as ``Consolidation/loss_before``, ``loss`` and
    ``old_change``.

    Examples:
        >>> strategy = Naive(model=model, optimizer=optimizer, plugins=[ConsolidationPlugin()], **options)
        >>> metrics = strategy.train(benchmark.train_stream)
        >>> metrics["Consolidation/loss"] < metrics["Consolidation/loss_before"]
        True
    """

    MEASURES = True
    _METHOD = Consolidation

    def __init__(
        self,
        *,
        strength: float = 1.0,
        samples: int = 2000,
        parameters: Patterns = None,
        rank: int | None = RANK,
    ) -> None:
        super().__init__(samples, parameters, freeze_statistics=True)
        check_range(0, 1e9, strength=strength)
        check_counts(rank=1 if rank is None else rank)
        self.strength = strength
        self.rank = rank

    def before_training(self, strategy: Strategy, **kwargs: Any) -> None:
        super().before_training(strategy)
        run_before_consumers(strategy, self, FilteringPlugin)

    def _end_task(self, method: Any, task: StrategyObjective, strategy: Strategy) -> dict[str, float]:
        outcome = method.consolidate_task(task, strategy.clock.train_exp_counter)
        request_final_evaluation(strategy)
        return {
            f"Consolidation/{name}": value for name, value in asdict(outcome).items() if value is not None
        }
