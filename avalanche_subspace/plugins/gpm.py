"""Saha, Garg and Roy, "Gradient Projection Memory for Continual Learning" (ICLR 2021)."""

from collections.abc import Sequence

from avalanche_subspace.core.weights import Patterns
from avalanche_subspace.methods.gpm import GPM, as_thresholds
from avalanche_subspace.plugins.filtering import FilteringPlugin


class GPMPlugin(FilteringPlugin):
    """Keep a basis of each layer's past inputs, and change no layer's response to it.

    This is ``GPM`` for an Avalanche strategy, with the same settings and ``treatment``. It remembers each
    experience when that ends, and logs ``GPM/free_share`` and ``GPM_free_share/<layer>``.

    Examples:
        >>> plugin = GPMPlugin(threshold=0.97)
        >>> strategy = Naive(model=model, optimizer=optimizer, plugins=[plugin], **options)
        >>> metrics = strategy.train(benchmark.train_stream)
        >>> plugin.treatment["0.weight"]
        'inputs'
    """

    _METHOD = GPM

    def __init__(
        self,
        *,
        threshold: float | Sequence[float] = (0.95, 0.99),
        samples: int = 300,
        parameters: Patterns = None,
        freeze_statistics: bool = True,
    ) -> None:
        super().__init__(samples, parameters, freeze_statistics)
        self.threshold = as_thresholds(threshold)
