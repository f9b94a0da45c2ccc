"""Every tensor that trains is held, or is free for a stated reason. Anything else is an error."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch import Tensor

from avalanche_subspace.core.data.structure import Roles
from avalanche_subspace.core.weights import Weights, matches
from avalanche_subspace.methods.optimizers import tensors_of

_NAMED_AT_MOST = 6


def named(names: Sequence[str]) -> str:
    more = len(names) - _NAMED_AT_MOST
    return ", ".join(names[:_NAMED_AT_MOST]) + (f" and {more} more" if more > 0 else "")


def unaccounted(
    weights: Weights,
    patterns: Sequence[str] | None,
    held: Iterable[Tensor],
    unused: Collection[str],
    roles: Roles,
) -> list[str]:
    """Free are what ``patterns`` leave out, what the old data was seen to leave ``unused``, and new heads."""
    ids = set(map(id, held))
    ids |= weights.task_heads(ids) | weights.growing_heads()
    return [
        name
        for name, parameter in weights.chosen(patterns).items()
        if id(parameter) not in ids
        and name not in unused
        and not any(matches(name, each) for each in roles["heads"])
    ]


def refuse_unaccounted(names: Sequence[str], method: str) -> None:
    if names:
        raise ValueError(
            f"{named(names)} can train, and {method} does not hold {'them' if len(names) > 1 else 'it'}: "
            f"new, renamed or frozen since the old data was measured. Call remember() on that data with the "
            f"model as it is now, or freeze what must not train. To let a new head train freely, name the "
            f"other layers in parameters=."
        )


def refuse_loose_tensors(weights: Weights, optimizer: Any, method: str) -> None:
    """A module may train a buffer or a plain attribute, which no measurement covers."""
    trained = set(map(id, tensors_of(optimizer))) - set(map(id, weights.model.parameters()))
    for name, module in weights.modules().items() if trained else ():
        for key, value in (vars(module) | module._buffers).items():
            if id(value) in trained:
                place = f"{name}.{key}".lstrip(".")
                raise ValueError(
                    f"{place} trains, and is no nn.Parameter, so {method} cannot hold it. Make it one."
                )
