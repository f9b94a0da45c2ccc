"""Keeping BatchNorm's running statistics as they are, in a loop that calls ``model.train()``."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from avalanche_subspace.core.weights import Weights, matches


def norms_to_hold(
    weights: Weights, patterns: Sequence[str] | None, treatment: Mapping[str, str], others: Sequence[str]
) -> list[nn.Module]:
    """The chosen normalisations and ``others``, except those of a task head or of a part added since."""
    held: list[nn.Module] = []
    for name, module in weights.modules().items():
        if name in others or (isinstance(module, _NormBase) and module.track_running_stats):
            own = [f"{name}.{key}".lstrip(".") for key, p in module.named_parameters() if p.requires_grad]
            if patterns is None:
                chosen = not own or any(treatment.get(each, "free") != "free" for each in own)
            else:
                chosen = any(matches(each, p) for each in (name, f"{name}.weight", *own) for p in patterns)
            held += [module] * chosen
    return held


class _StaysInEvaluation:
    """Stands in for one layer's ``train``. A copy or a pickle of the model gets the usual one back."""

    def __init__(self, norm: nn.Module) -> None:
        self._norm = norm

    def __call__(self, mode: bool = True) -> nn.Module:
        return type(self._norm).train(self._norm, False)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self._norm).train, self._norm)


def hold(norm: nn.Module) -> None:
    vars(norm)["train"] = _StaysInEvaluation(norm)
    norm.eval()


def release(norm: nn.Module, training: bool) -> None:
    vars(norm).pop("train", None)
    norm.train(training)
