"""Which weights were moved on purpose: by our own methods, by ``load_state_dict``, or as the user says."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

# By id, because torch cannot swap a tensor that has a weak reference, as it does to move some models.
_moments: dict[int, int] = {}
_latest = 0


def now() -> int:
    return _latest


def allow(tensors: Iterable[Tensor]) -> None:
    global _latest
    _latest += 1
    for tensor in tensors:
        _moments[id(tensor)] = _latest


def intended_since(tensor: Tensor, moment: int) -> bool:
    return _moments.get(id(tensor), 0) > moment


def listen_to_loading(model: nn.Module) -> None:
    for module in model.modules():
        if module._parameters and not isinstance(hooks := module._load_state_dict_post_hooks, _Hooks):
            module._load_state_dict_post_hooks = _Hooks({**hooks, -1: _after_loading})


def _after_loading(module: nn.Module, _: object) -> None:
    allow(module.parameters(recurse=False))


class _Hooks(OrderedDict[int, Any]):
    """A copy or a pickle of the model does not get ours."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ([(key, hook) for key, hook in self.items() if hook is not _after_loading],)
