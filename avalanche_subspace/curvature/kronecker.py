"""Kronecker factors of linear and convolutional layers, and a diagonal for all other parameters."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from avalanche_subspace._flat import widened
from avalanche_subspace._isolation import full_precision, private_randomness
from avalanche_subspace._progress import with_progress
from avalanche_subspace.curvature import lowrank, memory
from avalanche_subspace.curvature.graphs import WholeGraph, leaves_behind
from avalanche_subspace.curvature.layers import Layer, factorable_layers
from avalanche_subspace.curvature.lora import adapters_of
from avalanche_subspace.curvature.lowrank import SecondMoment
from avalanche_subspace.curvature.objective import Pass
from avalanche_subspace.curvature.recording import Call, counted_rows, recorded_calls
from avalanche_subspace.curvature.weights import Weights

# Neighbouring patches of an image are much alike, so a batch gives a wide convolution at most this many.
_MAX_PATCHES, _WIDE_PATCH = 2048, 512


@dataclass
class Moments:
    """Sums over samples. ``inputs`` and ``outputs`` are by layer, and ``diagonal`` by parameter."""

    layers: dict[str, Layer]
    inputs: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    diagonal: dict[str, Tensor] = field(default_factory=dict)


def check_room(weights: Weights, patterns: Sequence[str] | None, subject: str, rank: int | None) -> None:
    """For three copies of the factors: the sums, one task's terms and the eigenvectors."""
    weights.check_whole()
    numbers = 0
    for layer in factorable_layers(weights, weights.covered(patterns), rank).values():
        groups, *sides = layer.shape
        numbers += groups * sum(n * (lowrank.rank_for(n, m, rank) or n) for n, m in (sides, sides[::-1]))
    memory.require(4 * 3 * numbers, weights.device, subject, "Choose fewer layers with parameters=.")


def fits(kept: Mapping[str, Any], module: nn.Module | None) -> bool:
    """Whether a layer's kept matrices could be this module's, which may have grown since."""
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or weight.ndim < 2 or (kept["bias"] and module.bias is None):  # type: ignore[union-attr]
        return False
    groups, outputs, inputs = Layer(module, kept["bias"]).shape
    sides = {"outputs": outputs, "inputs": inputs, "projector": inputs}
    shapes = {key: lowrank.roots_or_whole(kept[key]).shape for key in sides.keys() & kept}
    return all(shape[0] == groups and shape[1] <= sides[key] for key, shape in shapes.items())


def measure(
    passes: Sequence[Pass],
    weights: Weights,
    patterns: Sequence[str] | None,
    seed: int,
    *,
    with_bias: Container[str] = (),
    rank: int | None = None,
    factored: bool = True,
    merge_adapters: bool = False,
) -> Moments:
    """The moments of the covered parameters.

    Args:
        with_bias: layers that get their bias's column even if it is frozen.
        rank: the eigenpairs that are kept of a wide factor, or None for whole factors.
        factored: if False, every parameter gets a diagonal.
        merge_adapters: whether a layer with LoRA is measured as one matrix, in place of its two.
    """
    chosen = weights.chosen(patterns)
    adapters = adapters_of(weights, chosen) if merge_adapters else {}
    matrices = {name: {id(p) for a in each for p in (a.down, a.up)} for name, each in adapters.items()}
    adapting = set().union(*matrices.values())
    measured = {name: p for name, p in chosen.items() if id(p) not in adapting}
    bases: dict[str, Any] = {f"{name}.weight": each[0].base.weight for name, each in adapters.items()}
    layers = {
        name: replace(layer, bias=layer.bias or name in with_bias)
        for name, layer in (factorable_layers(weights, measured | bases, rank) if factored else {}).items()
    }
    if lost := sorted(adapters.keys() - layers.keys()):
        raise ValueError(
            f"The LoRA on {lost[0]} cannot be protected, because that layer is tied to another, quantised, "
            "or too wide for rank=None. Leave it out with parameters=."
        )
    with private_randomness(seed):
        moments = second_moments(layers, measured | bases, passes, rank)
    owned = {
        name: set(map(id, layers[name].parameters)) | matrices.get(name, set()) for name in moments.outputs
    }
    covered = weights.covered(
        patterns, {id(chosen[name]) for name in moments.diagonal}.union(*owned.values())
    )
    kept = set(map(id, covered.values()))
    names = [name for name in layers if owned.get(name, set()) & kept]
    return Moments(
        {name: layers[name] for name in names},
        {name: moments.inputs[name] for name in names},
        {name: moments.outputs[name] for name in names},
        {name: moments.diagonal[name] for name in covered if name in moments.diagonal},
    )


def second_moments(
    layers: Mapping[str, Layer],
    parameters: Mapping[str, Tensor],
    passes: Sequence[Pass],
    rank: int | None = None,
) -> Moments:
    """JᵀJ in factors, for the Jacobian J of the outputs that each of ``passes`` computes.

    That is the Gauss–Newton matrix of the squared change in the outputs. Each pass is carried back
    once, from random signs. A layer whose weight is also used outside it gets a diagonal, which
    counts every use. Under ``torch.distributed`` the sums are over all processes.
    """
    device = next(iter(parameters.values())).device
    moments = Moments(dict(layers))
    with full_precision(device):
        for forward in with_progress(passes, "Measuring curvature"):
            if shared := _add_pass(moments, parameters, forward, rank):
                return second_moments(
                    {n: layers[n] for n in layers if n not in shared}, parameters, passes, rank
                )
        finite = all(each.is_finite() for each in (*moments.inputs.values(), *moments.outputs.values()))
        if not (finite and all(diagonal.isfinite().all() for diagonal in moments.diagonal.values())):
            raise FloatingPointError("The curvature is not finite")
        for sums in (moments.inputs, moments.outputs):
            sums.update({name: each.factor() for name, each in sums.items()})
        if dist.is_available() and dist.is_initialized():
            _add_other_processes(moments, device)
    return moments


def _add_pass(
    moments: Moments, parameters: Mapping[str, Tensor], forward: Pass, rank: int | None
) -> set[str]:
    """Adds nothing if it finds layers whose parameters are used outside them, and returns those."""
    layers = moments.layers
    with recorded_calls(layers) as calls, torch.enable_grad(), WholeGraph():
        outputs = forward()
    reached = leaves_behind(outputs)
    if shared := {name for name, layer in layers.items() if reached & set(map(id, layer.parameters))}:
        return shared
    others = {name: p for name, p in parameters.items() if id(p) in reached}
    calls = [call for call in calls if call.output.requires_grad]
    if not outputs or not (sources := [*others.values(), *(call.output for call in calls)]):
        return set()
    with torch.enable_grad():
        probe = torch.stack([(widened(y) * torch.randn_like(y).sign()).sum() for y in outputs]).sum()
    gradients = torch.autograd.grad(probe, sources, retain_graph=True, allow_unused=True)
    # The signs are independent, so the products between samples vanish on average.
    for name, gradient in zip(others, gradients, strict=False):
        if gradient is not None:
            moments.diagonal[name] = widened(gradient.to_dense()).square() + moments.diagonal.get(name, 0)

    by_call = zip(calls, gradients[len(others) :], strict=True)
    found = [(call, call.layer.output_rows(by_y)) for call, by_y in by_call if by_y is not None]
    for (call, rows), counted in zip(found, counted_rows(probe, found), strict=True):
        _, outputs_side, inputs_side = call.layer.shape
        inputs_sum = moments.inputs.setdefault(
            call.name, SecondMoment(lowrank.rank_for(inputs_side, outputs_side, rank))
        )
        outputs_sum = moments.outputs.setdefault(
            call.name, SecondMoment(lowrank.rank_for(outputs_side, inputs_side, rank))
        )
        is_wide = rank is not None and call.layer.is_convolution and inputs_side > _WIDE_PATCH
        inputs_sum.add(_input_rows(call, counted, _MAX_PATCHES if is_wide else len(counted)))
        outputs_sum.add(widened(rows))
    return set()


def _input_rows(call: Call, counted: Tensor, limit: int) -> Tensor:
    """Past the ``limit``, a random draw that is scaled to stand for all."""
    places = counted.nonzero()[:, 0]
    if len(places) <= limit:
        return widened(call.layer.input_rows(call.input, None if len(places) == len(counted) else places))
    drawn = places[torch.randperm(len(places))[:limit]].sort().values
    return widened(call.layer.input_rows(call.input, drawn)) * (len(places) / limit) ** 0.5


def _add_other_processes(moments: Moments, device: torch.device) -> None:
    """Every process adds the same terms in the same order. Some may never have reached a layer."""

    def gathered(value: Any) -> list[Any]:
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, value)
        return [each for each in everyone if each is not None]

    cpu = torch.device("cpu")
    parts: list[dict[str, Any]] = [moments.inputs, moments.outputs, moments.diagonal]
    for sums in parts:
        for name in sorted(set().union(*gathered(set(sums)))):
            terms = gathered(lowrank.moved(sums[name], cpu) if name in sums else None)
            sums[name] = lowrank.total([lowrank.moved(term, device) for term in terms])
