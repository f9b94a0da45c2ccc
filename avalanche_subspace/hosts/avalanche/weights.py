"""A model's parameters by name, for models with Avalanche's task heads and cosine heads."""

from collections.abc import Container, Iterator, Mapping
from contextlib import AbstractContextManager

import torch
from avalanche.models import IncrementalClassifier, MultiHeadClassifier, MultiTaskModule
from avalanche.models.cosine_layer import CosineIncrementalClassifier
from torch import Tensor, nn

from avalanche_subspace.core.weights import StackedParameter, Weights, child_name
from avalanche_subspace.hosts.avalanche.strategy import measuring
from avalanche_subspace.models.incremental import IncrementalNetwork


class AvalancheWeights(Weights):
    """``Weights`` that know Avalanche's heads. The names are exactly those of ``strategy.model``."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def task_heads(self, used: set[int]) -> set[int]:
        """Avalanche's task heads, and a ``MultiTaskModule``'s own collection of which only some run."""
        heads: set[int] = set()
        for module in self.model.modules():
            if isinstance(module, MultiHeadClassifier):
                heads.update(map(id, module.parameters()))
            elif isinstance(module, MultiTaskModule):
                for group in module.children():
                    if isinstance(group, nn.ModuleDict | nn.ModuleList) and _has_idle_member(group, used):
                        heads.update(map(id, group.parameters()))
        return heads

    def growing_heads(self) -> set[int]:
        heads: set[int] = set()
        for module in self.model.modules():
            if isinstance(module, IncrementalClassifier | CosineIncrementalClassifier):
                heads.update(map(id, module.parameters()))
            elif isinstance(module, IncrementalNetwork):
                heads.update(map(id, module.class_parameters()))
        return heads

    def measuring(self) -> AbstractContextManager[None]:
        return measuring(self.model)

    def groups(self) -> dict[str, StackedParameter]:
        groups = super().groups()
        for name, halves in self._split_heads(groups):
            parameters = {half: groups.pop(half).parameters[half] for half in halves}
            groups[name] = StackedParameter(parameters, torch.cat(list(parameters.values())).shape)
        return groups

    def by_group(self, tensors: Mapping[str, Tensor], dim: int = 0) -> dict[str, Tensor]:
        joined = dict(tensors)
        for name, halves in self._split_heads(tensors):
            joined[name] = torch.cat([joined.pop(half) for half in halves], dim=dim)
        return joined

    def _split_heads(self, names: Container[str]) -> Iterator[tuple[str, list[str]]]:
        """A growing cosine head splits its weight into two of other names, and moves rows between them."""
        for name, module in self.model.named_modules():
            if isinstance(module, CosineIncrementalClassifier):
                head = child_name(name, "fc")
                halves = [f"{head}.fc1.weight", f"{head}.fc2.weight"]
                if all(half in names for half in halves):
                    yield f"{head}.weight", halves

    def bare_name(self, name: str) -> str:
        return name


def _has_idle_member(group: nn.Module, used: set[int]) -> bool:
    members = ([id(p) for p in member.parameters() if p.requires_grad] for member in group.children())
    return any(member and used.isdisjoint(member) for member in members)
