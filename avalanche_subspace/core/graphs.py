"""Building a graph that a measurement can rely on, and looking through it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Replacements = Mapping[Callable[..., Any], Callable[..., Tensor | None]]


class WholeGraph(TorchFunctionMode):
    """Inside, every operation keeps what its gradient needs, and some are replaced.

    That undoes activation checkpointing, whose second forward pass would come after the model's
    evaluation mode had ended. With ``exact``, the model's own autocast is undone too.
    """

    def __init__(self, replacements: Replacements | None = None, *, exact: bool = False) -> None:
        super().__init__()
        self._replacements, self._exact = replacements or {}, exact
        self._saved_sizes: dict[int, int] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, replacement = kwargs or {}, self._replacements.get(func)
        if self._exact and torch._C._is_any_autocast_enabled() and _all_in_full_precision(args):
            with torch._C._DisableAutocast():
                return self.__torch_function__(func, types, args, kwargs)
        # Being innermost, these hooks win over the checkpoint's.
        with torch.autograd.graph.saved_tensors_hooks(self._keep, lambda tensor: tensor):
            result = replacement(*args, **kwargs) if replacement else None
            return func(*args, **kwargs) if result is None else result

    @property
    def saved_bytes(self) -> int:
        """The size of what the graph holds."""
        return sum(self._saved_sizes.values())

    def _keep(self, tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            # A tensor subclass that wraps another has no address.
            self._saved_sizes[tensor.data_ptr() or id(tensor)] = tensor.nbytes
        return tensor.detach()


def _all_in_full_precision(args: Iterable[Any]) -> bool:
    dtypes = {argument.dtype for argument in args if isinstance(argument, Tensor)}
    return bool(dtypes) and dtypes.isdisjoint((torch.float16, torch.bfloat16))


def nodes_behind(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Each node of the graphs that computed ``tensors``, once."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending.extend(earlier for earlier, _ in node.next_functions)


def leaves_behind(tensors: Iterable[Tensor]) -> set[int]:
    """The ids of the trainable tensors that went into ``tensors``."""
    tensors = list(tensors)
    behind = {id(node.variable) for node in nodes_behind(tensors) if hasattr(node, "variable")}
    return behind | {id(tensor) for tensor in tensors if tensor.is_leaf}
