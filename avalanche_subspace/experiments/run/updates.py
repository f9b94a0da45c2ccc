"""Gradient accumulation and clipping, inside Avalanche's loop of one step for each mini-batch."""

from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor

from avalanche_subspace.hosts.avalanche.strategy import Strategy


class Updates(SupervisedPlugin):
    """An optimiser skips parameters without a gradient, so hiding the gradients skips a step.

    Each update has the mean gradient over the samples of ``accumulate`` mini-batches, or of those that
    are left at the end of an epoch.
    """

    def __init__(self, accumulate: int, clip_norm: float | None) -> None:
        super().__init__()
        self._accumulate, self._clip_norm = accumulate, clip_norm
        self._sums: dict[Tensor, Tensor] = {}
        self._hidden: dict[Tensor, Tensor] = {}
        self._batches = self._samples = 0

    def before_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        self._batches = 0

    def before_update(self, strategy: Strategy, **kwargs: Any) -> None:
        if self._accumulate > 1:
            self._gather(strategy)
        if self._clip_norm is not None and not self._hidden:
            torch.nn.utils.clip_grad_norm_(strategy.model.parameters(), self._clip_norm)

    def after_update(self, strategy: Strategy, **kwargs: Any) -> None:
        # Plugins such as SI read them after the step.
        for parameter, gradient in self._hidden.items():
            parameter.grad = gradient
        self._hidden = {}

    def _gather(self, strategy: Strategy) -> None:
        gradients: dict[Tensor, Tensor] = {
            p: p.grad for p in strategy.model.parameters() if p.grad is not None
        }
        size = len(strategy.mb_y)
        self._batches, self._samples = self._batches + 1, self._samples + size
        for parameter, gradient in gradients.items():
            term = size * gradient
            self._sums[parameter] = self._sums[parameter] + term if parameter in self._sums else term
            parameter.grad = None
        if self._batches % self._accumulate and self._batches < len(strategy.dataloader):
            self._hidden = gradients
            return
        for parameter, total in self._sums.items():
            parameter.grad = total / self._samples
        self._sums, self._samples = {}, 0
