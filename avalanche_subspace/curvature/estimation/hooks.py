"""What goes into each layer and what comes back to it, without holding either longer than training does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace.core.graphs import nodes_behind
from avalanche_subspace.curvature.layers import Layer

# It gets the layer's name, a token for this call of it, its input, and the gradient by its output.
Listener = Callable[[str, object, Tensor, Tensor], None]


class Taps:
    """The layers that a forward pass has called, in ``called``."""

    def __init__(self) -> None:
        self.called: list[str] = []
        self.anchor = torch.zeros((), requires_grad=True)
        self.listener: Listener | None = None

    def carry_back(
        self,
        outputs: Sequence[Tensor],
        directions: Sequence[Tensor],
        listener: Listener,
        others: Sequence[Tensor] = (),
    ) -> Sequence[Tensor | None]:
        """The ``listener`` hears of each call on the way. Returns the gradients by the ``others``."""
        self.listener = listener
        try:
            return torch.autograd.grad(
                outputs, [self.anchor, *others], directions, retain_graph=True, allow_unused=True
            )[1:]
        finally:
            self.listener = None


class _Tap(torch.autograd.Function):
    """It saves the input as any operation does, so activation checkpointing computes it again."""

    @staticmethod
    def forward(context: Any, y: Tensor, x: Tensor, anchor: Tensor, taps: Taps, name: str) -> Tensor:
        context.save_for_backward(x)
        context.set_materialize_grads(False)
        context.taps, context.layer, context.token = taps, name, object()
        return y.clone()  # The next operation may work in place.

    @staticmethod
    def backward(context: Any, by_y: Tensor | None) -> tuple[Tensor | None, ...]:
        if by_y is not None and context.taps.listener:
            context.taps.listener(context.layer, context.token, *context.saved_tensors, by_y)
        return by_y, None, None, None, None


@contextmanager
def tapped(layers: Mapping[str, Layer]) -> Iterator[Taps]:
    """During a call the layer has stand-ins for its parameters.

    So the real ones appear in the graph only if something else uses them.
    """
    taps = Taps()

    def stand_in(own: dict[str, Tensor], module: Any, _: Any) -> None:
        module._parameters.update({key: tensor.detach() for key, tensor in own.items()})

    def record(
        name: str, own: Any, module: nn.Module, arguments: Any, keywords: Any, y: Tensor | None
    ) -> Any:
        module._parameters.update(own)
        if y is None:  # Activation checkpointing ends its second pass with an exception.
            return None
        taps.called.append(name)
        x = arguments[0] if arguments else next(iter(keywords.values()))
        return _Tap.apply(y, x.detach(), taps.anchor, taps, name)

    with ExitStack() as stack:
        for name, layer in layers.items():
            module, mine = layer.module, set(map(id, layer.parameters))
            own = {key: tensor for key, tensor in module._parameters.items() if id(tensor) in mine}
            stack.callback(module._parameters.update, own)
            stack.enter_context(module.register_forward_pre_hook(partial(stand_in, own)))
            after = partial(record, name, own)
            stack.enter_context(
                module.register_forward_hook(after, with_kwargs=True, prepend=True, always_call=True)
            )
        yield taps


def is_nonzero(rows: Tensor) -> Tensor:
    return (rows.amax(dim=(0, 2)) != 0) | (rows.amin(dim=(0, 2)) != 0)


def gates_behind(outputs: Sequence[Tensor]) -> list[Callable[[], Any]]:
    """For each ReLU and max pooling, a function after which it lets every gradient through.

    A position behind a closed one has no gradient, as padding has none. But it would count after a small
    change of the weights.
    """

    def open_relu(_: Any, by_outputs: Any) -> Any:
        return by_outputs

    def open_pooling(by_inputs: Any, by_outputs: Any) -> Any:
        [by_x], by_y = by_inputs, by_outputs[0]
        if by_x is None or by_y is None or by_x.ndim < 4:
            return None
        return (by_x + F.interpolate(by_y, by_x.shape[2:]),)

    openers = {"ReluBackward": open_relu, "MaxPool": open_pooling}
    return [
        partial(node.register_hook, hook)
        for node in nodes_behind(outputs)
        for kind, hook in openers.items()
        if node.name().startswith(kind)
    ]
