"""The straight line between two sets of weights."""

import torch
from torch import Tensor

from avalanche_subspace.core.endpoints import Endpoints
from avalanche_subspace.core.tensors import flatten
from avalanche_subspace.paths.base import Path


class Line(Path):
    """(1 − λ)·start + λ·end. It copies neither end, which would be costly on a large model."""

    def __init__(self, endpoints: Endpoints) -> None:
        self._endpoints = endpoints
        self.coefficients = torch.zeros(0)

    def point(self, at: float) -> Tensor:
        return flatten(self._endpoints.on_line(name, at) for name in self._endpoints.parameters)

    def tangent(self, at: float) -> Tensor:
        return flatten(map(self._endpoints.delta, self._endpoints.parameters))
