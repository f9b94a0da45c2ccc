"""The interface of a path in weight space, and the batches that a path is fitted on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from avalanche_subspace.core.tensors import flat_gradient


@dataclass(frozen=True)
class MemoryBatch:
    """A batch of samples from the replay memory.

    Attributes:
        forward: runs the live model on the samples, and returns their features and logits.
        labels: the class of each sample.
        is_old: whether each sample comes from an earlier task.
        gradient: differentiates a loss on the samples with respect to some parameters, as one vector.
    """

    forward: Callable[[], tuple[Tensor, Tensor]]
    labels: Tensor
    is_old: Tensor
    gradient: Callable[[Tensor, Sequence[Tensor]], Tensor] = flat_gradient


class Path:
    """A curve in weight space from one model (at position λ = 0) to another (at λ = 1).

    Attributes:
        coefficients: the path's learnable parameters. The tensor is empty if there is nothing to fit.
        stages: the number of stages of the fit, each of which runs for all the epochs.
    """

    coefficients: Tensor
    stages = 1

    def point(self, position: float) -> Tensor:
        """The weights at λ = ``position``, as one vector."""
        raise NotImplementedError

    def tangent(self, position: float) -> Tensor:
        """The derivative of ``point`` with respect to λ."""
        raise NotImplementedError

    def coefficient_gradient(self, position: float, weight_gradient: Tensor) -> Tensor:
        """Backpropagate a gradient from the weights at ``point(position)`` to the coefficients."""
        raise NotImplementedError

    def step(self, gradient: Tensor, lr: float, weight_decay: float = 0.0) -> None:
        """Take a gradient step on the coefficients that keeps both endpoints fixed."""
        raise NotImplementedError

    def resample(self) -> None:
        """Draw the curve for the next forward pass of the fit, in a family that trains a set of curves."""

    def end_stage(self) -> None:
        """Finish one stage of the fit."""
