"""Two versions of one model: making them comparable, and refusing any other pair."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from avalanche_subspace.core.isolation import replaced
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.curvature.layers.lora import before_adapting, is_adapted, merged


def is_inside(start: nn.Module, end: Any) -> bool:
    """PEFT puts its adapters into the very model that it is given."""
    return is_adapted(end) and start is end.get_base_model()


def without_adapters(start: nn.Module, end: nn.Module) -> tuple[nn.Module, nn.Module]:
    return before_adapting(end) if is_inside(start, end) else merged(start), merged(end)


def check_related(start: Weights, end: Weights) -> None:
    start.check_unsharded()
    end.check_unsharded()
    later = end.aliases()
    for name, parameter in start.parameters().items():
        if (
            name not in later
            or later[name].ndim != parameter.ndim
            or any(map(int.__lt__, later[name].shape, parameter.shape))
        ):
            raise ValueError(
                f"start has {name} of shape {tuple(parameter.shape)}, which end lacks or has in a smaller "
                "size. This needs two versions of one model."
            )
        is_shared = later[name] is parameter or later[name].data_ptr() == parameter.data_ptr() != 0
        if is_shared and later[name].requires_grad:
            raise ValueError(
                f"start and end share {name}, so training has moved it in both. Take start = "
                "copy.deepcopy(model) before training, or freeze what they share."
            )


@contextmanager
def untied(start: Weights, end: Weights) -> Iterator[None]:
    """What is tied in ``start`` and not in ``end`` has a curvature for each of its uses."""
    later, modules = end.parameters(), start.modules()
    with ExitStack() as stack:
        for name, parameter in start.aliases().items():
            if name in later and name not in start.parameters():
                owner, _, key = name.rpartition(".")
                stack.enter_context(replaced(modules[owner], key, nn.Parameter(parameter.detach())))
        yield
