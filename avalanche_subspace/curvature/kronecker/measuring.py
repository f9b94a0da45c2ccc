"""Kronecker factors of linear and convolutional layers, and a diagonal for all other parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from avalanche_subspace import _memory
from avalanche_subspace._flat import widened
from avalanche_subspace._graphs import WholeGraph, leaves_behind
from avalanche_subspace._isolation import derived_seed, private_randomness
from avalanche_subspace._precision import full_precision
from avalanche_subspace._progress import with_progress
from avalanche_subspace._weights import Weights
from avalanche_subspace.batches.objective import Objective, Passes
from avalanche_subspace.batches.outputs import centred_like, counted_outputs
from avalanche_subspace.batches.sampling import output_passes
from avalanche_subspace.curvature.kronecker import lowrank
from avalanche_subspace.curvature.kronecker.layers import Layer, factorable_layers
from avalanche_subspace.curvature.kronecker.layers.lora import adapters_of
from avalanche_subspace.curvature.kronecker.lowrank import SecondMoment
from avalanche_subspace.curvature.kronecker.recording import Call, counted_rows, recorded_calls
from avalanche_subspace.parallel import Team

# A layer's call, the rows of its output's gradient, and which of them are not padding.
_Rows = tuple[Call, Tensor, Tensor]


@dataclass(frozen=True)
class Request:
    """What to measure.

    Attributes:
        with_bias: layers that get their bias's column even if it is frozen.
        factored: if False, every parameter gets a diagonal.
        merge_adapters: whether a layer with LoRA is measured as one matrix, in place of its two.
        centred: whether to measure the logits centred over the classes too.
    """

    samples: int
    patterns: Sequence[str] | None = None
    rank: int | None = None
    with_bias: frozenset[str] = frozenset()
    factored: bool = True
    merge_adapters: bool = False
    centred: bool = False


@dataclass
class Centred:
    """The sums for centred logits, of which there were this many ``rows``, with each layer's exact trace."""

    outputs: dict[str, Any] = field(default_factory=dict)
    diagonal: dict[str, Tensor] = field(default_factory=dict)
    traces: dict[str, Tensor] = field(default_factory=dict)
    rows: float = 0


@dataclass
class Moments:
    """Sums over samples. ``inputs`` and ``outputs`` are by layer, and ``diagonal`` by parameter."""

    layers: dict[str, Layer]
    inputs: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    diagonal: dict[str, Tensor] = field(default_factory=dict)
    centred: Centred | None = None


def check_room(weights: Weights, patterns: Sequence[str] | None, subject: str, rank: int | None) -> None:
    """For three copies of the factors: the sums, one task's terms and the eigenvectors."""
    weights.check_whole()
    numbers = 0
    for layer in factorable_layers(weights, weights.covered(patterns), rank).values():
        groups, *sides = layer.shape
        numbers += groups * sum(n * (lowrank.rank_for(n, m, rank) or n) for n, m in (sides, sides[::-1]))
    _memory.require(4 * 3 * numbers, weights.device, subject, "Choose fewer layers with parameters=.")


def measure(objective: Objective, weights: Weights, request: Request, seed: int) -> Moments:
    """Methods that share an objective share the measurement, while the weights stay the same.

    ``seed`` draws the samples. The signs start from the seed of torch's generator.
    """
    if objective.measured is None:
        return measure_passes(output_passes(objective, request.samples, seed), weights, request)
    chosen = weights.chosen(request.patterns)
    has_adapters = request.merge_adapters and bool(adapters_of(weights, chosen))
    key = replace(request, merge_adapters=has_adapters), tuple(chosen), weights.checksum()
    if key not in objective.measured:
        objective.measured.clear()
        passes = output_passes(objective, request.samples, seed)
        objective.measured[key] = measure_passes(passes, weights, request)
    return objective.measured[key]


def measure_passes(passes: Passes, weights: Weights, request: Request) -> Moments:
    """The moments of the covered parameters."""
    patterns, rank, with_bias, factored = request.patterns, request.rank, request.with_bias, request.factored
    chosen = weights.chosen(patterns)
    adapters = adapters_of(weights, chosen) if request.merge_adapters else {}
    matrices = {name: {id(p) for a in each for p in (a.down, a.up)} for name, each in adapters.items()}
    adapting = set().union(*matrices.values())
    measured = {name: p for name, p in chosen.items() if id(p) not in adapting}
    bases: dict[str, Tensor] = {
        f"{name}.weight": each[0].base.get_parameter("weight") for name, each in adapters.items()
    }
    layers = {
        name: replace(layer, bias=layer.bias or name in with_bias)
        for name, layer in (factorable_layers(weights, measured | bases, rank) if factored else {}).items()
    }
    if lost := sorted(adapters.keys() - layers.keys()):
        raise ValueError(
            f"The LoRA on {lost[0]} cannot be protected, because that layer is tied to another, quantised, "
            "or too wide for rank=None. Leave it out with parameters=."
        )
    with private_randomness(torch.initial_seed()):
        moments = second_moments(layers, measured | bases, passes, rank, request.centred)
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
        moments.centred,
    )


def second_moments(
    layers: Mapping[str, Layer],
    parameters: Mapping[str, Tensor],
    passes: Passes,
    rank: int | None = None,
    centred: bool = False,
) -> Moments:
    """JᵀJ in factors, for the Jacobian J of the outputs that each of ``passes`` computes.

    That is the Gauss–Newton matrix of the squared change in the outputs. Each pass is carried back
    once, from random signs. A layer whose weight is also used outside it gets a diagonal, which
    counts every use. The sums are over all processes.
    """
    device, team = next(iter(parameters.values())).device, passes.team
    moments, own = Moments(dict(layers), centred=Centred() if centred else None), team.share_of(passes.each)
    with full_precision(device):
        for turn in with_progress(range(max(team.gathered(len(own)))), "Measuring curvature"):
            with recorded_calls(layers) as calls, torch.enable_grad(), WholeGraph():
                outputs = own[turn]() if turn < len(own) else []
            reached = leaves_behind(outputs)
            used_outside = {
                name for name, layer in layers.items() if reached & set(map(id, layer.parameters))
            }
            if shared := set().union(*team.gathered(used_outside)):
                return second_moments(
                    {n: layers[n] for n in layers if n not in shared}, parameters, passes, rank, centred
                )
            others = {name: p for name, p in parameters.items() if id(p) in reached}
            signs = _signs(outputs, team, device)
            if moments.centred:
                with private_randomness(0):
                    _add_centred(moments.centred, others, calls, outputs, signs, rank)
            rows = _carry_back(moments.diagonal, others, calls, outputs, signs)
            # Only the signs come from the common stream, so no draw depends on the number of processes.
            with private_randomness(derived_seed("sketch", turn * team.size + team.rank)):
                _add_rows(moments, rows, rank, team, device)
            del calls, outputs, rows
        return _totals(moments, team, device)


def _signs(outputs: Sequence[Tensor], team: Team, device: torch.device) -> list[Tensor]:
    """Every process draws everyone's, and so gets those that one process would draw for its pass."""
    own = []
    for process, layouts in enumerate(team.gathered([(y.shape, y.dtype) for y in outputs])):
        drawn = [torch.randn(shape, dtype=dtype, device=device) for shape, dtype in layouts]
        own += [each.sign_() for each in drawn if process == team.rank]
    return own


def _carry_back(
    diagonal: dict[str, Tensor],
    others: Mapping[str, Tensor],
    calls: Sequence[Call],
    outputs: Sequence[Tensor],
    signs: Sequence[Tensor],
    padded: bool = True,
) -> list[_Rows]:
    """Adds to the diagonals of the ``others``, and returns what the layers' factors need."""
    calls = [call for call in calls if call.output.requires_grad]
    if not outputs or not (sources := [*others.values(), *(call.output for call in calls)]):
        return []
    with torch.enable_grad():
        terms = [(widened(y) * sign.to(y.device)).sum() for y, sign in zip(outputs, signs, strict=True)]
        probe = torch.stack(terms).sum()
    gradients = torch.autograd.grad(probe, sources, retain_graph=True, allow_unused=True)
    # The signs are independent, so the products between samples vanish on average.
    for name, gradient in zip(others, gradients, strict=False):
        if gradient is not None:
            diagonal[name] = widened(gradient.to_dense()).square() + diagonal.get(name, 0)
    by_call = zip(calls, gradients[len(others) :], strict=True)
    found = [(call, call.layer.output_rows(by_y)) for call, by_y in by_call if by_y is not None]
    if not padded:
        return [(*each, torch.empty(0)) for each in found]
    return [(*each, counted) for each, counted in zip(found, counted_rows(probe, found), strict=True)]


def _add_centred(
    centred: Centred,
    others: Mapping[str, Tensor],
    calls: Sequence[Call],
    outputs: Sequence[Tensor],
    signs: Sequence[Tensor],
    rank: int | None,
) -> None:
    signs = [centred_like(sign, y) for sign, y in zip(signs, outputs, strict=True)]
    centred.rows += max(map(counted_outputs, outputs), default=0)
    for call, by_outputs, _ in _carry_back(centred.diagonal, others, calls, outputs, signs, padded=False):
        _, outputs_side, inputs_side = call.layer.shape
        moment = SecondMoment(lowrank.rank_for(outputs_side, inputs_side, rank))
        centred.outputs.setdefault(call.name, moment).add(widened(by_outputs))
        centred.traces[call.name] = call.layer.trace(call.input, by_outputs) + centred.traces.get(
            call.name, 0
        )


def _add_rows(
    moments: Moments, rows: list[_Rows], rank: int | None, team: Team, device: torch.device
) -> None:
    """The first process to reach a layer chooses its test vectors, so that all sketches can be added."""

    def add() -> None:
        while rows:
            call, by_outputs, counted = rows.pop(0)
            limit = (rank and call.layer.most_rows) or len(counted)
            moments.inputs[call.name].add(_input_rows(call, counted, limit))
            moments.outputs[call.name].add(widened(by_outputs))

    for process, names in enumerate(team.gathered([call.name for call, _, _ in rows])):
        started: list[SecondMoment] = []
        for name in dict.fromkeys(name for name in names if name not in moments.outputs):
            _, outputs_side, inputs_side = moments.layers[name].shape
            moments.inputs[name] = SecondMoment(lowrank.rank_for(inputs_side, outputs_side, rank))
            moments.outputs[name] = SecondMoment(lowrank.rank_for(outputs_side, inputs_side, rank))
            started += [each for each in (moments.inputs[name], moments.outputs[name]) if each.rank]
        if started and process == team.rank:
            add()
        if started and team.size > 1:
            chosen = team.copied([each.tests.cpu() for each in started if each.tests is not None], process)
            for each, tests in zip(started, chosen, strict=True):
                each.tests = tests.to(device)
    add()


def _totals(moments: Moments, team: Team, device: torch.device) -> Moments:
    """The sums over all processes, as factors. A process may never have reached a layer."""
    moments.diagonal = team.totals(moments.diagonal, device)
    sums, sides = list(moments.diagonal.values()), [moments.inputs, moments.outputs]
    if centred := moments.centred:
        centred.diagonal, centred.traces = (
            team.totals(each, device) for each in (centred.diagonal, centred.traces)
        )
        centred.rows = sum(team.gathered(centred.rows))
        sides.append(centred.outputs)
    for side in sides:
        parts = {(name, key): part for name, each in side.items() for key, part in each.sums.items()}
        for (name, key), total in team.totals(parts, device).items():
            side[name].sums[key] = total
            sums.append(total)
    if not all(total.isfinite().all() for total in sums):
        raise FloatingPointError("The curvature is not finite")
    del parts, sums
    for side in sides:
        for name, each in side.items():
            side[name] = each.factor()
    return moments


def _input_rows(call: Call, counted: Tensor, limit: int) -> Tensor:
    """Past the ``limit``, a random draw that is scaled to stand for all."""
    places = counted.nonzero()[:, 0]
    if len(places) <= limit:
        return widened(call.layer.input_rows(call.input, None if len(places) == len(counted) else places))
    drawn = places[torch.randperm(len(places))[:limit]].sort().values
    return widened(call.layer.input_rows(call.input, drawn)) * (len(places) / limit) ** 0.5
