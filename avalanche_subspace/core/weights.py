"""A model's parameters by name: which of them a method covers, and names that outlast a wrapper."""

import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from avalanche_subspace.core.isolation import measuring
from avalanche_subspace.core.tensors import flatten

_ORIGINAL = "original_module."
Value = TypeVar("Value")
Patterns = str | Sequence[str] | None
# The parameters behind one name, and their shape when joined.
Group = tuple[list[Tensor], torch.Size]

# What torch.compile, activation checkpointing and PEFT put into names.
_WRAPPERS = r"_orig_mod|_checkpoint_wrapped_module|base_model\.model|base_layer|modules_to_save\.\w+"
_WRAPPER_NAMES = re.compile(rf"(^|(?<=\.))({_WRAPPERS})(\.|$)")


def as_patterns(parameters: Patterns) -> list[str] | None:
    if parameters is None:
        return None
    patterns = [parameters] if isinstance(parameters, str) else list(parameters)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError("parameters must be names or patterns, such as ['features.*'], or None for all")
    return patterns


def matches(name: str, pattern: str) -> bool:
    """A module's name stands for all that it holds."""
    return fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")


def is_selected(name: str, patterns: Sequence[str] | None) -> bool:
    return patterns is None or any(matches(name, pattern) for pattern in patterns)


class Weights:
    """The names are those of the bare model, whether or not it is compiled, distributed or adapted."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        bare: Any = model
        while hasattr(bare, "_orig_mod") or isinstance(bare, _DATA_PARALLEL):
            bare = bare.module if isinstance(bare, _DATA_PARALLEL) else bare._orig_mod
        self.model: nn.Module = bare

    @staticmethod
    def of(model: "nn.Module | Weights") -> "Weights":
        return model if isinstance(model, Weights) else Weights(model)

    @property
    def device(self) -> torch.device:
        return next((parameter.device for parameter in self.model.parameters()), torch.device("cpu"))

    def parameters(self) -> dict[str, Tensor]:
        named: dict[str, Tensor] = {}
        for name, parameter in self.model.named_parameters():
            # Wrappers inside wrappers would share a name.
            named[name if self._name(name) in named else self._name(name)] = parameter
        return named

    def buffers(self) -> dict[str, Tensor]:
        return {self._name(name): buffer for name, buffer in self.model.named_buffers()}

    def modules(self) -> dict[str, nn.Module]:
        return {self._name(name): module for name, module in self.model.named_modules()}

    def chosen(self, patterns: Sequence[str] | None) -> dict[str, Tensor]:
        """The trainable parameters that ``patterns`` name."""
        trainable = {name: p for name, p in self.parameters().items() if p.requires_grad}
        for pattern in patterns or ():
            if not any(matches(name, pattern) for name in trainable):
                raise ValueError(
                    f"parameters: {pattern!r} matches no trainable parameter. "
                    f"The model has {', '.join(trainable)}"
                )
        return {name: p for name, p in trainable.items() if is_selected(name, patterns)}

    def covered(self, patterns: Sequence[str] | None, used: set[int] | None = None) -> dict[str, Tensor]:
        """The chosen parameters with an id in ``used``. Without patterns, the task heads are left out."""
        chosen = self.chosen(patterns)
        used = set(map(id, chosen.values())) if used is None else used
        heads = self.task_heads(used) if patterns is None else set()
        covered = {name: p for name, p in chosen.items() if id(p) in used and id(p) not in heads}
        if not covered:
            raise ValueError(
                "There is no weight to work on: every parameter is frozen, unused on this data or part of a "
                "task head. Unfreeze a shared layer, or name the heads with parameters=."
            )
        return covered

    def task_heads(self, used: set[int]) -> set[int]:
        """The ids of the parameters that serve one task only, where the host knows them."""
        return set()

    def growing_heads(self) -> set[int]:
        """The ids of the parameters among which the host adds those of new classes."""
        return set()

    def measuring(self) -> AbstractContextManager[None]:
        return measuring(self.model)

    def tensors(self) -> dict[str, Tensor]:
        return self.parameters() | self.buffers()

    def aliases(self) -> dict[str, Tensor]:
        """The parameters, with a tied one under each of its names."""
        return {self._name(name): p for name, p in self.model.named_parameters(remove_duplicate=False)}

    def with_untied_copies(self, entries: Mapping[str, Value]) -> dict[str, Value]:
        """``entries`` by parameter, and the same for PEFT's trainable copy of one that is tied."""
        names, found = {id(p): name for name, p in self.parameters().items()}, {}
        for name, original in self.aliases().items():
            if (source := names[id(original)].replace(_ORIGINAL, "")) in entries and _ORIGINAL in name:
                found[name.replace(_ORIGINAL, "")] = entries[source]
        return found | dict(entries)

    def groups(self) -> dict[str, Group]:
        """The parameters under names that stay the same as the model grows."""
        return {name: ([p], p.shape) for name, p in self.parameters().items() if not nn.parameter.is_lazy(p)}

    def by_group(self, blocks: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Blocks of k × shape, from the parameters' names to the groups'."""
        return dict(blocks)

    def check_unsharded(self) -> None:
        """Refuse weights of which this process holds only a part."""
        kinds = {
            kind.__name__
            for part in (*self.model.modules(), *self.model.parameters())
            for kind in type(part).__mro__
        }
        if sharded := kinds & {"DTensor", "FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine"}:
            raise ValueError(
                f"The model's weights are sharded ({', '.join(sorted(sharded))}), and each layer is needed "
                "whole. Use one process or DistributedDataParallel."
            )
        if offloaded := [name for name, p in self.model.named_parameters() if p.is_meta]:
            raise ValueError(f"{offloaded[0]} is offloaded or has no values, and each layer is needed whole")

    def checksum(self) -> int:
        """It changes with any bit of a parameter or a buffer."""
        total = 0
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            if not nn.parameter.is_lazy(tensor):
                total = zlib.crc32(flatten([tensor]).cpu().view(torch.uint8).numpy().data, total)
        return total

    def _name(self, name: str) -> str:
        return _WRAPPER_NAMES.sub("", name).rstrip(".")


_DATA_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def are_initialised(parameters: Iterable[Tensor]) -> bool:
    """A lazy layer has no size before its first batch."""
    return not any(map(nn.parameter.is_lazy, parameters))
