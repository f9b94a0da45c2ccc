"""The curvature of one task or of several, as one set of Kronecker factors and diagonals.

It is plain data, which checkpoints hold as it is. ``lowrank`` has the forms of a factor.
"""

import math
from collections.abc import Callable
from typing import TypedDict

from torch import Tensor

from avalanche_subspace.core.tensors import zero_padded
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.curvature import factors as lowrank
from avalanche_subspace.curvature.estimation.moments import Gradients, Moments
from avalanche_subspace.curvature.factors import Factor


class LayerFactors(TypedDict):
    """The curvature (``outputs`` / ``count``) ⊗ ``inputs``.

    Each task adds w to the count, and w times a factor of mean eigenvalue 1 to each side. That is the
    tasks' exact sum if they agree on one side, and has its trace in any case. ``mean`` is that of the
    layer's inputs, if it is known.
    """

    bias: bool
    unit: float
    count: float
    outputs: Factor
    inputs: Factor
    mean: Tensor | None


class Factors(TypedDict):
    """Balanced ones have ``sizes``: each true mean eigenvalue for one output, summed over the tasks."""

    layers: dict[str, LayerFactors]
    diagonal: dict[str, Tensor]
    sizes: dict[str, float]


def empty() -> Factors:
    return {"layers": {}, "diagonal": {}, "sizes": {}}


def balanced(moments: Moments, weights: Weights) -> Factors:
    """Each layer and each diagonal has a mean eigenvalue of 1."""
    assert moments.plain is not None
    layers: dict[str, LayerFactors] = {
        name: {
            "bias": layer.bias,
            "unit": layer.unit,
            "count": 1,
            "outputs": lowrank.normalised(moments.plain.outputs[name]),
            "inputs": lowrank.normalised(moments.inputs[name]),
            "mean": moments.means[name],
        }
        for name, layer in moments.layers.items()
    }
    diagonals = _by_group(moments.plain.diagonal, weights).items()
    sizes = {
        name: moments.plain.traces[name] / math.prod(layer.shape) for name, layer in moments.layers.items()
    }
    sizes |= {name: values.mean().item() for name, values in diagonals}
    return {
        "layers": layers,
        "diagonal": {name: values / (sizes[name] or 1) for name, values in diagonals},
        "sizes": {name: size / max(moments.plain.numbers, 1) for name, size in sizes.items()},
    }


def true_to_scale(moments: Moments, gradients: Gradients | None, weights: Weights) -> Factors:
    """Each layer has the trace that was measured, for one output."""
    assert gradients is not None
    layers = {}
    for name, layer in moments.layers.items():
        outputs, inputs = (
            lowrank.normalised(gradients.outputs[name]),
            lowrank.normalised(moments.inputs[name]),
        )
        size = (lowrank.traces(outputs) @ lowrank.traces(inputs)).item()
        share = max(gradients.traces[name] / gradients.rows / (size or 1), 1e-30)
        outputs, inputs = (lowrank.divided(side, 1 / share) for side in (outputs, inputs))
        layers[name] = LayerFactors(
            bias=layer.bias,
            unit=layer.unit,
            mean=moments.means[name],
            count=share,
            outputs=outputs,
            inputs=inputs,
        )
    diagonal = {name: gradients.diagonal[name] / gradients.rows for name in gradients.diagonal}
    return {"layers": layers, "diagonal": _by_group(diagonal, weights), "sizes": {}}


def total(earlier: Factors, later: Factors) -> Factors:
    """What has grown in between takes its later size."""
    layers, diagonal = earlier["layers"] | later["layers"], earlier["diagonal"] | later["diagonal"]
    for name in earlier["layers"].keys() & later["layers"].keys():
        terms = earlier["layers"][name], later["layers"][name]
        bias, unit = any(term["bias"] for term in terms), terms[0]["unit"]
        inputs = (
            with_bias(in_unit(term["inputs"], term["bias"], term["unit"], unit), term["bias"], bias)
            for term in terms
        )
        layers[name] = {
            "bias": bias,
            "unit": unit,
            "mean": _mean_of(*terms),
            "count": sum(term["count"] for term in terms),
            "outputs": lowrank.total([term["outputs"] for term in terms]),
            "inputs": lowrank.total(list(inputs)),
        }
    for name in earlier["diagonal"].keys() & later["diagonal"].keys():
        summed = lowrank.total([earlier["diagonal"][name], later["diagonal"][name]])
        assert isinstance(summed, Tensor)
        diagonal[name] = summed
    sizes = {name: earlier["sizes"].get(name, 0) + size for name, size in later["sizes"].items()}
    return {"layers": layers, "diagonal": diagonal, "sizes": earlier["sizes"] | sizes}


def _mean_of(earlier: LayerFactors, later: LayerFactors) -> Tensor | None:
    if (first := earlier["mean"]) is None or (second := later["mean"]) is None:
        return None
    return (
        zero_padded(first, second.shape)
        .to(second)
        .lerp(second, later["count"] / (earlier["count"] + later["count"]))
    )


def only(factors: Factors, layer: Callable[[str], bool], diagonal: Callable[[str], bool]) -> Factors:
    return {
        "layers": {name: each for name, each in factors["layers"].items() if layer(name)},
        "diagonal": {name: each for name, each in factors["diagonal"].items() if diagonal(name)},
        "sizes": factors["sizes"],
    }


def in_unit(inputs: Factor, has_bias: bool, unit: float, wanted: float) -> Factor:
    return lowrank.with_leading_scaled(inputs, wanted / unit) if has_bias and wanted != unit else inputs


def with_bias(inputs: Factor, has_bias: bool, needs_bias: bool) -> Factor:
    """A bias that was frozen in one task may train in another."""
    if has_bias == needs_bias:
        return inputs
    return lowrank.with_leading_zero(inputs) if needs_bias else lowrank.part(inputs, slice(1, None))


def _by_group(diagonals: dict[str, Tensor], weights: Weights) -> dict[str, Tensor]:
    return {
        name: each for name, [each] in weights.by_group({n: d[None] for n, d in diagonals.items()}).items()
    }
