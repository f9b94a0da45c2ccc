"""Modules that apply their matrices inside one fused operation, where no hook can see them.

Each such matrix is shown to K-FAC as a linear layer of its own. While curvature is measured, the module runs
an equivalent forward pass that calls those layers.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

from torch import nn

from avalanche_subspace.core.weights import Weights, child_name
from avalanche_subspace.curvature.layers import attention, recurrent


class FusedKind(Protocol):
    """What the file of each kind of fused module defines."""

    def matrices(self, module: nn.Module) -> dict[str, str | None]:
        """The names of the module's matrices and of their biases, or nothing if it is of another kind."""

    @property
    def forward(self) -> Callable[..., Any]:
        """``forward(module, layers, *inputs)``, where ``layers`` has a linear layer for each matrix."""


FUSED_KINDS: tuple[FusedKind, ...] = (recurrent, attention)


class InnerLinear(nn.Linear):
    """One matrix of a fused module, with its bias. It shares them, and is no part of the model."""

    owner: nn.Module

    def __init__(self, owner: nn.Module, weight: str, bias: str | None) -> None:
        nn.Module.__init__(self)
        vars(self)["owner"] = owner  # An assignment would make it a submodule.
        self.key = weight
        self._parameters["weight"] = getattr(owner, weight)
        self._parameters["bias"] = getattr(owner, bias, None) if bias else None


def with_inner_layers(weights: Weights) -> dict[str, nn.Module]:
    """The model's modules, and a linear layer under the name of each fused module's matrix."""
    modules = {}
    for name, module in weights.modules().items():
        modules[name] = module
        for kind in FUSED_KINDS:
            for weight, bias in kind.matrices(module).items():
                modules[child_name(name, weight)] = InnerLinear(module, weight, bias)
    return modules


@contextmanager
def unfused(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Inside, the owner of each ``InnerLinear`` among these layers calls it."""
    by_owner: dict[nn.Module, dict[str, InnerLinear]] = {}
    for layer in layers:
        if isinstance(layer, InnerLinear):
            by_owner.setdefault(layer.owner, {})[layer.key] = layer
    with ExitStack() as stack:
        for owner, given in by_owner.items():
            [kind] = [kind for kind in FUSED_KINDS if kind.matrices(owner)]
            inner = {
                weight: InnerLinear(owner, weight, bias) for weight, bias in kind.matrices(owner).items()
            }
            vars(owner)["forward"] = partial(kind.forward, owner, inner | given)
            stack.callback(vars(owner).pop, "forward")
        yield
