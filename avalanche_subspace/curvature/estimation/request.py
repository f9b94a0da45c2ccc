"""Kronecker factors of linear and convolutional layers, and a diagonal for all other parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from avalanche_subspace.core import memory
from avalanche_subspace.core.data.objective import Objective, Passes
from avalanche_subspace.core.data.sampling import output_passes
from avalanche_subspace.core.isolation import private_randomness
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.curvature import factors as lowrank
from avalanche_subspace.curvature.estimation.moments import Moments, second_moments
from avalanche_subspace.curvature.layers import factorable_layers
from avalanche_subspace.curvature.layers.lora import adapters_of


@dataclass(frozen=True)
class Request:
    """What to measure.

    Attributes:
        earlier: for each layer that has factors already, whether they have the bias's column, and its unit.
        factored: if False, every parameter gets a diagonal.
        merge_adapters: whether a layer with LoRA is measured as one matrix, in place of its two.
        kinds: the logits as they are (``"plain"``), ``"centred"`` over the classes, or both.
    """

    samples: int
    patterns: Sequence[str] | None = None
    rank: int | None = None
    earlier: tuple[tuple[str, bool, float], ...] = ()
    factored: bool = True
    merge_adapters: bool = False
    kinds: tuple[str, ...] = ("plain",)


def columns_of(layers: Mapping[str, Any]) -> tuple[tuple[str, bool, float], ...]:
    """A request's ``earlier``, from what is kept of some layers."""
    return tuple((name, kept["bias"], kept["unit"]) for name, kept in layers.items())


def check_memory(weights: Weights, patterns: Sequence[str] | None, subject: str, rank: int | None) -> None:
    """For three copies of the factors: the sums, one task's terms and the eigenvectors."""
    weights.check_unsharded()
    numbers = 0
    for layer in factorable_layers(weights, weights.covered(patterns), rank).values():
        groups, *sides = layer.shape
        numbers += groups * sum(n * (lowrank.rank_for(n, m, rank) or n) for n, m in (sides, sides[::-1]))
    memory.require(4 * 3 * numbers, weights.device, subject, "Choose fewer layers with parameters=.")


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
    patterns, rank, factored = request.patterns, request.rank, request.factored
    with_bias = {name for name, bias, _ in request.earlier if bias}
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
    units = {name: unit for name, _, unit in request.earlier}
    with private_randomness(torch.initial_seed()), weights.measuring():
        moments = second_moments(layers, measured | bases, passes, rank, request.kinds, units)
    owned = {
        name: set(map(id, each.parameters)) | matrices.get(name, set())
        for name, each in moments.layers.items()
    }
    covered = weights.covered(
        patterns, {id(chosen[name]) for name in moments.diagonal}.union(*owned.values())
    )
    kept = set(map(id, covered.values()))
    moments.layers = {name: layer for name, layer in moments.layers.items() if owned[name] & kept}
    for gradients in filter(None, (moments.plain, moments.centred)):
        gradients.diagonal = {
            name: gradients.diagonal[name] for name in covered if name in gradients.diagonal
        }
    return moments
