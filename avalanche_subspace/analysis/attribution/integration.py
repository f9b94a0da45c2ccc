"""The mean gradient of a loss along the straight line between two sets of a model's tensors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from avalanche_subspace.core.data.losses import Term, mean_loss
from avalanche_subspace.core.data.objective import Objective
from avalanche_subspace.core.progress import with_progress
from avalanche_subspace.core.weights import Weights

BUFFERS, TOLERANCE = "(buffers)", 0.01
_MOST_INTERVALS, _HALF_STEP = 128, 1 / 256


class Line:
    """It moves the tensors of ``weights``, which must be a copy. ``ways`` has the change of those that
    differ.
    """

    def __init__(
        self, weights: Weights, ways: Mapping[str, Tensor], objective: Objective, terms: list[Term]
    ) -> None:
        self._objective, self._terms, self._live = objective, terms, weights.tensors()
        self._start, self._ways = {name: self._live[name].detach().clone() for name in ways}, ways
        self._parameters = {name: p for name, p in weights.parameters().items() if name in ways}
        self.points = 0

    @contextmanager
    def at(self, position: float) -> Iterator[None]:
        self._place(position, position)
        try:
            yield
        finally:
            self._place(0, 0)

    def loss(self) -> float:
        return mean_loss(self._objective, self._terms)

    def integrate(self, rise: float, total: float, noise: float) -> dict[str, Tensor]:
        """By Simpson's rule, on twice the points until the parts give the ``rise`` within 1 % of the
        ``total``.

        The entry ``BUFFERS`` is their part itself.
        """
        mean, intervals = self._sum_at([0.0, 1.0], 1 / 2), 1
        while True:
            middles = self._sum_at([(index + 0.5) / intervals for index in range(intervals)], 1 / intervals)
            intervals *= 2
            found = (self._part(mean) + 2 * self._part(middles)) / 3
            is_close = intervals > 2 and abs(found - rise) <= max(TOLERANCE * abs(total), noise)
            is_last = is_close or intervals == _MOST_INTERVALS
            for name, value in middles.items():
                mean[name].lerp_(value, 2 / 3 if is_last else 1 / 2)
            if is_last:
                self._place(0, 0)
                return mean

    def _part(self, gradients: Mapping[str, Tensor]) -> float:
        return sum(
            (g if name == BUFFERS else (g * self._ways[name]).sum()).item() for name, g in gradients.items()
        )

    def _sum_at(self, positions: list[float], weight: float) -> dict[str, Tensor]:
        sums = {name: torch.zeros_like(p) for name, p in self._parameters.items()}
        of_buffers = 0.0
        for position in with_progress(positions, "Account"):
            self._place(position, position)
            self.points += 1
            for loss, share in self._terms if sums else ():
                with torch.enable_grad():
                    value = loss()
                gradients = (
                    torch.autograd.grad(value, list(self._parameters.values()), allow_unused=True)
                    if value.requires_grad
                    else ()
                )
                for total, gradient in zip(sums.values(), gradients, strict=False):
                    total.add_(0 if gradient is None else gradient, alpha=weight * share)
            if len(self._ways) > len(sums):
                of_buffers += weight * self._slope_by_buffers(position)
        device = next(iter(self._start.values())).device
        return self._objective.process_group.all_reduce_dict(sums, device) | {
            BUFFERS: torch.tensor(of_buffers)
        }

    def _slope_by_buffers(self, position: float) -> float:
        """torch has no gradient by BatchNorm's statistics."""
        places, losses = (max(position - _HALF_STEP, 0), min(position + _HALF_STEP, 1)), []
        for place in places:
            self._place(position, place)
            losses.append(self.loss())
        return (losses[1] - losses[0]) / (places[1] - places[0])

    @torch.no_grad()
    def _place(self, of_parameters: float, of_buffers: float) -> None:
        for name, way in self._ways.items():
            torch.add(
                self._start[name],
                way,
                alpha=of_parameters if name in self._parameters else of_buffers,
                out=self._live[name],
            )
