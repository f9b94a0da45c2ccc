"""Keep later experiences out of the directions in which earlier ones are sharp."""

from typing import Any, Literal

from avalanche_subspace.core.weights import Patterns
from avalanche_subspace.curvature.factors import RANK
from avalanche_subspace.hosts.avalanche.strategy import Strategy
from avalanche_subspace.methods.protection import Protection, check_settings
from avalanche_subspace.plugins.filtering import FilteringPlugin


class SubspaceProtectionPlugin(FilteringPlugin):
    """Keep the curvature of past experiences, and take it out of each weight change.

    This is ``Protection`` for an Avalanche strategy, with the same settings and ``treatment``. It remembers
    each experience when that ends, and logs ``Protection/free_share`` and ``Protection_free_share/<layer>``.
    Beside a ``CurvaturePathPlugin``, its default pull is as weak as that of ``Consolidation``.

    Examples:
        >>> plugin = SubspaceProtectionPlugin()
        >>> strategy = Naive(model=model, optimizer=optimizer, plugins=[plugin], **options)
        >>> metrics = strategy.train(benchmark.train_stream)
        >>> metrics["Protection/free_share"] < 1
        True
    """

    MEASURES = True
    _METHOD = Protection

    def __init__(
        self,
        *,
        strength: float | None = None,
        projection: Literal["soft", "hard"] = "soft",
        curvature: Literal["kronecker", "hessian"] = "kronecker",
        k: int = 50,
        samples: int = 2000,
        parameters: Patterns = None,
        freeze_statistics: bool = True,
        fast_kernels: bool = True,
        rank: int | None = RANK,
    ) -> None:
        super().__init__(samples, parameters, freeze_statistics)
        check_settings(strength, projection, curvature, k, rank, fast_kernels)
        self.strength = strength
        self.projection = projection
        self.curvature = curvature
        self.k = k
        self.fast_kernels = fast_kernels
        self.rank = rank

    def before_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        method: Any = self._bound(strategy.model)
        method.is_followed_by_path = any(getattr(plugin, "STEPS_BACK", False) for plugin in strategy.plugins)
        super().before_training_epoch(strategy, **kwargs)
