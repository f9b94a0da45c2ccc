"""A strategy's replay memory and features, through one small interface.

A strategy offers it with two methods. Either may be left out where the default finds the answer.

    def replay_memory(self):                        # a data set of (x, y) or (x, y, task label)
    def features_and_logits(self, x, task_labels):  # the head's input, and the class scores
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from avalanche.benchmarks.utils import make_avalanche_dataset
from avalanche.benchmarks.utils.transform_groups import DefaultTransformGroups
from avalanche.models import IncrementalClassifier, NCMClassifier, avalanche_forward
from avalanche.models.cosine_layer import CosineIncrementalClassifier
from avalanche.training.supervised.icarl import _ICaRLPlugin
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.data import TensorDataset

Forward = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def find_memory(strategy: Any) -> Callable[[], Any]:
    """A function that gives the strategy's exemplars as they are at the time of the call."""
    for owner in (strategy, *strategy.plugins):
        if hasattr(owner, "replay_memory"):
            return owner.replay_memory
    for owner in (strategy, *strategy.plugins):
        if hasattr(getattr(owner, "storage_policy", None), "buffer"):
            return lambda: owner.storage_policy.buffer.train()
        if isinstance(owner, _ICaRLPlugin):
            return lambda: _icarl_memory(owner)
    raise ValueError(
        f"EOPCPlugin needs a replay memory, and {type(strategy).__name__} has none. Use Replay, ICaRL, "
        "DER or ER_ACE, add a ReplayPlugin, or give the strategy a replay_memory() method that returns a "
        "data set."
    )


def _icarl_memory(plugin: Any) -> Any:
    if not plugin.x_memory:
        return []
    labels = torch.tensor([label for labels in plugin.y_memory for label in labels])
    exemplars = TensorDataset(torch.cat(plugin.x_memory).cpu(), labels)
    transform = DefaultTransformGroups((plugin.buffer_transform, None))
    return make_avalanche_dataset(exemplars, transform_groups=transform)


def predicts_by_nearest_mean(strategy: Any) -> bool:
    """Whether evaluation compares features with the exemplars' class means, and does not use the head."""
    classifier = getattr(strategy.model, "eval_classifier", None)
    return isinstance(classifier, NCMClassifier) or getattr(strategy, "evaluation", None) == "nearest_mean"


def find_forward(strategy: Any, x: Tensor, tasks: Sequence[int]) -> Forward:
    """A function from inputs and task labels to features and logits. ``x`` is any example batch."""
    if hasattr(strategy, "features_and_logits"):
        return strategy.features_and_logits
    model = strategy.model
    heads = {_head(model, x, torch.full((len(x),), task, device=x.device)) for task in tasks}

    def forward(x: Tensor, task_labels: Tensor) -> tuple[Tensor, Tensor]:
        # Task heads run one after another, so the rows come by task: the same order in every pass.
        features: list[Tensor] = []
        hooks = [
            head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])) for head in heads
        ]
        try:
            logits = avalanche_forward(model, x, task_labels)
        finally:
            for hook in hooks:
                hook.remove()
        return torch.cat([block.flatten(1) for block in features]), logits

    return forward


def _has_matrix(module: nn.Module) -> bool:
    if isinstance(module, parametrize.ParametrizationList):
        return False
    # A parametrised layer, such as one with weight normalisation, keeps its matrix in a child.
    return any(p.ndim > 1 for p in module.parameters(recurse=parametrize.is_parametrized(module)))


def _head(model: nn.Module, x: Tensor, task_labels: Tensor) -> nn.Module:
    """The last module to finish that has a weight matrix, or is one of Avalanche's heads."""
    finished: list[nn.Module] = []
    hooks = [
        module.register_forward_hook(lambda module, *_: finished.append(module))
        for module in model.modules()
        if isinstance(module, IncrementalClassifier | CosineIncrementalClassifier) or _has_matrix(module)
    ]
    try:
        with torch.no_grad():
            avalanche_forward(model, x, task_labels)
    finally:
        for hook in hooks:
            hook.remove()
    # A model that holds an embedding itself finishes last, but its head is among its layers.
    layers = [module for module in finished if module is not model]
    return layers[-1] if layers else model
