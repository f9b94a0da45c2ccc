"""The curvature of several tasks, kept as one set of Kronecker factors and diagonals.

It is plain data, which checkpoints hold as it is:

    {"layers": {name: {"bias": bool, "count": n, "outputs": ΣG, "inputs": ΣA}}, "diagonal": {name: Σd}}

Each term is scaled to a mean eigenvalue of 1 before it is added.
"""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from avalanche_subspace._flat import grown
from avalanche_subspace.curvature.kronecker import Moments
from avalanche_subspace.curvature.layers import Layer
from avalanche_subspace.curvature.weights import Weights

Factors = dict[str, dict[str, Any]]


def add_task(factors: Factors, moments: Moments, weights: Weights) -> Factors:
    for name, layer in moments.layers.items():
        kept = factors.setdefault("layers", {}).setdefault(name, {"bias": layer.bias})
        make_room_for_bias(kept, "inputs", layer)
        kept["count"] = kept.get("count", 0) + 1
        for side, factor in (("outputs", moments.outputs[name]), ("inputs", moments.inputs[name])):
            _add_scaled(kept, side, factor, factor.diagonal(dim1=1, dim2=2).mean())
    rows = {name: diagonal[None] for name, diagonal in moments.diagonal.items()}
    for name, [diagonal] in weights.by_group(rows).items():
        _add_scaled(factors.setdefault("diagonal", {}), name, diagonal, diagonal.mean())
    return factors


def layers_with_bias(factors: Factors) -> set[str]:
    return {name for name, kept in factors.get("layers", {}).items() if kept["bias"]}


def make_room_for_bias(kept: dict[str, Any], key: str, layer: Layer) -> None:
    """For a bias that was frozen in earlier tasks, and trains now."""
    if layer.bias and not kept["bias"]:
        kept.update({"bias": True, key: F.pad(kept[key], (1, 0, 1, 0))})


def fitted(matrix: Tensor, layer: Layer, side: int) -> Tensor:
    """A kept factor on the layer's device, with zeros where its outputs (1) or inputs (2) have grown."""
    shape = layer.shape
    return grown(matrix, (shape[0], shape[side], shape[side])).to(layer.module.weight.device)


def live_layers(factors: Factors, weights: Weights) -> Iterator[tuple[str, Layer, dict[str, Any]]]:
    modules = weights.modules()
    for name, kept in factors.get("layers", {}).items():
        if name in modules:
            yield name, Layer(modules[name], kept["bias"]), kept


def _add_scaled(totals: dict[str, Any], key: str, term: Tensor, scale: Tensor) -> None:
    term = term / scale if scale > 0 else term
    totals[key] = term + grown(totals[key], term.shape).to(term) if key in totals else term
