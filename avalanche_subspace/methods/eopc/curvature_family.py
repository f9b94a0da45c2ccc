"""The curvature-weighted interpolation as one of EOPC's families of paths, measured on the replay memory."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from avalanche_subspace.core.data.objective import Passes
from avalanche_subspace.core.endpoints import Endpoints
from avalanche_subspace.core.tensors import flatten
from avalanche_subspace.curvature.block_diagonal import BlockDiagonal
from avalanche_subspace.curvature.estimation.estimator import Estimator
from avalanche_subspace.curvature.factors import DEFAULT_RANK
from avalanche_subspace.methods.merge.interpolation import Interpolation
from avalanche_subspace.paths.base import MemoryBatch, Path


class InterpolationPath(Path):
    """A path with nothing to fit. Its start has the old classes' curvature, and its end the new classes'."""

    def __init__(self, endpoints: Endpoints, memory: Iterable[MemoryBatch]) -> None:
        batches = list(memory)
        endpoints.load_start()
        old = _curvature(endpoints, batches, of_old_classes=True)
        endpoints.load_end()
        new = _curvature(endpoints, batches, of_old_classes=False)
        self._names = list(endpoints.parameters)
        self._interpolation = Interpolation(endpoints, old, new)
        self.coefficients = torch.zeros(0)

    def point(self, at: float) -> Tensor:
        tensors = self._interpolation.at(at)
        return flatten(tensors[name] for name in self._names)

    def tangent(self, at: float) -> Tensor:
        return flatten(self._interpolation.derivative(at).values())


def _curvature(endpoints: Endpoints, batches: list[MemoryBatch], *, of_old_classes: bool) -> BlockDiagonal:
    def logits(batch: MemoryBatch) -> list[Tensor]:
        _, scores = batch.forward()
        return [scores[batch.is_old == of_old_classes]]

    passes = [partial(logits, batch) for batch in batches if (batch.is_old == of_old_classes).any()]
    estimator = Estimator(endpoints.weights, rank=DEFAULT_RANK)
    return estimator.measure_parameters(Passes(passes), endpoints.parameters).normalised_blocks(
        endpoints.weights
    )
