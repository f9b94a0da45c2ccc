"""Pulling a layer back towards where a task began, in the directions that old tasks mind.

After a step of length d, the way from the start is divided by 1 + stiffness · reach · d · λ along an
eigenvector with eigenvalue λ. That is the proximal step of a quadratic penalty, so it is stable at any
stiffness. Since it grows with the step, the balance depends neither on the learning rate and its schedule,
nor on the loss's units.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from avalanche_subspace.core.tensors import at_least_float32, row_chunks, unflatten, zero_padded
from avalanche_subspace.curvature.curvature import LayerCurvature
from avalanche_subspace.curvature.eigenbasis import Gain, KroneckerMap
from avalanche_subspace.curvature.layers.lora import LoRA
from avalanche_subspace.methods.filters import LoRAFilter

Anchor = Callable[[Tensor], Tensor]
Before = Mapping[Tensor, Tensor]


class Pull:
    """``free_share`` is that of a filter with the ``gain``, as a measure of the room that is left."""

    kind = "kronecker"
    free_share: float

    def __init__(self, parameters: list[Tensor], anchor: Anchor, reach: float) -> None:
        self.parameters, self._reach = parameters, reach
        self._anchors = [anchor(parameter) for parameter in parameters]

    def apply(self, before: Before, stiffness: float) -> None:
        """``before`` has the parameters' values from before the step."""
        raise NotImplementedError

    def _from(self, origins: Sequence[Tensor]) -> list[Tensor]:
        return [at_least_float32(p) - origin for p, origin in zip(self.parameters, origins, strict=True)]


class KroneckerPull(Pull):
    def __init__(self, curvature: LayerCurvature, anchor: Anchor, reach: float, gain: Gain) -> None:
        super().__init__(curvature.layer.parameters, anchor, reach)
        self._layer, (left, right) = curvature.layer, curvature.bases()
        self._map, self._corner = KroneckerMap(left, right, lambda values: values), (left.side, right.side)
        self.free_share = self._map.then(gain).passing_share(*self._layer.shape[1:])
        self._units = [1 / self._layer.unit] * self._layer.bias + [1.0] * self._layer.weight

    def apply(self, before: Before, stiffness: float) -> None:
        lengths = (
            unit * _distance(p, before[p]) for p, unit in zip(self.parameters, self._units, strict=True)
        )
        strength = stiffness * self._reach * torch.stack(list(lengths)).norm()
        way = self._layer.join(self._from(self._anchors))
        rows, columns = self._corner
        back = self._map.then(lambda values: _share_undone(strength * values))(way[:, :rows, :columns])
        back = back if back.shape == way.shape else zero_padded(back, way.shape)
        for parameter, part in zip(self.parameters, self._layer.split(back), strict=True):
            _subtract(parameter, part)


class LoRAPull(Pull):
    def __init__(
        self, adapter: LoRA, curvature: LayerCurvature, anchor: Anchor, reach: float, gain: Gain
    ) -> None:
        super().__init__([adapter.down, adapter.up], anchor, reach * adapter.scale)
        self._filter = LoRAFilter(adapter, curvature, gain, 0.0)
        self.free_share = self._filter.free_share

    def apply(self, before: Before, stiffness: float) -> None:
        of_down, of_up = (step.flatten(1) for step in self._from([before[p] for p in self.parameters]))
        down, up = (at_least_float32(parameter).flatten(1) for parameter in self.parameters)
        left, right = torch.cat([of_up, up], dim=1), torch.cat([down - of_down, of_down])
        self._filter.strength = (
            stiffness * self._reach * ((left.T @ left) * (right @ right.T)).sum().clamp(min=0).sqrt()
        )
        ways = self._from(self._anchors)
        for parameter, way, kept in zip(self.parameters, ways, self._filter(ways), strict=True):
            _subtract(parameter, way - kept)


class DiagonalPull(Pull):
    kind = "diagonal"

    def __init__(
        self, parameters: list[Tensor], values: Tensor, anchor: Anchor, reach: float, gain: Gain
    ) -> None:
        super().__init__(parameters, anchor, reach)
        self._values = unflatten(values.flatten(), parameters)
        self.free_share = (
            sum(gain(values[rows]).sum().item() for rows in row_chunks(values.shape)) / values.numel()
        )

    def apply(self, before: Before, stiffness: float) -> None:
        for parameter, anchor, values in zip(self.parameters, self._anchors, self._values, strict=True):
            strength = stiffness * self._reach * _distance(parameter, before[parameter])
            for rows in row_chunks(parameter.shape):  # An embedding may be half of the model.
                way = at_least_float32(parameter[rows]) - anchor[rows]
                _subtract(parameter, way.mul_(_share_undone(strength * values[rows])), rows)


def _share_undone(scaled: Tensor) -> Tensor:
    return scaled.div_(scaled + 1)


def _distance(first: Tensor, second: Tensor) -> Tensor:
    parts = [
        torch.dist(at_least_float32(first[rows]), at_least_float32(second[rows]))
        for rows in row_chunks(first.shape)
    ]
    return torch.stack(parts).norm() if len(parts) > 1 else parts[0]


def _subtract(parameter: Tensor, change: Tensor, rows: object = ...) -> None:
    if not parameter.requires_grad:
        return
    part = parameter[rows]  # type: ignore[index]
    if parameter.element_size() >= 4:
        part.sub_(change)
        return
    # A pull may be less than the spacing of 16 bits, so it is rounded at random, by a hash of its own bits.
    wanted = part - change
    chance = (wanted.view(torch.int32) * 1_597_334_677 >> 16) / 2**16
    spacing = torch.finfo(part.dtype).eps * wanted.abs().log2().floor().exp2()
    part.copy_(torch.where(change == 0, wanted, wanted + chance * spacing))
