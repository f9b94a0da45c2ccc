"""PEFT's LoRA layers, known by their attributes so that PEFT need not be installed."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from avalanche_subspace._weights import Weights


@dataclass(frozen=True)
class LoRA:
    """The frozen layer ``base`` acts as if a multiple of ``up``·``down`` were added to its weight."""

    base: nn.Module
    down: Tensor
    up: Tensor


def adapters_of(weights: Weights, chosen: Mapping[str, Tensor]) -> dict[str, list[LoRA]]:
    """The adapters with a matrix among ``chosen``, by the name of their base layer."""
    if tables := [name for name in chosen if ".lora_embedding_" in name]:
        raise ValueError(
            f"LoRA on an embedding ({tables[0]}) cannot be protected. Train it through modules_to_save, or "
            "leave it out with parameters=."
        )
    names, ids = (
        {id(module): name for name, module in weights.modules().items()},
        set(map(id, chosen.values())),
    )
    found: dict[str, list[LoRA]] = {}
    layer: Any
    for layer in weights.model.modules():
        if isinstance(getattr(layer, "lora_A", None), nn.ModuleDict) and hasattr(layer, "base_layer"):
            for key in layer.lora_A:
                adapter = LoRA(layer.base_layer, layer.lora_A[key].weight, layer.lora_B[key].weight)
                if ids & {id(adapter.down), id(adapter.up)}:
                    found.setdefault(names[id(adapter.base)], []).append(adapter)
    return found


def merged_ends(start: Any, end: Any) -> tuple[nn.Module, nn.Module]:
    """Two models without adapters, which compute what these do."""
    if hasattr(end, "merge_and_unload") and start is end.get_base_model():
        # get_peft_model() has put the adapters into the very model that it was given.
        start = copy.deepcopy(end).unload()
    return merged(start), merged(end)


def merged(model: Any) -> nn.Module:
    return copy.deepcopy(model).merge_and_unload() if hasattr(model, "merge_and_unload") else model
