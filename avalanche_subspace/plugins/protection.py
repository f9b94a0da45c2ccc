"""Keep later experiences out of the directions in which earlier ones are sharp."""

from typing import Any

from avalanche_subspace.core.adapters import lora_adapters
from avalanche_subspace.curvature.task_sum import TaskSum
from avalanche_subspace.hosts.avalanche.faults import has_plugin
from avalanche_subspace.hosts.avalanche.objective import StrategyObjective
from avalanche_subspace.hosts.avalanche.strategy import Strategy
from avalanche_subspace.methods.protection import Protection
from avalanche_subspace.plugins.curvature_path import CurvaturePathPlugin
from avalanche_subspace.plugins.protective import ProtectivePlugin


class SubspaceProtectionPlugin(ProtectivePlugin[Protection]):
    """Correct each step with the earlier experiences' curvature.

    This is ``Protection`` for an Avalanche strategy, with the same settings and ``treatment``. It remembers
    each experience when that ends, and logs ``Protection/free_share`` and ``Protection_free_share/<layer>``.

    Beside a ``CurvaturePathPlugin``, its default proximal step is as weak as that of ``Consolidation``. If
    the two are neighbours in the list and have the same settings, they measure each experience only once.

    Examples:
        >>> plugin = SubspaceProtectionPlugin()
        >>> strategy = Naive(model=model, optimizer=optimizer, plugins=[plugin], **options)
        >>> metrics = strategy.train(benchmark.train_stream)
        >>> metrics["Protection/free_share"] < 1
        True
    """

    METHOD = Protection

    def before_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        self.method_for(strategy.model).expect_merge(has_plugin(strategy, CurvaturePathPlugin))
        super().before_training_epoch(strategy, **kwargs)

    def _end_task(self, strategy: Strategy, task: StrategyObjective) -> dict[str, float]:
        method = self.method_for(strategy.model)
        method.check_and_add(task, strategy.clock.train_exp_counter, self._measured_by_neighbour(strategy))
        return method.free_share_figures()

    def _measured_by_neighbour(self, strategy: Strategy) -> TaskSum | None:
        """This experience's curvature, if the plugin before this one has just measured the same."""
        before = strategy.plugins[: strategy.plugins.index(self)]
        may_move_weights = [plugin for plugin in before if not getattr(plugin, "READ_ONLY", False)]
        if not (may_move_weights and isinstance(may_move_weights[-1], CurvaturePathPlugin)):
            return None
        merge = may_move_weights[-1].method_for(strategy.model)
        protection = self.method_for(strategy.model)
        shared = ("curvature", "samples", "parameters", "rank", "outputs")
        has_same_settings = all(
            getattr(merge.config, key) == getattr(protection.config, key) for key in shared
        )
        has_same_history = merge.tasks == protection.tasks + 1
        # The merge measures a LoRA's two matrices, and the protection the layer that they adapt.
        has_adapters = any(lora_adapters(merge.weights))
        return merge.latest if has_same_settings and has_same_history and not has_adapters else None
