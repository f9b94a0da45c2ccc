"""The layers that get Kronecker factors, with one file for each kind."""

from collections import Counter
from collections.abc import Mapping

from torch import Tensor, nn

from avalanche_subspace.core.weights import Weights
from avalanche_subspace.curvature.layers.convolution import Convolution
from avalanche_subspace.curvature.layers.linear import Layer
from avalanche_subspace.curvature.layers.transposed import Transposed

# A whole factor of this side takes 100 MB, and its eigenvectors some seconds.
MAX_SIDE = 5000


def as_layer(module: nn.Module | None, bias: bool, unit: float = 1.0) -> Layer | None:
    kinds = (Layer, Convolution, Transposed) if module is not None else ()
    return next((kind(module, bias, unit=unit) for kind in kinds if kind.describes(module)), None)  # type: ignore[arg-type]


def factorable_layers(
    weights: Weights, parameters: Mapping[str, Tensor], rank: int | None = None
) -> dict[str, Layer]:
    """The plain layers whose weight is among ``parameters`` and theirs alone.

    Without a ``rank``, those are left out whose whole factors would be too large.
    """
    owners = Counter(id(p) for module in weights.model.modules() for p in module.parameters(recurse=False))
    chosen = {id(p) for p in parameters.values() if owners[id(p)] == 1 and not nn.parameter.is_lazy(p)}
    layers = {
        name: as_layer(module, id(module._parameters.get("bias")) in chosen)
        for name, module in weights.modules().items()
        if id(module._parameters.get("weight")) in chosen
    }
    return {name: each for name, each in layers.items() if each and (rank or max(each.shape[1:]) <= MAX_SIDE)}
