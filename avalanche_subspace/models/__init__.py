"""Networks. Each has ``features`` and ``classifier``, which is the split that iCaRL needs."""

from avalanche_subspace.models.study import CNN, MLP, MultiHeadCNN, MultiHeadMLP

__all__ = ["CNN", "MLP", "MultiHeadCNN", "MultiHeadMLP"]
