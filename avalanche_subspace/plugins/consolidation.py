"""Stop forgetting with one line and no settings."""

from avalanche_subspace.methods.consolidation import Consolidation
from avalanche_subspace.plugins.protective import ProtectivePlugin


class ConsolidationPlugin(ProtectivePlugin[Consolidation]):
    """Learn experience after experience without forgetting, and with no stored sample.

    This is ``Consolidation`` for an Avalanche strategy, with the same settings. It consolidates each
    experience when that ends, and logs the outcome as ``Consolidation/loss_before``, ``loss`` and
    ``old_change``.

    Examples:
        >>> strategy = Naive(model=model, optimizer=optimizer, plugins=[ConsolidationPlugin()], **options)
        >>> metrics = strategy.train(benchmark.train_stream)
        >>> metrics["Consolidation/loss"] < metrics["Consolidation/loss_before"]
        True
    """

    METHOD = Consolidation
    MERGES = True
