"""New classes on one head, with no stored sample."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from avalanche.models import MultiTaskModule, TrainEvalModel
from avalanche.models.cosine_layer import CosineIncrementalClassifier
from avalanche.training import JointTraining
from torch import Tensor

from avalanche_subspace.core.data.outputs import MASKED_LOGIT, logits_of
from avalanche_subspace.core.isolation import private_randomness
from avalanche_subspace.core.state import Arguments, StateDict
from avalanche_subspace.heads.gaussians import Gaussians
from avalanche_subspace.hosts.avalanche.batches import read_batch
from avalanche_subspace.hosts.avalanche.faults import (
    request_final_evaluation,
    run_before_evaluation,
    runnable_nearest_mean,
)
from avalanche_subspace.hosts.avalanche.labels import class_ids
from avalanche_subspace.hosts.avalanche.replay import find_memory
from avalanche_subspace.hosts.avalanche.strategy import Strategy, borrowed, naming_the_step, publish
from avalanche_subspace.hosts.avalanche.support import Need
from avalanche_subspace.hosts.avalanche.weights import AvalancheWeights
from avalanche_subspace.methods.gaussian_head import GaussianHead, Labelled, among
from avalanche_subspace.models.incremental import IncrementalNetwork
from avalanche_subspace.plugins.base import Plugin


class GaussianHeadPlugin(Plugin):
    """Tell new classes from old ones on one head, with no stored sample.

    This is ``GaussianHead`` for an Avalanche strategy. Put it before or after ``ConsolidationPlugin``, which
    then holds the features. Each experience trains with the loss among its own classes. On a replay strategy,
    training is left as it is, and the exemplars help to fit the drift. An evaluation in the middle of an
    experience knows the earlier classes only. It logs ``GaussianHead/shrinkage`` and ``own_share``.

    Args:
        layer: as for ``GaussianHead``. Avalanche's heads and our networks need none.
        carry: as for ``GaussianHead``.

    Examples:
        >>> plugins = [ConsolidationPlugin(), GaussianHeadPlugin()]
        >>> strategy = Naive(model=model, optimizer=optimizer, plugins=plugins, **options)
        >>> metrics = strategy.train(benchmark.train_stream)
        >>> 0 <= metrics["GaussianHead/own_share"] < 1
        True
    """

    READS_WEIGHTS = True
    NEEDS = (Need.ONE_MODEL, Need.CLASS_SCORES, Need.OUTPUTS_ARE_PREDICTIONS)

    def __init__(self, *, layer: str | None = None, carry: bool = True) -> None:
        super().__init__()
        self.layer, self.carry = layer, carry
        self._state: StateDict | None = None
        self._classes: list[int] | None = None
        self._is_training = False

    def before_training(self, strategy: Strategy, **kwargs: Any) -> None:
        super().before_training(strategy)
        run_before_evaluation(strategy, self)
        self._is_training = True
        _set_live(strategy, False)

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        head = self._head(strategy)
        with torch.no_grad():
            head.features(next(self._batches(strategy, _data_of(strategy), kwargs))[0])
        head.earlier = head.backbone() if head.gaussians.width else None
        self._state = head.state_dict()
        self._classes = None if _memory_of(strategy) is not None else class_ids(strategy.adapted_dataset)

    def before_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        self._is_training = True
        _set_live(strategy, False)

    def after_forward(self, strategy: Strategy, **kwargs: Any) -> None:
        # Only the criterion sees the mask, since a distillation needs the old classes' scores.
        if self._classes is not None and not isinstance(strategy._criterion, _Among):
            strategy._criterion = _Among(strategy._criterion, self._classes)

    def before_backward(self, strategy: Strategy, **kwargs: Any) -> None:
        if isinstance(strategy._criterion, _Among):
            strategy._criterion = strategy._criterion.inner

    after_training_iteration = before_backward

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        head, new = self._head(strategy), set(class_ids(_data_of(strategy)))
        memory = self._batches(strategy, _memory_of(strategy) or [], kwargs)
        with naming_the_step(strategy):
            old = ((run, labels) for run, labels in memory if not new.issuperset(labels.tolist()))
            head.learn(self._batches(strategy, _data_of(strategy), kwargs), old)
        head.earlier, self._classes = None, None
        self._state = head.state_dict()
        values = dict(zip(("shrinkage", "own_share"), head.gaussians.settings.tolist(), strict=True))
        publish(
            strategy,
            self,
            {f"GaussianHead/{key}": v for key, v in values.items()},
            strategy.clock.train_exp_counter,
        )
        request_final_evaluation(strategy)

    def after_training(self, strategy: Strategy, **kwargs: Any) -> None:
        super().after_training(strategy)
        self._is_training = False
        _set_live(strategy, True)

    def before_eval(self, strategy: Strategy, **kwargs: Any) -> None:
        _set_live(strategy, True)

    def after_eval(self, strategy: Strategy, **kwargs: Any) -> None:
        _set_live(strategy, not self._is_training)

    def _check(self, strategy: Strategy) -> None:
        name = type(strategy).__name__
        if isinstance(strategy.model, MultiTaskModule):
            raise ValueError(
                "GaussianHeadPlugin is for new classes on one head, and this model has task heads"
            )
        if getattr(strategy, "evaluation", "") == "nearest_mean":
            raise ValueError(
                f"GaussianHeadPlugin cannot work with {name}, which predicts by the nearest mean."
            )
        self._head(strategy)

    def _head(self, strategy: Strategy) -> GaussianHead:
        model, layer = strategy.model, self.layer
        if layer is None and isinstance(model, IncrementalNetwork):
            layer = model.with_last_layer()
        elif layer is None and isinstance(model, TrainEvalModel):
            layer = "eval_classifier"
        elif layer is None:
            layer = next(
                (n for n, m in model.named_modules() if isinstance(m, CosineIncrementalClassifier)), None
            )
        head = GaussianHead(AvalancheWeights(model), layer=layer, carry=self.carry)
        head.gaussians.is_trained_for = True
        if self._state:
            head.load_state_dict(self._state)
        return head

    def _batches(self, strategy: Any, dataset: Any, train_arguments: Arguments) -> Iterator[Labelled]:
        """Without augmentation."""

        def run(batch: Any) -> Any:
            with borrowed(strategy, batch), runnable_nearest_mean(strategy.model):
                return strategy.forward()

        dataset, collate = (
            dataset.eval() if hasattr(dataset, "eval") else dataset,
            train_arguments.get("collate_fn"),
        )
        for rows in (
            torch.arange(len(dataset)).split(max(strategy.train_mb_size, strategy.eval_mb_size))
            if len(dataset)
            else ()
        ):
            with private_randomness(0):
                batch = collate([dataset[i] for i in rows.tolist()]) if collate else read_batch(dataset, rows)
            tasks = [torch.zeros_like(batch[1])] * (len(batch) == 2)  # iCaRL's memory has none.
            yield partial(run, [*batch, *tasks]), batch[1]

    def _save(self) -> StateDict:
        return {"state": self._state, "classes": self._classes}

    def _load(self, data: StateDict) -> None:
        self._state, self._classes = data["state"], data["classes"]


class _Among:
    def __init__(self, inner: Any, classes: list[int]) -> None:
        self.inner, self._classes = inner, classes

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        allowed = among(logits_of(logits), {*self._classes, *labels.tolist()})
        if not getattr(self.inner, "label_smoothing", 0):
            return self.inner(allowed, labels)
        columns = (
            (allowed > MASKED_LOGIT).any(dim=0).nonzero()[:, 0]
        )  # Smoothing would reward the masked classes.
        return self.inner(allowed[:, columns], torch.searchsorted(columns, labels))


def _data_of(strategy: Strategy) -> Any:
    """Joint training has no one experience."""
    return strategy.adapted_dataset if isinstance(strategy, JointTraining) else strategy.experience.dataset


def _memory_of(strategy: Strategy) -> Any:
    with suppress(ValueError):
        return find_memory(strategy)()
    return None


def _set_live(strategy: Strategy, is_live: bool) -> None:
    """While the strategy trains, teachers and stored logits must be those of the layer that trains."""
    for module in strategy.model.modules():
        if isinstance(module, Gaussians):
            module.is_live = is_live
