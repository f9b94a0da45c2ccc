"""What a pass or two show of a model, where no list of layers could."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_leaves

from avalanche_subspace.core.data.objective import Objective, Pass
from avalanche_subspace.core.data.sampling import output_passes
from avalanche_subspace.core.graphs import leaves_behind
from avalanche_subspace.core.isolation import private_randomness
from avalanche_subspace.core.weights import Weights

Buffers = dict[str, dict[str, Tensor]]


class Roles(TypedDict):
    """What a task's data has shown of a model's parts, by name.

    Attributes:
        idle: the parameters that trained then. If one has no curvature, it does not matter to the task.
        heads: the lists of heads.
        statistics: the modules of the user's own that gather statistics.
    """

    idle: list[str]
    heads: list[str]
    statistics: list[str]


def roles_in(weights: Weights, objective: Objective, seed: int) -> Roles:
    passes = output_passes(objective, 2 * objective.batch_size * objective.row_size, seed).each
    with private_randomness(seed):
        return Roles(
            idle=list(weights.chosen(None)),
            heads=head_lists(weights, passes[0]),
            statistics=gathering_statistics(weights, passes),
        )


@torch.no_grad()
def rows_are_independent(run: Callable[[Any], Sequence[Tensor]], pair: Callable[[], tuple[Any, Any]]) -> bool:
    """``pair`` gives two batches that differ in the first half of their rows.

    The other half must not mind.
    """
    try:
        outputs = zip(*map(run, pair()), strict=True)
        return all(
            torch.allclose(a[len(a) // 2 :], b[len(b) // 2 :], 1e-3, 1e-5, equal_nan=True) for a, b in outputs
        )
    except Exception:  # Whatever the model makes of such a batch, it does not take it.
        return False


def head_lists(weights: Weights, run: Pass) -> list[str]:
    """The lists and dictionaries whose members run last and side by side, so that a new one is a new head."""
    modules = weights.modules()
    lists = {
        name: m for name, m in modules.items() if isinstance(m, nn.ModuleList | nn.ModuleDict) and len(m)
    }
    if not lists:
        return []
    inside, begun = {name: set(each.modules()) for name, each in lists.items()}, set[str]()

    def before(module: nn.Module, inputs: Any) -> None:
        for name in list(lists):
            if module not in inside[name]:
                if name in begun and module._parameters:
                    del lists[name]
            elif name in begun and module in lists[name].children():
                behind = leaves_behind(x for x in tree_leaves(inputs) if isinstance(x, Tensor))
                if not behind.isdisjoint(map(id, lists[name].parameters())):
                    del lists[name]
            else:
                begun.add(name)

    with ExitStack() as stack, torch.enable_grad():
        for module in weights.model.modules():
            stack.enter_context(module.register_forward_pre_hook(before))
        run()
    return list(lists)


def with_own_buffers(weights: Weights) -> dict[str, nn.Module]:
    """The modules that save real numbers which are no parameters."""
    return {name: module for name, module in weights.modules().items() if saved_buffers(module)}


def saved_buffers(module: nn.Module) -> dict[str, Tensor]:
    own = module.named_buffers(recurse=False)
    return {
        key: b for key, b in own if b.is_floating_point() and key not in module._non_persistent_buffers_set
    }


@contextmanager
def buffers_in_training(modules: Mapping[str, nn.Module]) -> Iterator[Buffers]:
    """In the passes inside, these modules alone are in training mode, and update the copies that it gives."""
    copies = {name: {key: b.clone() for key, b in saved_buffers(m).items()} for name, m in modules.items()}

    def before(name: str, module: nn.Module, _: Any) -> None:
        module._buffers.update(copies[name])
        module.training = True

    def after(name: str, module: nn.Module, *_: Any) -> None:
        copies[name], module.training = saved_buffers(module), False

    with ExitStack() as stack, torch.no_grad():
        for name, module in modules.items():
            stack.enter_context(module.register_forward_pre_hook(partial(before, name), prepend=True))
            stack.enter_context(module.register_forward_hook(partial(after, name)))
        yield copies


def gathering_statistics(weights: Weights, passes: Sequence[Pass]) -> list[str]:
    """The modules besides torch's normalisations whose buffers follow the data that they train on."""
    modules = {name: m for name, m in with_own_buffers(weights).items() if not isinstance(m, _NormBase)}
    outcomes = []
    for some in (passes[:1], passes[1:2]) if modules else ():
        with buffers_in_training(modules) as buffers:
            for run in some:
                run()
        outcomes.append(buffers)
    return [
        name for name in modules if not all(map(torch.equal, *(each[name].values() for each in outcomes)))
    ]
