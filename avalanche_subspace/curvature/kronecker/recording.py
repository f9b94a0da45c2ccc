"""What goes into and comes out of each layer in a forward pass, and which positions count."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace._graphs import nodes_behind
from avalanche_subspace.curvature.kronecker.layers import Layer


class Call(NamedTuple):
    name: str
    layer: Layer
    input: Tensor
    output: Tensor


@contextmanager
def recorded_calls(layers: Mapping[str, Layer]) -> Iterator[list[Call]]:
    """The list fills as the layers are called.

    During a call the layer has stand-ins for its parameters, so the real ones appear in the graph
    only if something else uses them.
    """
    calls: list[Call] = []

    def stand_in(own: dict[str, Tensor], module: Any, _: Any) -> None:
        module._parameters.update({key: tensor.detach().requires_grad_() for key, tensor in own.items()})

    def record(name: str, own: Any, module: nn.Module, arguments: Any, keywords: Any, y: Tensor) -> Tensor:
        module._parameters.update(own)
        x = arguments[0] if arguments else next(iter(keywords.values()))
        calls.append(Call(name, layers[name], x.detach(), y))
        return y.clone()  # The next operation may work in place.

    with ExitStack() as stack:
        for name, layer in layers.items():
            module, mine = layer.module, set(map(id, layer.parameters))
            own = {key: tensor for key, tensor in module._parameters.items() if id(tensor) in mine}
            stack.callback(module._parameters.update, own)
            stack.enter_context(module.register_forward_pre_hook(partial(stand_in, own)))
            after = partial(record, name, own)
            stack.enter_context(module.register_forward_hook(after, with_kwargs=True, prepend=True))
        yield calls


def counted_rows(probe: Tensor, gradients: Sequence[tuple[Call, Tensor]]) -> list[Tensor]:
    """For each call and the rows of its output's gradient, a mask that is False where a position is padding.

    A position behind a closed ReLU or a lost max pooling has no gradient either, but it would count
    after a small change of the weights. So those gates are opened for a second look.
    """
    masks = [_is_nonzero(rows) for _, rows in gradients]
    doubtful = [(call, mask) for (call, _), mask in zip(gradients, masks, strict=True) if not mask.all()]
    if doubtful and _open_gates(probe):
        opened = torch.autograd.grad(probe, [call.output for call, _ in doubtful], materialize_grads=True)
        for (call, mask), gradient in zip(doubtful, opened, strict=True):
            mask |= _is_nonzero(call.layer.output_rows(gradient))
    return masks


def _is_nonzero(rows: Tensor) -> Tensor:
    return (rows.amax(dim=(0, 2)) != 0) | (rows.amin(dim=(0, 2)) != 0)


def _open_gates(probe: Tensor) -> bool:
    """Returns whether there were any."""

    def open_relu(_: Any, by_outputs: Any) -> Any:
        return by_outputs

    def open_pooling(by_inputs: Any, by_outputs: Any) -> Any:
        [by_x], by_y = by_inputs, by_outputs[0]
        if by_x is None or by_y is None or by_x.ndim < 4:
            return None
        return (by_x + F.interpolate(by_y, by_x.shape[2:]),)

    openers = {"ReluBackward": open_relu, "MaxPool": open_pooling}
    gates = [
        (n, hook)
        for n in nodes_behind([probe])
        for kind, hook in openers.items()
        if n.name().startswith(kind)
    ]
    for node, hook in gates:
        node.register_hook(hook)
    return bool(gates)
