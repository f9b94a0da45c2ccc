"""Finding out from a forward pass or two which of a model's parts are heads, or gather statistics."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_leaves

from avalanche_subspace.core.data.objective import Objective, Pass
from avalanche_subspace.core.data.sampling import output_passes
from avalanche_subspace.core.graphs import graph_leaves
from avalanche_subspace.core.isolation import private_randomness, replaced
from avalanche_subspace.core.state import StateDict
from avalanche_subspace.core.weights import Weights

# By module name, and then by the buffer's own name.
Buffers = dict[str, dict[str, Tensor]]


@dataclass(frozen=True)
class ModelStructure:
    """What a task's data has shown of a model's parts, by name.

    Attributes:
        trainable_when_fitted: the parameters that were trainable when the task was measured. If one of them
            has no curvature, the task does not use it. So those are left out that decide the outputs without
            having a gradient from them.
        head_lists: the ``ModuleList`` and ``ModuleDict`` modules that hold heads.
        with_running_statistics: the modules besides torch's normalisations that gather statistics.
    """

    trainable_when_fitted: list[str] = field(default_factory=list)
    head_lists: list[str] = field(default_factory=list)
    with_running_statistics: list[str] = field(default_factory=list)

    @staticmethod
    def observe(weights: Weights, objective: Objective, seed: int) -> "ModelStructure":
        two_batches = output_passes(objective, 2 * objective.batch_size * objective.row_size, seed).each
        with private_randomness(seed):
            unmeasurable = _deciding_without_gradient(weights, two_batches[0])
            return ModelStructure(
                trainable_when_fitted=[name for name in weights.trainable() if name not in unmeasurable],
                head_lists=_head_lists(weights, two_batches[0]),
                with_running_statistics=_with_running_statistics(weights, two_batches),
            )

    def state_dict(self) -> StateDict:
        """The keys belong to the stored format."""
        return {
            "idle": self.trainable_when_fitted,
            "heads": self.head_lists,
            "statistics": self.with_running_statistics,
        }

    @staticmethod
    def from_state_dict(state: StateDict) -> "ModelStructure":
        return ModelStructure(state["idle"], state["heads"], state["statistics"])


@torch.no_grad()
def rows_are_independent(run: Callable[[Any], Sequence[Tensor]], pair: Callable[[], tuple[Any, Any]]) -> bool:
    """Whether a sample's outputs are the same whatever else its batch holds.

    ``pair`` gives two batches that differ in the first half of their rows, and ``run`` a batch's outputs.
    """
    try:
        first, second = map(run, pair())
        return all(
            torch.allclose(a[len(a) // 2 :], b[len(b) // 2 :], rtol=1e-3, atol=1e-5, equal_nan=True)
            for a, b in zip(first, second, strict=True)
        )
    except Exception:  # A model that cannot take such a batch must not be given one later.
        return False


def _deciding_without_gradient(weights: Weights, run: Pass) -> set[str]:
    """The parameters that change the outputs, but only through a choice such as a top-k, or a ``detach``."""
    with torch.enable_grad():
        in_graph = graph_leaves(run())
    outside = {
        name: parameter
        for name, parameter in weights.trainable().items()
        if id(parameter) not in in_graph and not nn.parameter.is_lazy(parameter)
    }
    if not outside:
        return set()

    @torch.no_grad()
    def outputs_with_random(names: Iterable[str]) -> Sequence[Tensor]:
        with ExitStack() as stack:
            for name in names:
                stack.enter_context(replaced(outside[name], "data", torch.randn_like(outside[name])))
            return run()

    expected = outputs_with_random([])

    def deciding(names: list[str]) -> set[str]:
        found = outputs_with_random(names)
        pairs = zip(found, expected, strict=False)
        if all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-2, atol=1e-4) for a, b in pairs):
            return set()
        half = len(names) // 2
        return deciding(names[:half]) | deciding(names[half:]) if half else set(names)

    return deciding(list(outside))


def _head_lists(weights: Weights, run: Pass) -> list[str]:
    """The containers whose members run last and side by side, so that a new member is a new head."""
    containers = (nn.ModuleList, nn.ModuleDict)
    candidates = {name: m for name, m in weights.modules().items() if isinstance(m, containers) and len(m)}
    if not candidates:
        return []
    members = {name: set(container.modules()) for name, container in candidates.items()}
    started: set[str] = set()

    def before_call(module: nn.Module, inputs: Any) -> None:
        for name, container in list(candidates.items()):
            if module not in members[name]:
                if name in started and module._parameters:  # A layer runs after the container.
                    del candidates[name]
            elif name in started and module in container.children():
                upstream = graph_leaves(x for x in tree_leaves(inputs) if isinstance(x, Tensor))
                if not upstream.isdisjoint(map(id, container.parameters())):  # One member feeds another.
                    del candidates[name]
            else:
                started.add(name)

    with ExitStack() as stack, torch.enable_grad():
        for module in weights.model.modules():
            stack.enter_context(module.register_forward_pre_hook(before_call))
        run()
    return list(candidates)


def _with_running_statistics(weights: Weights, passes: Sequence[Pass]) -> list[str]:
    """The modules whose buffers end differently after one batch than after another."""
    modules = {name: m for name, m in with_float_buffers(weights).items() if not isinstance(m, _NormBase)}
    if not modules:
        return []

    def buffers_after(runs: Sequence[Pass]) -> Buffers:
        with buffers_in_training(modules) as buffers:
            for run in runs:
                run()
        return buffers

    first = buffers_after(passes[:1])
    second = buffers_after(passes[1:2])
    return [
        name for name in modules if not all(map(torch.equal, first[name].values(), second[name].values()))
    ]


def with_float_buffers(weights: Weights) -> dict[str, nn.Module]:
    return {name: module for name, module in weights.modules().items() if float_buffers(module)}


def float_buffers(module: nn.Module) -> dict[str, Tensor]:
    """The module's own floating-point buffers that its state dict holds."""
    return {
        key: buffer
        for key, buffer in module.named_buffers(recurse=False)
        if buffer.is_floating_point() and key not in module._non_persistent_buffers_set
    }


@contextmanager
def buffers_in_training(modules: Mapping[str, nn.Module]) -> Iterator[Buffers]:
    """Copies of these modules' buffers, which the passes inside update as training would.

    Only these modules are in training mode, and only during their own calls.
    """
    copies = {name: {key: b.clone() for key, b in float_buffers(m).items()} for name, m in modules.items()}

    def before_call(name: str, module: nn.Module, _: Any) -> None:
        module._buffers.update(copies[name])
        module.training = True

    def after_call(name: str, module: nn.Module, *_: Any) -> None:
        copies[name] = float_buffers(module)
        module.training = False

    with ExitStack() as stack, torch.no_grad():
        for name, module in modules.items():
            stack.enter_context(module.register_forward_pre_hook(partial(before_call, name), prepend=True))
            stack.enter_context(module.register_forward_hook(partial(after_call, name)))
        yield copies
