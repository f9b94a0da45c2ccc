"""The objective of a plain PyTorch loop: a model on any iterable of batches."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from avalanche_subspace._isolation import measuring, private_randomness
from avalanche_subspace._weights import Weights
from avalanche_subspace.batches.objective import Objective, Samples
from avalanche_subspace.batches.outputs import differentiable_outputs, field_of, logits_of
from avalanche_subspace.parallel import users_processes

Forward = Callable[[Any, Any], Any]
Criterion = Callable[[Any, Any], Tensor]
Data = Iterable[Any] | Objective

_IGNORED_LABEL = -100


def as_objective(
    data: Data, weights: Weights, samples: int, forward: Forward | None, criterion: Criterion | None = None
) -> Objective:
    if isinstance(data, Objective):
        return data
    return LoaderObjective(weights, _draw(data, samples), forward, criterion)


class LoaderObjective:
    """Each row is one of the user's batches. None is cut or joined, so any layout will do."""

    batch_size = 1
    measured: dict[Hashable, Any] | None = None

    def __init__(
        self, weights: Weights, batches: list[Any], forward: Forward | None, criterion: Criterion | None
    ) -> None:
        self._model, self._device, self._batches = weights.model, weights.device, batches
        self._forward, self._criterion = forward, criterion
        self.population = len(batches)
        self.row_size = _size(batches[0])
        self.team = users_processes()

    def read(self, indices: Tensor) -> Samples:
        batches = [self._batches[index] for index in indices.tolist()]
        return Samples(len(batches), lambda rows: batches[int(rows[0])], largest=1, exact=True)

    def with_loss_rules(self, samples: Samples) -> Samples:
        batches = (samples.batch(row) for row in torch.arange(samples.count).split(1))
        return replace(samples, weights=torch.tensor([self._weight(batch) for batch in batches]))

    def outputs(self, batch: Any) -> list[Tensor]:
        with measuring(self._model), private_randomness(0):
            outputs = differentiable_outputs(self._run(batch))
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        return outputs if mask is None else [_without_padding(output, mask) for output in outputs]

    def loss(self, batch: Any) -> Tensor:
        with measuring(self._model), private_randomness(0):
            outputs = self._run(batch)
            if self._criterion is None and (own := field_of(outputs, "loss")) is not None:
                return own
            if (targets := _targets(batch)) is None and self._criterion is None:
                raise ValueError(
                    "A loss is needed, and the batches have no targets. Give them as (inputs, targets) or "
                    "with a 'labels' key, or pass criterion=."
                )
            targets = self._moved(batch if targets is None else targets)
            loss = (self._criterion or F.cross_entropy)(logits_of(outputs), targets)
        reduction = getattr(self._criterion, "reduction", None)
        return loss.sum() / _size(batch) if reduction == "sum" else loss.mean()

    def _run(self, batch: Any) -> Any:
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
        """Cross-entropy divides by the weights of the labels that it does not ignore."""
        labels, criterion = _targets(batch), self._criterion or nn.CrossEntropyLoss()
        by_labels = isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss) and criterion.reduction == "mean"
        if not (by_labels and isinstance(labels, Tensor) and labels.dtype == torch.long):
            return float(_size(batch))
        counted = labels[labels != getattr(criterion, "ignore_index", _IGNORED_LABEL)]
        class_weights = getattr(criterion, "weight", None)
        return float(len(counted) if class_weights is None else class_weights.cpu()[counted.cpu()].sum())


def _without_padding(output: Tensor, mask: Tensor) -> Tensor:
    by_position = output.ndim == 3 and output.shape[:2] == mask.shape
    return output * mask.to(output)[:, :, None] if by_position else output


def _targets(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch.get("labels")
    return batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None


def _size(batch: Any) -> int:
    """The rows of its labels or else of its first tensor. A batch without either counts as one sample."""
    leaves = tree_leaves([_targets(batch), dict(batch) if isinstance(batch, Mapping) else batch])
    return next((max(len(leaf), 1) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), 1)


def _draw(batches: Iterable[Any], samples: int) -> list[Any]:
    """Enough batches for that many samples. The data may be sorted, so they are spread over all of it."""
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("The data must be an iterable of batches. Put a single batch in a list: [batch].")
    if isinstance(batches, torch.utils.data.Dataset) and not isinstance(batches, IterableDataset):
        raise TypeError("The data must be an iterable of batches. Wrap this data set in a DataLoader.")
    with ExitStack() as stack:
        sampler = getattr(batches, "sampler", None)
        for owner in (batches, sampler):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
        stream: Iterator[Any] = iter(batches)
        if not (first := list(islice(stream, 1))):
            raise ValueError("The data has no batches. A generator that training has used up is empty.")
        wanted, stream = -(-samples // _size(first[0])), chain(first, stream)
        streamed = isinstance(batches, DataLoader) and isinstance(batches.dataset, IterableDataset)
        if streamed or isinstance(sampler, RandomSampler) or not isinstance(batches, Sized):
            return list(islice(stream, wanted))
        picks = set(torch.linspace(0, len(batches) - 1, wanted, dtype=torch.float64).round().long().tolist())
        return [batch for index, batch in enumerate(stream) if index in picks]
