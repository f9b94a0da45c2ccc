"""Which tensors a method protects. One that trains must be protected, or be free for a known reason."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from avalanche_subspace.core.data.structure import ModelStructure
from avalanche_subspace.core.optimizers import optimised_tensors
from avalanche_subspace.core.weights import Weights, child_name, is_selected, listed


def unprotected_parameters(
    weights: Weights,
    patterns: Sequence[str] | None,
    protected: set[int],
    treatment: Mapping[str, str],
    structure: ModelStructure,
) -> list[str]:
    """The trainable parameters whose id is not ``protected``, and that have no reason to be free.

    Free are those that ``patterns`` leave out, those that the old data was seen not to use, and heads.
    """
    accounted_for = protected | weights.task_heads(protected) | weights.growing_heads()
    unused = {name for name in structure.trainable_when_fitted if treatment.get(name) == "free"}
    return [
        name
        for name, parameter in weights.trainable(patterns).items()
        if id(parameter) not in accounted_for
        and name not in unused
        and not is_selected(name, structure.head_lists)
    ]


def refuse_unprotected(names: Sequence[str], method: str) -> None:
    if names:
        raise ValueError(
            f"{listed(names)} can train, and {method} does not protect {'them' if len(names) > 1 else 'it'}: "
            "new, renamed or frozen since the old data was measured, or deciding the outputs without a "
            "gradient from them. Call remember() on that data with the model as it is now, or freeze what "
            "must not train. To let a new head train freely, name the other layers in parameters=."
        )


def refuse_trained_non_parameters(weights: Weights, optimizer: Any, method: str) -> None:
    """Refuse an optimiser that trains a module's buffer or plain attribute, which no measurement covers."""
    others = set(map(id, optimised_tensors(optimizer))) - set(map(id, weights.model.parameters()))
    if not others:
        return
    for name, module in weights.modules().items():
        for key, value in (vars(module) | module._buffers).items():
            if id(value) in others:
                raise ValueError(
                    f"{child_name(name, key)} trains, and is no nn.Parameter, so {method} cannot protect it. "
                    "Make it one."
                )


def protected_statistics(
    weights: Weights, patterns: Sequence[str] | None, treatment: Mapping[str, str], structure: ModelStructure
) -> list[nn.Module]:
    """The selected layers with running statistics, except those of a task head or of a part added since."""
    layers = []
    for name, module in weights.modules().items():
        is_norm = isinstance(module, _NormBase) and module.track_running_stats
        if not (is_norm or name in structure.with_running_statistics):
            continue
        trainable = [child_name(name, key) for key, p in module.named_parameters() if p.requires_grad]
        if patterns is None:
            is_protected = not trainable or any(treatment.get(each, "free") != "free" for each in trainable)
        else:
            is_protected = any(is_selected(each, patterns) for each in (name, f"{name}.weight", *trainable))
        if is_protected:
            layers.append(module)
    return layers
