"""The straight line between two sets of weights."""

import torch
from torch import Tensor

from avalanche_subspace.core.endpoints import Endpoints
from avalanche_subspace.core.tensors import flatten
from avalanche_subspace.paths.base import Path


class Line(Path):
    """The line (1 − λ)·start + λ·end. To save memory on a large model, it copies neither endpoint."""

    def __init__(self, endpoints: Endpoints) -> None:
        self._endpoints = endpoints
        self.coefficients = torch.zeros(0)

    def point(self, position: float) -> Tensor:
        return flatten(self._endpoints.on_line(name, position) for name in self._endpoints.parameters)

    def tangent(self, position: float) -> Tensor:
        return flatten(map(self._endpoints.delta, self._endpoints.parameters))
