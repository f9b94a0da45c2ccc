"""Gradient accumulation and clipping, inside Avalanche's loop of one step for each mini-batch."""

from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor

from avalanche_subspace.hosts.avalanche.strategy import Strategy


class GradientAccumulation(SupervisedPlugin):
    """Accumulates gradients over ``accumulate`` mini-batches, and clips their norm before each update.

    Each update uses the mean gradient over the samples, also at the end of an epoch, where fewer mini-batches
    may be left. Avalanche steps the optimiser after every mini-batch. To skip a step, this plugin hides the
    gradients, because an optimiser ignores parameters without one.
    """

    def __init__(self, accumulate: int, clip_norm: float | None) -> None:
        super().__init__()
        self._accumulate = accumulate
        self._clip_norm = clip_norm
        self._sums: dict[Tensor, Tensor] = {}
        self._hidden: dict[Tensor, Tensor] = {}
        self._batches = 0
        self._samples = 0

    def before_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        self._batches = 0

    def before_update(self, strategy: Strategy, **kwargs: Any) -> None:
        if self._accumulate > 1:
            self._add_batch(strategy)
        if self._clip_norm is not None and not self._hidden:
            torch.nn.utils.clip_grad_norm_(strategy.model.parameters(), self._clip_norm)

    def after_update(self, strategy: Strategy, **kwargs: Any) -> None:
        # Plugins such as SI read the gradients after the step.
        for parameter, gradient in self._hidden.items():
            parameter.grad = gradient
        self._hidden = {}

    def _add_batch(self, strategy: Strategy) -> None:
        gradients: dict[Tensor, Tensor] = {
            p: p.grad for p in strategy.model.parameters() if p.grad is not None
        }
        size = len(strategy.mb_y)
        self._batches += 1
        self._samples += size
        for parameter, gradient in gradients.items():
            term = size * gradient
            self._sums[parameter] = self._sums[parameter] + term if parameter in self._sums else term
            parameter.grad = None
        is_step_due = self._batches % self._accumulate == 0 or self._batches >= len(strategy.dataloader)
        if not is_step_due:
            self._hidden = gradients
            return
        for parameter, total in self._sums.items():
            parameter.grad = total / self._samples
        self._sums = {}
        self._samples = 0
