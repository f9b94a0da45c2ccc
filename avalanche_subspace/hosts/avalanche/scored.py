"""The model that gives a strategy's predictions. Some strategies keep their last step outside ``model``."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from avalanche_subspace.heads.scoring import Prototypes, Rescored


def scored_model(strategy: Any, read: Callable[[Any], Any] = lambda value: value) -> nn.Module:
    """The strategy may be the inert form of a stored one, whose parts ``read`` brings to life."""
    model = read(strategy.model)
    if getattr(strategy, "evaluation", None) == "nearest_mean":
        model = Rescored(model, Prototypes(strategy._class_means, model.class_ids), on_features=True)
    for plugin in strategy.plugins:
        if getattr(plugin, "bias_layer", None) is not None and not plugin.is_first_experience:  # BiC
            model = Rescored(model, read(plugin.bias_layer))
        elif prototypes := read(getattr(plugin, "p_mem", None)):  # CoPE
            model = Rescored(
                model, Prototypes(torch.cat(list(prototypes.values())), torch.tensor(list(prototypes)))
            )
    return model
