"""Saha, Garg and Roy, "Gradient Projection Memory for Continual Learning" (ICLR 2021)."""

from avalanche_subspace.methods.gpm import GPM
from avalanche_subspace.plugins.protective import ProtectivePlugin


class GPMPlugin(ProtectivePlugin[GPM]):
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

    METHOD = GPM
