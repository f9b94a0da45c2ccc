"""Saha, Garg and Roy, "Gradient Projection Memory for Continual Learning" (ICLR 2021)."""

from collections.abc import Sequence

from avalanche_subspace.curvature.weights import Patterns
from avalanche_subspace.plugins.filtering import FilteringPlugin
from avalanche_subspace.steps.gpm import GPM, as_thresholds


class GPMPlugin(FilteringPlugin):
    """Keep a basis of each layer's past inputs, and change no layer's response to it.

    This is ``GPM`` for an Avalanche strategy: it remembers each experience when that ends.

    Args:
        threshold: the share of an experience's input energy that the basis must hold. A list has one
            for each linear or convolutional layer in the model's order, and its last serves the rest.
        samples: the number of an experience's samples that extend the basis.
        parameters: names or patterns of the parameters to protect. By default, all but the task heads.
        freeze_statistics: whether BatchNorm keeps, and trains with, the first experience's statistics.

    Attributes:
        treatment: for each parameter, ``"inputs"``, ``"diagonal"`` (what it had after an experience
            is fixed) or ``"free"``. It is filled at the end of each experience.

    Examples:
        >>> plugin = GPMPlugin(threshold=0.97)
        >>> strategy = Naive(model=model, optimizer=optimizer, plugins=[plugin], **options)
        >>> metrics = strategy.train(benchmark.train_stream)
        >>> plugin.treatment["0.weight"]
        'inputs'
    """

    _SETTINGS = ("threshold", "samples", "parameters", "freeze_statistics")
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
