"""What every family of paths offers, and what it is fitted on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from avalanche_subspace.core.tensors import flat_gradient


@dataclass(frozen=True)
class MemoryBatch:
    """``forward`` runs the live model on these samples, and gives their features and logits.

    ``gradient`` gives that of a loss on them, as one vector.
    """

    forward: Callable[[], tuple[Tensor, Tensor]]
    labels: Tensor
    is_old: Tensor
    gradient: Callable[[Tensor, Sequence[Tensor]], Tensor] = flat_gradient


class Path:
    """A curve in weight space from one model (λ = 0) to another (λ = 1).

    Attributes:
        coefficients: all that is learned.
        stages: how many times the fit goes through its epochs.
    """

    coefficients: Tensor
    stages = 1

    def point(self, at: float) -> Tensor:
        """The weights at λ = ``at``, as one vector."""
        raise NotImplementedError

    def tangent(self, at: float) -> Tensor:
        """The derivative of ``point``."""
        raise NotImplementedError

    def coefficient_gradient(self, at: float, weight_gradient: Tensor) -> Tensor:
        """Carry a gradient by the weights at ``point(at)`` back to the coefficients."""
        raise NotImplementedError

    def step(self, gradient: Tensor, lr: float, weight_decay: float = 0.0) -> None:
        """A gradient step that leaves the ends where they are."""
        raise NotImplementedError

    def resample(self) -> None:
        """Before each pass of the fit, for a family that trains a random member of a set of curves."""

    def end_stage(self) -> None:
        pass
