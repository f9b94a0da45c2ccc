"""What a method must know of an optimiser: which others it wraps, and whether it has weights of its own."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def with_inner(optimizer: Any) -> Iterator[Any]:
    """A wrapper such as SAM may step these without its own ``step``."""
    yield optimizer
    for value in list(vars(optimizer).values()):
        if isinstance(value, Optimizer) and value is not optimizer:
            yield from with_inner(value)


def tensors_of(optimizer: Any) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def refuse_second_weights(optimizer: Any, method: str) -> None:
    """Accelerate's wrapper only passes ``eval`` on."""
    for each in with_inner(optimizer):
        if callable(getattr(each, "eval", None)) and not type(each).__module__.startswith("accelerate."):
            raise ValueError(
                f"{type(each).__name__} keeps weights of its own, which its eval() puts into the model with "
                f"steps that {method} has not filtered. Use an optimiser that trains the model's own weights."
            )


class MasterCopies:
    """An optimiser that steps a copy of the weights would bring back, next time, what was filtered out.

    Such a copy is known by being equal to weights that have just moved, which is looked for ever more rarely.
    """

    def __init__(self) -> None:
        self._keys: set[str] = set()
        self._steps = 0

    @contextmanager
    def following(self, optimizer: Any, before: dict[Tensor, Tensor]) -> Iterator[None]:
        """The copies get what is done to the weights inside."""
        self._steps += 1
        if self._steps.bit_count() == 1:
            for weight, key, value in _shaped_like(optimizer, before):
                if torch.equal(value.to(weight), weight) and not torch.equal(weight, before[weight]):
                    self._keys.add(key)
        found = _shaped_like(optimizer, before) if self._keys else ()
        copies = [(weight, weight.clone(), value) for weight, key, value in found if key in self._keys]
        yield
        for weight, unfiltered, value in copies:
            correction = weight.to(value) - unfiltered.to(value)
            value += correction * (value.to(weight) == unfiltered).to(value)


def _shaped_like(optimizer: Any, weights: Iterable[Tensor]) -> Iterator[tuple[Tensor, str, Tensor]]:
    states = {id(state): state for each in with_inner(optimizer) if (state := getattr(each, "state", None))}
    for state in states.values():
        for weight in weights:
            for key, value in state.get(weight, {}).items():
                if isinstance(value, Tensor) and value.shape == weight.shape and not value.is_sparse:
                    yield weight, key, value
