"""Between a layer with LoRA and the adapter's two matrices: its curvature as theirs, their change as its."""

import operator
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from avalanche_subspace.core.tensors import at_least_float32
from avalanche_subspace.curvature import blocks_old as factors
from avalanche_subspace.curvature import factors as lowrank
from avalanche_subspace.curvature.curvature import Curvature
from avalanche_subspace.curvature.layers.lora import adapters_of


def on_adapters(curvature: Curvature) -> Curvature:
    """With factors for each LoRA's two matrices, as if the other stayed as it is now."""
    layers, names = (
        dict(curvature.balanced["layers"]),
        {id(p): n for n, p in curvature.weights.parameters().items()},
    )
    adapters = adapters_of(curvature.weights, curvature.weights.chosen(curvature.parameters))
    for name, whole in curvature.layers():
        kept = whole.only(partial(operator.is_, whole.layer.module.weight))
        for adapter in adapters.get(name, ()):
            down, up = (at_least_float32(p.detach()).flatten(1)[None] for p in (adapter.down, adapter.up))
            of_down = lowrank.seen_through(kept.outputs, up), kept.inputs
            of_up = kept.outputs, lowrank.seen_through(kept.inputs, down.mT)
            for matrix, sides in ((adapter.down, of_down), (adapter.up, of_up)):
                outputs, inputs = map(lowrank.normalised, sides)
                layers[names[id(matrix)].removesuffix(".weight")] = factors.LayerFactors(
                    bias=False, unit=1.0, count=1, outputs=outputs, inputs=inputs, mean=None
                )
    view = curvature.seen_from(curvature.weights)
    view.balanced = curvature.balanced | {"layers": layers}
    return view


@torch.no_grad()
def ways_since(curvature: Curvature, earlier: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The change from these weights to the model's, where an adapter's counts as that of its layer."""
    live, weights = curvature.weights.parameters(), curvature.weights
    names, layers = {id(p): name for name, p in live.items()}, dict(curvature.layers())
    ways = {name: at_least_float32(live[name]) - value for name, value in earlier.items()}
    for name, adapters in adapters_of(weights, weights.chosen(curvature.parameters)).items():
        for each in adapters if name in layers else ():
            now = [at_least_float32(p).flatten(1) for p in (each.up, each.down)]
            then = [at_least_float32(earlier.get(names[id(p)], p)).flatten(1) for p in (each.up, each.down)]
            layer, _ = layers[name].layer.only(partial(operator.is_, layers[name].layer.module.weight))
            [way] = layer.split(each.scale * (now[0] @ now[1] - then[0] @ then[1])[None])
            key = names[id(layer.module.weight)]
            ways[key] = way + ways.get(key, 0)
    return ways
