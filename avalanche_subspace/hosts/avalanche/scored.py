"""Assembling the module that gives a strategy's predictions, where its last step lies outside its model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from avalanche_subspace.heads.scoring import Prototypes, Rescored


def scored_model(strategy: Any, read: Callable[[Any], Any] = lambda value: value) -> nn.Module:
    """The strategy's model, followed by its nearest-mean classifier, BiC's bias layer or CoPE's prototypes.

    ``strategy`` may also be a placeholder from the restricted unpickler. ``read`` then turns each part that
    is needed into the real object.
    """
    model = read(strategy.model)
    if getattr(strategy, "evaluation", None) == "nearest_mean":
        model = Rescored(model, Prototypes(strategy._class_means, model.class_ids), on_features=True)
    for plugin in strategy.plugins:
        if getattr(plugin, "bias_layer", None) is not None and not plugin.is_first_experience:  # BiC
            model = Rescored(model, read(plugin.bias_layer))
            continue
        prototypes = read(getattr(plugin, "p_mem", None))
        if prototypes:  # CoPE
            vectors = torch.cat(list(prototypes.values()))
            class_ids = torch.tensor(list(prototypes))
            model = Rescored(model, Prototypes(vectors, class_ids))
    return model
