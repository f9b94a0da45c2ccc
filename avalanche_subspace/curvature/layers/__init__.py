"""The layers that get K-FAC blocks. A new kind is one file here, and one entry in ``LAYER_KINDS``."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from avalanche_subspace.core.weights import Weights
from avalanche_subspace.curvature.blocks.layout import MatrixLayout
from avalanche_subspace.curvature.layers.convolution import ConvolutionLayer
from avalanche_subspace.curvature.layers.fused import with_inner_layers
from avalanche_subspace.curvature.layers.linear import LinearLayer
from avalanche_subspace.curvature.layers.transposed import TransposedLayer

LAYER_KINDS = (LinearLayer, ConvolutionLayer, TransposedLayer)
# A dense factor of this side takes 100 MB, and its eigenvectors some seconds.
MAX_DENSE_SIDE = 5000


def as_layer(module: nn.Module | None, has_bias: bool) -> LinearLayer | None:
    """The K-FAC view of a module, or None if it is of no known kind."""
    for kind in LAYER_KINDS:
        if module is not None and kind.describes(module):
            return kind(module, has_bias)
    return None


def factorable_layers(
    weights: Weights, parameters: Mapping[str, Tensor], rank: int | None = None
) -> dict[str, LinearLayer]:
    """The layers of a known kind whose weight is among ``parameters``, and is tied to no other.

    Without a ``rank``, those are left out whose dense factors would be too large.
    """
    owners = Counter(id(p) for module in weights.model.modules() for p in module.parameters(recurse=False))
    eligible = {id(p) for p in parameters.values() if owners[id(p)] == 1 and not nn.parameter.is_lazy(p)}
    layers = {}
    for name, module in with_inner_layers(weights).items():
        if id(module._parameters.get("weight")) not in eligible:
            continue
        layer = as_layer(module, has_bias=id(module._parameters.get("bias")) in eligible)
        if layer and (rank or max(layer.outputs, layer.columns) <= MAX_DENSE_SIDE):
            layers[name] = layer
    return layers


class LiveLayout(NamedTuple):
    """A measured layer as the model has it now. ``size`` counts the entries of its matrix."""

    layout: MatrixLayout
    size: int
    columns: int
    device: torch.device


def live_layout(
    module: nn.Module | None, measured: MatrixLayout, names: Mapping[int, str]
) -> LiveLayout | None:
    """None if the module is gone or of another kind. ``names`` has the model's parameters by their ids."""
    layer = as_layer(module, measured.has_bias)
    if layer is None:
        return None
    # A tensor that has been reparametrised since is no parameter, and keeps a name that matches none.
    weight = names.get(id(layer.module.weight), measured.weight)
    bias = names.get(id(layer.module.bias), measured.bias) if measured.has_bias else None
    layout = replace(
        measured, weight=weight, bias=bias, groups=layer.groups, is_transposed=layer.is_transposed
    )
    return LiveLayout(
        layout, layer.groups * layer.outputs * layer.columns, layer.columns, layer.module.weight.device
    )


def layer_fits(
    module: nn.Module | None, measured: MatrixLayout, inputs: tuple[int, int], outputs: int = 0
) -> bool:
    """Whether the module is at least as large as its measured factors. ``inputs`` is groups and columns."""
    layer = as_layer(module, measured.has_bias)
    if layer is None or (measured.has_bias and layer.module.bias is None):
        return False
    groups, columns = inputs
    return groups == layer.groups and columns <= layer.columns and outputs <= layer.outputs
