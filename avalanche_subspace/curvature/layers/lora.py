"""PEFT's LoRA layers, known by their attributes so that PEFT need not be installed."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from avalanche_subspace.core.weights import Weights


@dataclass(frozen=True)
class LoRA:
    """The frozen layer ``base`` acts as if ``scale``·``up``·``down`` were added to its weight."""

    base: nn.Module
    down: Tensor
    up: Tensor
    scale: float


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
        # One that adapts a bare parameter, such as a mixture's experts, counts as any other module.
        is_lora = isinstance(getattr(layer, "lora_A", None), nn.ModuleDict) and not hasattr(
            layer, "parameter_name"
        )
        if is_lora and hasattr(layer, "base_layer"):
            for key in layer.lora_A:
                adapter = LoRA(
                    layer.base_layer, layer.lora_A[key].weight, layer.lora_B[key].weight, layer.scaling[key]
                )
                if ids & {id(adapter.down), id(adapter.up)}:
                    found.setdefault(names[id(adapter.base)], []).append(adapter)
    return found


def is_adapted(model: Any) -> bool:
    return hasattr(model, "merge_and_unload")


def merged(model: Any) -> nn.Module:
    """A model without adapters, which computes what this one does."""
    return independent_copy(model).merge_and_unload() if is_adapted(model) else model


def before_adapting(model: Any) -> nn.Module:
    """The model that was given to ``get_peft_model``, which has put the adapters into that very one."""
    for config in model.peft_config.values():
        start, bias = getattr(config, "init_lora_weights", True), getattr(config, "bias", "none")
        if start not in (True, False, "gaussian", "eva", "orthogonal") or bias != "none":
            raise ValueError(
                f"start is the model inside end, whose own weights init_lora_weights={start!r} and "
                f"bias={bias!r} have changed. Take start = copy.deepcopy(model) before adapting it."
            )
    twin: Any = independent_copy(model)
    for wrapper in twin.modules():
        for trained in (
            getattr(wrapper, "modules_to_save", {}).values() if hasattr(wrapper, "original_module") else ()
        ):
            trained.load_state_dict(wrapper.original_module.state_dict())
    return twin.unload()


def independent_copy(model: Any) -> Any:
    """Trainers replace ``forward`` by a closure, which would go on calling the original's layers."""
    kept = (value for module in model.modules() for value in vars(module).values())
    twin = copy.deepcopy(model, {id(t): t.detach() for t in kept if isinstance(t, Tensor) and not t.is_leaf})
    for module in twin.modules():
        if getattr(vars(module).get("forward"), "__closure__", None):
            del module.forward
            vars(module).pop("_original_forward", None)
    return twin
