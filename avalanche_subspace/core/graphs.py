"""Building an autograd graph that can be differentiated twice, and traversing autograd graphs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Maps a torch function to a substitute. A substitute returns None to fall back on the original.
Replacements = Mapping[Callable[..., Any], Callable[..., Tensor | None]]


class FullGraphMode(TorchFunctionMode):
    """A context that disables activation checkpointing and autocast, and substitutes some torch functions.

    Checkpointing would repeat the forward pass during the backward pass, after the model has left
    evaluation mode. Here every operation saves the tensors that its gradient needs instead.
    """

    def __init__(self, replacements: Replacements) -> None:
        super().__init__()
        self._replacements = replacements
        self._saved_sizes: dict[int, int] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._is_any_autocast_enabled() and _all_in_full_precision(args):
            with torch._C._DisableAutocast():
                return self.__torch_function__(func, types, args, kwargs)
        replacement = self._replacements.get(func)
        # The innermost hooks take precedence, so these override those of a checkpoint.
        with torch.autograd.graph.saved_tensors_hooks(self._save_tensor, lambda tensor: tensor):
            result = replacement(*args, **kwargs) if replacement else None
            return func(*args, **kwargs) if result is None else result

    @property
    def saved_bytes(self) -> int:
        """The total size of the tensors saved for the backward pass."""
        return sum(self._saved_sizes.values())

    def _save_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            # A tensor subclass that wraps another tensor has no address.
            self._saved_sizes[tensor.data_ptr() or id(tensor)] = tensor.nbytes
        return tensor.detach()


def _all_in_full_precision(args: Iterable[Any]) -> bool:
    dtypes = {argument.dtype for argument in args if isinstance(argument, Tensor)}
    return bool(dtypes) and dtypes.isdisjoint((torch.float16, torch.bfloat16))


def graph_nodes(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Yield each node of the autograd graphs that computed ``tensors``, once."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending.extend(earlier for earlier, _ in node.next_functions)


def graph_leaves(tensors: Iterable[Tensor]) -> set[int]:
    """The ids of the leaf tensors, such as trainable parameters, that ``tensors`` depend on."""
    tensors = list(tensors)
    behind = {id(node.variable) for node in graph_nodes(tensors) if hasattr(node, "variable")}
    return behind | {id(tensor) for tensor in tensors if tensor.is_leaf}
