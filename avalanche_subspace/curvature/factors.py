"""The curvature of several tasks, kept as one set of Kronecker factors and diagonals.

It is plain data, which checkpoints hold as it is:

    {"layers": {name: {"bias": bool, "count": n, "outputs": ΣG, "inputs": ΣA}}, "diagonal": {name: Σd}}

Each term is scaled to a mean eigenvalue of 1 before it is added. ``lowrank`` has the forms of a factor.
"""

from collections.abc import Iterator
from typing import Any

import torch

from avalanche_subspace.curvature import lowrank
from avalanche_subspace.curvature.kronecker import Moments
from avalanche_subspace.curvature.layers import Layer
from avalanche_subspace.curvature.lowrank import Factor
from avalanche_subspace.curvature.weights import Weights

Factors = dict[str, dict[str, Any]]


def add_task(factors: Factors, moments: Moments, weights: Weights) -> Factors:
    for name, layer in moments.layers.items():
        kept = factors.setdefault("layers", {}).setdefault(name, {"bias": layer.bias})
        make_room_for_bias(kept, "inputs", layer)
        kept["count"] = kept.get("count", 0) + 1
        for side, factor in (("outputs", moments.outputs[name]), ("inputs", moments.inputs[name])):
            term = lowrank.normalised(factor)
            kept[side] = lowrank.total([kept[side], term]) if side in kept else term
    rows = {name: diagonal[None] for name, diagonal in moments.diagonal.items()}
    for name, [diagonal] in weights.by_group(rows).items():
        sums, mean = factors.setdefault("diagonal", {}), diagonal.mean()
        term = diagonal / mean if mean > 0 else diagonal
        sums[name] = lowrank.total([sums[name], term]) if name in sums else term
    return factors


def layers_with_bias(factors: Factors) -> set[str]:
    return {name for name, kept in factors.get("layers", {}).items() if kept["bias"]}


def make_room_for_bias(kept: dict[str, Any], key: str, layer: Layer) -> None:
    """For a bias that was frozen in earlier tasks, and trains now."""
    if layer.bias and not kept["bias"]:
        kept.update({"bias": True, key: lowrank.with_leading_zero(kept[key])})


def sides(kept: dict[str, Any], columns: slice, device: torch.device) -> tuple[Factor, Factor]:
    """A layer's summed output factor, and its input factor for these columns."""
    return lowrank.moved(kept["outputs"], device), lowrank.moved(
        lowrank.part(kept["inputs"], columns), device
    )


def live_layers(factors: Factors, weights: Weights) -> Iterator[tuple[str, Layer, dict[str, Any]]]:
    modules = weights.modules()
    for name, kept in factors.get("layers", {}).items():
        if name in modules:
            yield name, Layer(modules[name], kept["bias"]), kept
