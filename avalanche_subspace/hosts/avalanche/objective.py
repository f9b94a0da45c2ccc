"""The objective of an Avalanche strategy: its own forward pass and criterion, on its current experience."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from avalanche.training.templates.problem_type import SupervisedProblem
from torch import Tensor, nn
from torch.utils.data import default_collate

from avalanche_subspace.core.data.loss_reduction import Kind, kind_of_loss
from avalanche_subspace.core.data.objective import Samples
from avalanche_subspace.core.data.outputs import differentiable_outputs, without_ignored
from avalanche_subspace.core.data.structure import rows_are_independent
from avalanche_subspace.core.isolation import private_randomness
from avalanche_subspace.core.parallel import ProcessGroup
from avalanche_subspace.core.state import Arguments
from avalanche_subspace.curvature.hessian.second_order import SecondOrderLoss
from avalanche_subspace.hosts.avalanche.batches import is_batchable, read_batch
from avalanche_subspace.hosts.avalanche.strategy import (
    Strategy,
    borrowed,
    measuring,
    process_group_of,
    run_forward,
)

Collate = Callable[[list[Any]], Any]
# The samples in each of the two batches that show how a loss combines samples. A few keep that cheap.
_TRIAL_BATCH_SIZE = 16


def collate_of(dataset: Any, given: Collate | None) -> Collate:
    """The collate function of training: the one ``given`` to ``strategy.train``, or else the data set's."""
    return given or getattr(dataset, "collate_fn", None) or default_collate


def largest_batch(strategy: Strategy, collate: Collate) -> int | None:
    """The largest batch that is safe to build, or None for any size.

    Samples that a collate function pads, or that are trained on one at a time, may not stack.
    """
    if collate is default_collate and strategy.train_mb_size > 1:
        return None
    return strategy.train_mb_size


def smallest_batch(strategy: Strategy, population: int, train_arguments: Arguments) -> int:
    """The size of the smallest batch in an epoch over ``population`` samples."""
    remainder = 0 if train_arguments.get("drop_last") else population % strategy.train_mb_size
    return remainder if remainder else min(strategy.train_mb_size, population)


class StrategyObjective:
    """An ``Objective`` that runs a strategy's own forward pass and criterion.

    Each row is one sample of the strategy's adapted data set, or of another ``dataset``.
    """

    row_size = 1

    def __init__(self, strategy: Strategy, train_arguments: Arguments, dataset: Any = None) -> None:
        self._strategy = strategy
        self._dataset = strategy.adapted_dataset if dataset is None else dataset
        self._collate = collate_of(self._dataset, train_arguments.get("collate_fn"))
        self.population = len(self._dataset)
        self.batch_size = strategy.train_mb_size
        self.smallest = smallest_batch(strategy, self.population, train_arguments)
        self._largest = largest_batch(strategy, self._collate)
        # Both are found by trial passes when they are first needed.
        self._loss_kind: Kind | None = None
        self._model_mixes_rows: bool | None = None

    @property
    def process_group(self) -> ProcessGroup:
        return process_group_of(self._strategy)

    @property
    def criterion(self) -> Any:
        return self._strategy._criterion

    def read(self, indices: Tensor) -> Samples:
        if self._collate is default_collate and is_batchable(self._dataset):
            device = self._strategy.device
            samples = Samples.of([part.to(device) for part in read_batch(self._dataset, indices, device)])
            return replace(samples, largest=self._largest, process_group=self.process_group)
        items = [self._dataset[index] for index in indices.tolist()]

        def batch(rows: Tensor) -> Any:
            with private_randomness(0):  # A collate function may augment, and must do so alike each time.
                return self._collate([items[row] for row in rows.tolist()])

        return Samples(len(items), batch, largest=self._largest, process_group=self.process_group)

    def with_loss_rules(self, samples: Samples) -> Samples:
        """Add to ``samples`` how the loss reduces over them, and which batch sizes are allowed."""
        equal_weights = torch.ones(samples.count)
        if self._largest is None:
            samples = replace(samples, smallest=self.smallest)
        if self._model_mixes_rows is None and samples.count > 1:
            self._model_mixes_rows = self._largest is None and not self._rows_are_independent(samples)
        if self._model_mixes_rows:
            self._loss_kind = "coupled"
        elif self._largest != 1 and self._is_plain_mean(samples):
            return replace(samples, weights=equal_weights)
        if self._loss_kind is None and samples.count > 1:
            self._loss_kind = self._find_loss_kind(samples)
        if self._loss_kind == "coupled":  # Such a loss depends on the batch size, so training's is used.
            return replace(samples, largest=self.batch_size, exact=True, weights=equal_weights)
        return replace(samples, summed=self._loss_kind == "sum")

    def outputs(self, batch: Any) -> list[Tensor]:
        with self._after_forward(batch):
            strategy = self._strategy
            labels = strategy.mb_y if hasattr(strategy._criterion, "ignore_index") else None
            return [
                without_ignored(y, labels, strategy._criterion)
                for y in differentiable_outputs(strategy.mb_output)
            ]

    def loss(self, batch: Any) -> Tensor:
        with self._after_forward(batch):
            return self._strategy.criterion().sum()

    def targets(self, batch: Any) -> Any:
        with borrowed(self._strategy, batch):
            return self._strategy.mb_y

    @contextmanager
    def _after_forward(self, batch: Any) -> Iterator[None]:
        strategy = self._strategy
        # The fixed seed makes even a model that samples in evaluation mode one fixed function.
        with borrowed(strategy, batch), measuring(strategy.model), private_randomness(0):
            strategy.mb_output = run_forward(strategy)
            yield

    def _rows_are_independent(self, samples: Samples) -> bool:
        """Whether a sample's outputs ignore the rest of its batch, which batch statistics would prevent."""
        rows = torch.arange(min(samples.count, max(self.smallest, _TRIAL_BATCH_SIZE)))
        others = torch.where(rows < len(rows) // 2, samples.count - 1, rows)
        return rows_are_independent(self.outputs, lambda: (samples.batch(rows), samples.batch(others)))

    def _is_plain_mean(self, samples: Samples) -> bool:
        """Whether the loss is the usual unweighted mean cross-entropy, which needs no trial passes."""
        strategy = self._strategy
        criterion = strategy._criterion
        is_default = getattr(strategy.criterion, "__func__", None) is SupervisedProblem.criterion
        if not is_default or type(criterion) is not nn.CrossEntropyLoss or self._largest is not None:
            return False
        if criterion.weight is not None or criterion.reduction != "mean":
            return False
        with borrowed(strategy, samples.whole()):
            labels = strategy.mb_y
        return isinstance(labels, Tensor) and not (labels == criterion.ignore_index).any()

    def _find_loss_kind(self, samples: Samples) -> Kind:
        """Find by trial whether the loss is a mean or a sum over the samples, or couples them."""
        # Two batches of this size must also fit into one.
        largest = min(samples.count, self._largest or samples.count)
        rows = min(max(_TRIAL_BATCH_SIZE, samples.smallest), largest // 2)
        if not rows:
            return "coupled"
        trainable = (parameter for parameter in self._strategy.model.parameters() if parameter.requires_grad)
        loss = SecondOrderLoss(self.loss, trainable, fast=False)
        first, second = torch.arange(2 * rows).split(rows)
        try:
            return kind_of_loss(lambda each: loss.signature(samples.batch(each)), first, second)
        except (RuntimeError, ValueError):  # The model or the loss takes no other size.
            return "coupled"
