"""The whole models between an earlier version of a model and the live one, on the curvature path."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from avalanche_subspace.core import mutation
from avalanche_subspace.core.data.objective import Passes
from avalanche_subspace.core.isolation import replaced
from avalanche_subspace.core.tensors import at_least_float32, resized_like
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.curvature.curvature import Curvature
from avalanche_subspace.methods.merge.buffers import FittedBuffers, Tensors
from avalanche_subspace.methods.merge.interpolation import QuadraticPath


class Segment:
    """``start`` and ``end`` have all tensors by name, in the live shapes. Equal ones are one object.

    Until ``own_copies`` is called, they are views of ``earlier`` and of the live model where they can be.
    """

    def __init__(self, weights: Weights, earlier: Mapping[str, Tensor]) -> None:
        self._weights, self.start = weights, {}
        self.end = {name: tensor.detach() for name, tensor in weights.tensors().items()}
        for name, tensor in self.end.items():
            value = earlier[name].detach() if name in earlier else tensor
            value = value.to(tensor) if value.shape == tensor.shape else resized_like(value, tensor)
            self.start[name] = tensor if torch.equal(value, tensor) else value
        parameters = (
            name for name, parameter in weights.parameters().items() if parameter.is_floating_point()
        )
        self.moving = [name for name in parameters if self.start[name] is not self.end[name]]

    def bend(
        self,
        old: Curvature,
        new: Curvature | None,
        damping: float,
        sides: tuple[Passes | None, Passes | None],
    ) -> None:
        self._path = QuadraticPath(self._weights, self.start, self.end, old, new, damping, self.moving)
        self._buffers = FittedBuffers(self._weights, (self.start, self.end), sides, (old, new), self.visiting)

    def own_copies(self) -> None:
        for name, tensor in self.end.items():
            self.end[name] = tensor.clone()
            self.start[name] = self.end[name] if self.start[name] is tensor else self.start[name].clone()

    def tensors_at(self, position: float) -> dict[str, Tensor]:
        if position in (0, 1):
            return self.end if position else self.start
        between = self.end | self._path.weights_at(position)
        return between | self._buffers.at(position, between)

    @contextmanager
    def visiting(self, tensors: Tensors) -> Iterator[None]:
        with ExitStack() as stack:
            for name, tensor in self._weights.tensors().items():
                stack.enter_context(replaced(tensor, "data", tensors[name]))
            yield

    @torch.no_grad()
    def move_to(self, position: float) -> float:
        """Leave the live model there. Returns the share of its change's length that is left."""
        values, live = self.tensors_at(position), self._weights.tensors()
        left, whole = (
            sum(
                torch.dist(at_least_float32(each[name]), at_least_float32(self.start[name])).item() ** 2
                for name in self.moving
            )
            for each in (values, self.end)
        )
        for name, tensor in live.items():
            tensor.copy_(values[name])
        mutation.allow(live.values())
        return (left / whole) ** 0.5
