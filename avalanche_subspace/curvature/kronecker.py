"""Kronecker factors of linear and convolutional layers, and a diagonal for all other parameters."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace._flat import widened
from avalanche_subspace._isolation import full_precision, private_randomness
from avalanche_subspace.curvature import memory
from avalanche_subspace.curvature.graphs import WholeGraph, leaves_behind, nodes_behind
from avalanche_subspace.curvature.layers import Layer, factorable_layers
from avalanche_subspace.curvature.objective import Objective
from avalanche_subspace.curvature.sampling import output_passes
from avalanche_subspace.curvature.weights import Weights

Pass = Callable[[], Sequence[Tensor]]


@dataclass
class Moments:
    """Sums over samples. ``inputs`` and ``outputs`` are by layer, and ``diagonal`` by parameter."""

    layers: dict[str, Layer]
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    diagonal: dict[str, Tensor] = field(default_factory=dict)

    @property
    def sums(self) -> tuple[dict[str, Tensor], ...]:
        return self.inputs, self.outputs, self.diagonal


def check_room(weights: Weights, patterns: Sequence[str] | None, subject: str, copies: int = 3) -> None:
    """By default, for the sums, one task's terms and the eigenvectors."""
    weights.check_whole()
    shapes = [layer.shape for layer in factorable_layers(weights, weights.covered(patterns)).values()]
    needed = 4 * copies * sum(groups * (outputs**2 + inputs**2) for groups, outputs, inputs in shapes)
    memory.require(needed, weights.device, subject, "Choose fewer layers with parameters=.")


def fits(kept: Mapping[str, Any], module: nn.Module | None) -> bool:
    """Whether a layer's kept matrices could be this module's, which may have grown since."""
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or weight.ndim < 2 or (kept["bias"] and module.bias is None):  # type: ignore[union-attr]
        return False
    groups, outputs, inputs = Layer(module, kept["bias"]).shape
    sides = {"outputs": outputs, "inputs": inputs, "projector": inputs}
    return all(len(kept[key]) == groups and kept[key].shape[1] <= sides[key] for key in sides.keys() & kept)


def measure(
    objective: Objective,
    weights: Weights,
    patterns: Sequence[str] | None,
    samples: int,
    seed: int,
    with_bias: Container[str] = (),
) -> Moments:
    """The moments of the covered parameters. Layers ``with_bias`` get its column even if it is frozen."""
    chosen = weights.chosen(patterns)
    layers = {
        name: replace(layer, bias=layer.bias or name in with_bias)
        for name, layer in factorable_layers(weights, chosen).items()
    }
    with private_randomness(seed):
        moments = second_moments(layers, chosen, output_passes(objective, samples, seed))
    used = {id(p) for name in moments.outputs for p in layers[name].parameters}
    covered = weights.covered(patterns, used | {id(chosen[name]) for name in moments.diagonal})
    kept = set(map(id, covered.values()))
    names = [name for name in layers if name in moments.outputs and id(layers[name].module.weight) in kept]
    return Moments(
        {name: layers[name] for name in names},
        {name: moments.inputs[name] for name in names},
        {name: moments.outputs[name] for name in names},
        {name: moments.diagonal[name] for name in covered if name in moments.diagonal},
    )


def second_moments(
    layers: Mapping[str, Layer], parameters: Mapping[str, Tensor], passes: Sequence[Pass]
) -> Moments:
    """JᵀJ in factors, for the Jacobian J of the outputs that each of ``passes`` computes.

    That is the Gauss–Newton matrix of the squared change in the outputs. Each pass is carried back
    once, from random signs. A layer whose weight is also used outside it gets a diagonal, which
    counts every use. Under ``torch.distributed`` the sums are over all processes.
    """
    device = next(iter(parameters.values())).device
    moments = Moments(dict(layers))
    with full_precision(device):
        for forward in passes:
            if shared := _add_pass(moments, parameters, forward):
                return second_moments({n: layers[n] for n in layers if n not in shared}, parameters, passes)
    if dist.is_available() and dist.is_initialized():
        _add_other_processes(moments, device)
    if not all(total.isfinite().all() for part in moments.sums for total in part.values()):
        raise FloatingPointError("The curvature is not finite")
    return moments


def _add_pass(moments: Moments, parameters: Mapping[str, Tensor], forward: Pass) -> set[str]:
    """Adds nothing if it finds layers whose parameters are used outside them, and returns those."""
    layers = moments.layers
    with _recording(layers) as calls, torch.enable_grad(), WholeGraph():
        outputs = forward()
    reached = leaves_behind(outputs)
    if shared := {name for name, layer in layers.items() if reached & set(map(id, layer.parameters))}:
        return shared
    if not outputs:
        return set()
    with torch.enable_grad():
        probe = torch.stack([(widened(y) * torch.randn_like(y).sign()).sum() for y in outputs]).sum()
    others = {name: p for name, p in parameters.items() if id(p) in reached}
    calls = [call for call in calls if call[2].requires_grad]
    if not (sources := [*others.values(), *(output for _, _, output in calls)]):
        return set()
    gradients = torch.autograd.grad(probe, sources, retain_graph=True, allow_unused=True)
    # The signs are independent, so the products between samples vanish on average.
    for name, gradient in zip(others, gradients, strict=False):
        if gradient is not None:
            moments.diagonal[name] = widened(gradient.to_dense()).square() + moments.diagonal.get(name, 0)

    by_call = zip(calls, gradients[len(others) :], strict=True)
    found = [(*call, layers[call[0]].output_rows(by_y)) for call, by_y in by_call if by_y is not None]
    live = [rows.any(dim=2).any(dim=0) for *_, rows in found]
    if found and not torch.cat(live).all():
        opened = _gradients_through_open_gates(probe, [y for _, _, y, _ in found])
        for mask, (name, *_), by_y in zip(live, found, opened, strict=True):
            mask |= layers[name].output_rows(by_y).any(dim=2).any(dim=0)
    for (name, x, _, rows), mask in zip(found, live, strict=True):
        inputs = layers[name].input_rows(x)
        _add_gram(moments.inputs, name, inputs if mask.all() else inputs[:, mask])
        _add_gram(moments.outputs, name, rows)
    return set()


@contextmanager
def _recording(layers: Mapping[str, Layer]) -> Iterator[list[tuple[str, Tensor, Tensor]]]:
    """Each call's layer, input and output.

    During a call the layer has stand-ins for its parameters, so the real ones appear in the graph
    only if something else uses them.
    """
    calls: list[tuple[str, Tensor, Tensor]] = []

    def stand_in(own: dict[str, Tensor], module: Any, _: Any) -> None:
        module._parameters.update({key: tensor.detach().requires_grad_() for key, tensor in own.items()})

    def record(name: str, own: Any, module: nn.Module, arguments: Any, keywords: Any, y: Tensor) -> Tensor:
        module._parameters.update(own)
        [x] = (*arguments, *keywords.values())
        calls.append((name, x.detach(), y))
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


def _gradients_through_open_gates(probe: Tensor, sources: list[Tensor]) -> Sequence[Tensor]:
    """These are zero only at positions that are masked out, such as padding.

    A position behind a closed ReLU or a lost max pooling has no gradient either, but it would count
    after a small change of the weights.
    """

    def open_relu(_: Any, by_outputs: Any) -> Any:
        return by_outputs

    def open_pooling(by_inputs: Any, by_outputs: Any) -> Any:
        [by_x], by_y = by_inputs, by_outputs[0]
        if by_x is None or by_y is None or by_x.ndim < 4:
            return None
        return (by_x + F.interpolate(by_y, by_x.shape[2:]),)

    for node in nodes_behind([probe]):
        if node.name().startswith("ReluBackward"):
            node.register_hook(open_relu)
        elif node.name().startswith("MaxPool"):
            node.register_hook(open_pooling)
    return torch.autograd.grad(probe, sources, materialize_grads=True)


def _add_gram(totals: dict[str, Tensor], name: str, rows: Tensor) -> None:
    rows = widened(rows)
    totals[name] = rows.mT @ rows + totals.get(name, 0)


def _add_other_processes(moments: Moments, device: torch.device) -> None:
    """A process whose data never reached a layer adds zeros."""
    for totals in moments.sums:
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, {name: (total.shape, total.dtype) for name, total in totals.items()})
        for name, (shape, dtype) in sorted(
            {n: form for each in everyone for n, form in each.items()}.items()
        ):
            totals[name] = totals.get(name, torch.zeros(shape, dtype=dtype, device=device)).contiguous()
            dist.all_reduce(totals[name])
