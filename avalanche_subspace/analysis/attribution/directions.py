"""The parts of gradient · change along the eigenvectors of a curvature, sorted by their eigenvalues."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from avalanche_subspace.core.tensors import flatten, unflatten, zero_padded
from avalanche_subspace.curvature.curvature import Curvature
from avalanche_subspace.curvature.eigenbasis import Basis, KroneckerMap

# Of a larger set, so many directions are kept apart, and the others in groups of like sharpness.
_APART, _GROUPS_AN_OCTAVE = 100_000, 8


class Directions:
    """Entry i of ``counts`` and ``sums`` covers the i sharpest groups, whose least eigenvalue is
    ``values[i]``.

    What the curvature does not cover comes last.
    """

    def __init__(
        self, curvature: Curvature, gradients: Mapping[str, Tensor], ways: Mapping[str, Tensor]
    ) -> None:
        self._ways, parameters = ways, curvature.weights.parameters()
        names = {id(p): name for name, p in parameters.items() if name in ways}
        self._layers, self._diagonals, entries = [], [], []
        for _, whole in curvature.layers(scaled=True):
            if (each := whole.only(lambda parameter: id(parameter) in names)).layer.parameters:
                layer, own, (left, right) = (
                    each.layer,
                    [names[id(p)] for p in each.layer.parameters],
                    each.bases(),
                )
                gradient, way = (layer.join([tensors[name] for name in own]) for tensors in (gradients, ways))
                if layer.bias:
                    gradient = torch.cat([gradient[:, :, :1] * layer.unit**2, gradient[:, :, 1:]], dim=2)
                corner = slice(None), slice(left.side), slice(right.side)
                entries.append(_grouped(*_of_layer(left, right, gradient[corner], way[corner])))
                self._layers.append((own, layer, left, right))
        for _, (group, shape, values) in curvature.diagonals(scaled=True):
            if all(id(p) in names for p in group):
                own, values = (
                    [names[id(p)] for p in group],
                    (values if values.shape == shape else zero_padded(values, shape)).flatten(),
                )
                entries.append(
                    _grouped(
                        values,
                        torch.ones(()).expand(len(values)),
                        flatten(gradients[name] * ways[name] for name in own),
                    )
                )
                self._diagonals.append((own, values))
        values, counts, parts = np.concatenate([np.zeros((3, 0)), *entries], axis=1)
        order = np.argsort(-values, kind="stable")
        order, moved = order[counts[order] > 0], names.values()
        whole_part = sum((gradients[name] * ways[name]).sum().item() for name in moved)
        self.values = np.concatenate([[np.inf], values[order], [0]])
        self.counts = np.concatenate(
            [[0], counts[order].cumsum(), [sum(ways[name].numel() for name in moved)]]
        )
        self.sums = np.concatenate([[0], parts[order].cumsum(), [whole_part]])

    def change_in_sharpest(self, count: int) -> dict[str, Tensor]:
        least = self.values[min(int(np.searchsorted(self.counts, count)), len(self.values) - 1)]
        changes: dict[str, Tensor] = {}
        for own, layer, left, right in self._layers:
            way = layer.join([self._ways[name] for name in own])
            part = KroneckerMap(left, right, lambda values: (values >= least).to(values))(
                way[:, : left.side, : right.side]
            )
            changes.update(zip(own, layer.split(zero_padded(part, way.shape)), strict=True))
        for own, values in self._diagonals:
            ways = [self._ways[name] for name in own]
            changes.update(zip(own, unflatten(flatten(ways) * (values >= least), ways), strict=True))
        return changes


def _of_layer(left: Basis, right: Basis, gradient: Tensor, way: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A compact factor's flat rest is one group, whose part is what the others leave."""

    def by_columns(first: Tensor, second: Tensor) -> Tensor:
        parts = (first @ right.vectors) * (second @ right.vectors)
        rest = (first * second).sum(dim=2, keepdim=True) - parts.sum(dim=2, keepdim=True)
        return parts if right.rest is None else torch.cat([parts, rest], dim=2)

    parts = by_columns(left.vectors.mT @ gradient, left.vectors.mT @ way)
    if left.rest is not None:
        parts = torch.cat(
            [parts, by_columns(gradient, way).sum(dim=1, keepdim=True) - parts.sum(dim=1, keepdim=True)],
            dim=1,
        )
    values, counts = (
        a[:, :, None] * b[:, None, :] for a, b in zip(left.spectrum(), right.spectrum(), strict=True)
    )
    return values.flatten(), counts.flatten(), parts.flatten()


def _grouped(values: Tensor, counts: Tensor, parts: Tensor) -> np.ndarray:
    values, counts, parts = (each.cpu() for each in (values, counts, parts))
    if len(values) <= _APART:
        return torch.stack([values, counts, parts]).double().numpy()
    sharpest = values.topk(_APART, sorted=False).indices
    apart = torch.stack([each[sharpest].double() for each in (values, counts, parts)])
    levels = (
        values.clamp(min=2.0**-100)
        .log2_()
        .add_(101)
        .mul_(_GROUPS_AN_OCTAVE)
        .int()
        .index_fill_(0, sharpest, 0)
    )
    sums = [levels.bincount(each.double())[1:] for each in (counts, parts)]
    floors = 2 ** ((1 + torch.arange(len(sums[0]), dtype=torch.float64)) / _GROUPS_AN_OCTAVE - 101)
    return torch.cat([apart, torch.stack([floors, *sums])], dim=1).numpy()
