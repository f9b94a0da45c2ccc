"""The objective of a plain PyTorch loop: a model on any iterable of batches."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from avalanche_subspace.core.data.drawing import draw, size_of, targets_of
from avalanche_subspace.core.data.objective import Objective, Samples
from avalanche_subspace.core.data.outputs import (
    IGNORED_LABEL,
    differentiable_outputs,
    field_of,
    in_logits_units,
    logits_of,
    positions_in_loss,
    without_ignored,
)
from avalanche_subspace.core.isolation import private_randomness, replaced
from avalanche_subspace.core.parallel import SINGLE_PROCESS, ProcessGroup, default_process_group
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.heads.gaussians import captured_features

Forward = Callable[[Any, Any], Any]
Criterion = Callable[[Any, Any], Tensor]
Data = Iterable[Any] | Objective
NO_TARGET = (
    "Every label in the data is ignored, so it has no target. A mask or a truncation may have hidden them."
)


def as_objective(
    data: Data, weights: Weights, samples: int, forward: Forward | None, criterion: Criterion | None = None
) -> Objective:
    if isinstance(data, Objective):
        return data
    return LoaderObjective(
        weights,
        drawn(data, weights, samples, forward, criterion),
        forward,
        criterion,
        default_process_group(),
    )


def drawn(
    data: Iterable[Any],
    weights: Weights,
    samples: int,
    forward: Forward | None,
    criterion: Criterion | None = None,
) -> list[Any]:
    """Without the batches whose labels are all ignored."""
    batches = draw(data, samples, lambda batch: LoaderObjective(weights, [batch], forward).outputs(batch))
    if not (counted := [batch for batch in batches if _weight_of_labels(batch, criterion) != 0]):
        raise ValueError(NO_TARGET)
    return counted


class LoaderObjective:
    """Each row is a whole batch. None is cut or joined, so any layout will do."""

    batch_size = smallest = 1
    measured: dict[Hashable, Any] | None = None

    def __init__(
        self,
        weights: Weights,
        batches: list[Any],
        forward: Forward | None,
        criterion: Criterion | None = None,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self._model, self._device, self._batches = weights.model, weights.device, batches
        self._forward, self._criterion, self.process_group = forward, criterion, process_group
        self._weights: dict[int, float] = {}
        self._measuring = weights.measuring
        self.population = len(batches)
        self.row_size = max(sum(map(size_of, batches)) // len(batches), 1)

    def read(self, indices: Tensor) -> Samples:
        batches = [self._batches[index] for index in indices.tolist()]
        return Samples(len(batches), lambda rows: batches[int(rows[0])], largest=1, exact=True)

    def with_loss_rules(self, samples: Samples) -> Samples:
        batches = (samples.batch(row) for row in torch.arange(samples.count).split(1))
        return replace(samples, weights=torch.tensor([self._weight(batch) for batch in batches]))

    def outputs(self, batch: Any) -> list[Tensor]:
        with self._measuring(), private_randomness(0), captured_features(self._model) as features:
            result = self.run(batch)
        if features:
            return in_logits_units(features)
        outputs = differentiable_outputs(result)
        if (counted := positions_in_loss(result)) is not None:
            return [output.masked_fill(~counted, 0) for output in outputs]
        # In an encoder-decoder model, attention_mask is that of the source.
        key = (
            "attention_mask"
            if field_of(result, "encoder_last_hidden_state") is None
            else "decoder_attention_mask"
        )
        mask = batch.get(key) if isinstance(batch, Mapping) else None
        outputs = outputs if mask is None else [_without_padding(output, mask) for output in outputs]
        return [without_ignored(output, targets_of(batch), self._criterion) for output in outputs]

    def loss(self, batch: Any) -> Tensor:
        with self._measuring(), private_randomness(0):
            outputs = self.run(batch)
            if self._criterion is None and (own := field_of(outputs, "loss")) is not None:
                return own
            if (targets := targets_of(batch)) is None and self._criterion is None:
                raise ValueError(
                    "A loss is needed, and the batches have no targets. Give them as (inputs, targets) or "
                    "with a 'labels' key, or pass criterion=."
                )
            targets = self._moved(batch if targets is None else targets)
            loss = (self._criterion or F.cross_entropy)(logits_of(outputs), targets)
        reduction = getattr(self._criterion, "reduction", None)
        return loss.sum() / size_of(batch) if reduction == "sum" else loss.mean()

    def knows_loss(self) -> bool:
        """Whether it has a criterion, or the model gives a loss, or logits that fit labels of classes."""
        if self._criterion is not None:
            return True
        with self._measuring(), private_randomness(0), torch.no_grad():
            outputs, labels = self.run(self._batches[0]), targets_of(self._batches[0])
        if field_of(outputs, "loss") is not None:
            return True
        if not (
            isinstance(logits := logits_of(outputs), Tensor)
            and isinstance(labels, Tensor)
            and logits.ndim > 1
        ):
            return False
        fits = labels.dtype == torch.long and labels.shape == logits[:, 0].shape
        return fits and all(int(targets_of(batch).max()) < logits.shape[1] for batch in self._batches)

    def run(self, batch: Any) -> Any:
        if self._forward is not None:
            return self._forward(self._model, batch)
        if isinstance(batch, Mapping):
            return self._model(**self._moved(dict(batch)))
        if isinstance(batch, Tensor | tuple | list):
            return self._model(self._moved(batch if isinstance(batch, Tensor) else batch[0]))
        raise TypeError(
            f"A batch is a {type(batch).__name__}, not a tensor, tuple, list or mapping. Say how the model "
            "takes it, with forward=lambda model, batch: outputs."
        )

    def _moved(self, value: Any) -> Any:
        # Copies, because a model may change its input in place and each batch is used many times.
        return tree_map_only(Tensor, lambda tensor: tensor.to(self._device, copy=True), value)

    def _weight(self, batch: Any) -> float:
        if id(batch) not in self._weights:
            labels = targets_of(batch)
            may_be_own = self._criterion is None and isinstance(labels, Tensor) and labels.ndim > 1
            counted = self._positions_in_loss(batch) if may_be_own else None
            weight = _weight_of_labels(batch, self._criterion) if counted is None else counted.sum().item()
            self._weights[id(batch)] = float(size_of(batch) if weight is None else weight)
        return self._weights[id(batch)]

    def _positions_in_loss(self, batch: Any) -> Tensor | None:
        """Only the last weight needs a gradient for that, so the graph is small."""
        *others, last = (p for p in self._model.parameters() if p.is_floating_point())
        with self._measuring(), private_randomness(0), torch.enable_grad(), ExitStack() as stack:
            for parameter in (*others, last):
                stack.enter_context(replaced(parameter, "requires_grad", parameter is last))
            return positions_in_loss(self.run(batch))


def _weight_of_labels(batch: Any, criterion: Criterion | None) -> float | None:
    """Cross-entropy divides by the weights of the labels that it does not ignore."""
    labels, criterion = targets_of(batch), criterion or nn.CrossEntropyLoss()
    by_labels = isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss) and criterion.reduction == "mean"
    if not (by_labels and isinstance(labels, Tensor) and labels.dtype == torch.long):
        return None
    counted = labels[labels != getattr(criterion, "ignore_index", IGNORED_LABEL)]
    class_weights = getattr(criterion, "weight", None)
    return float(len(counted) if class_weights is None else class_weights.cpu()[counted.cpu()].sum())


def _without_padding(output: Tensor, mask: Tensor) -> Tensor:
    by_position = output.ndim == 3 and output.shape[:2] == mask.shape
    return output.masked_fill(mask.to(output.device)[:, :, None] == 0, 0) if by_position else output
