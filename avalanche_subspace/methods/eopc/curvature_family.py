"""The curvature path as one of EOPC's families, measured on the replay memory."""

from collections.abc import Iterable
from functools import partial

from torch import Tensor

from avalanche_subspace.core.data.objective import Passes
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.curvature.curvature import Curvature
from avalanche_subspace.curvature.estimation.moments import second_moments
from avalanche_subspace.curvature.factors import RANK
from avalanche_subspace.curvature.layers import factorable_layers
from avalanche_subspace.methods.merge.interpolation import QuadraticPath
from avalanche_subspace.paths.base import MemoryBatch, Path
from avalanche_subspace.paths.ends import Ends


def path_on_memory(weights: Weights, ends: Ends, memory: Iterable[MemoryBatch]) -> Path:
    """The start's curvature is that of the old classes, and the end's that of the new ones."""
    batches = list(memory)
    layers = factorable_layers(weights, ends.parameters, RANK)

    def logits(batch: MemoryBatch, old: bool) -> list[Tensor]:
        return [batch.forward()[1][batch.is_old == old]]

    def curvature(old: bool) -> Curvature:
        (ends.load_start if old else ends.load_end)()
        passes = [partial(logits, batch, old) for batch in batches if (batch.is_old == old).any()]
        moments = second_moments(layers, ends.parameters, Passes(passes), RANK)
        (result := Curvature(weights, scaled=False)).add_moments(moments)
        return result

    return QuadraticPath(weights, ends.start, ends.end, curvature(old=True), curvature(old=False))
