"""A layer as a matrix, which is how Kronecker factors see it. The other kinds say how they differ."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace.core.tensors import at_least_float32, row_chunks


@dataclass(frozen=True)
class Layer:
    """``nn.Linear``: one matrix for each group of channels, with the ``bias`` in column 0.

    That column's input is the constant ``unit``, the size of the other inputs, so it holds bias / unit.
    Nothing then depends on the units that the inputs come in.
    """

    module: Any
    bias: bool
    weight: bool = True
    unit: float = 1.0

    @staticmethod
    def describes(module: nn.Module) -> bool:
        return type(module).forward is nn.Linear.forward

    @property
    def parameters(self) -> list[Tensor]:
        return [self.module.bias] * self.bias + [self.module.weight] * self.weight

    @property
    def shape(self) -> tuple[int, int, int]:
        """Groups, outputs and inputs."""
        weight, groups = self._upright(self.module.weight), getattr(self.module, "groups", 1)
        return groups, len(weight) // groups, weight.shape[1:].numel() * self.weight + self.bias

    @property
    def most_rows(self) -> int | None:
        """The most input rows that a compact factor needs of one batch, or None for all."""
        return None

    def only(self, wanted: Callable[[Tensor], bool]) -> tuple[Self, slice]:
        """The layer without a bias or weight that is not ``wanted``, and the columns that it keeps."""
        bias, weight = self.bias and wanted(self.module.bias), wanted(self.module.weight)
        columns = slice(int(self.bias and not bias), None if weight else 1)
        return replace(self, bias=bias, weight=weight), columns

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        groups, outputs, _ = self.shape
        blocks = [self._upright(tensor).reshape(groups, outputs, -1) for tensor in tensors]
        if self.bias:
            blocks[0] = blocks[0] / self.unit
        return torch.cat(blocks, dim=2) if len(blocks) > 1 else blocks[0]

    def split(self, matrix: Tensor) -> list[Tensor]:
        parts = [matrix[:, :, 0].flatten() * self.unit] if self.bias else []
        if self.weight:
            shape = self._upright(self.module.weight).shape
            parts.append(self._upright(matrix[:, :, self.bias :].reshape(shape)))
        return parts

    def input_rows(self, x: Tensor, places: Tensor | None = None) -> Tensor:
        """Groups × (samples and positions, or those at ``places``) × inputs."""
        x = self._inputs_last(x)
        if places is not None:
            # Picked from the view, so that the patches that are not wanted are never copied.
            x = x[torch.unravel_index(places, x.shape[: x.ndim - self.module.weight.ndim + 1])]
        groups, _, inputs = self.shape
        rows = x.reshape(-1, groups, inputs - self.bias)
        return (F.pad(rows, (1, 0), value=self.unit) if self.bias else rows).transpose(0, 1)

    def output_rows(self, y: Tensor) -> Tensor:
        """Groups × (samples and positions) × outputs."""
        return self._outputs_last(y).reshape(-1, *self.shape[:2]).transpose(0, 1)

    def traces(self, x: Tensor, by_outputs: Tensor) -> Tensor:
        """The sums of each sample's squared gradient, by the weight and by the bias.

        Kronecker factors miss how a sample's positions add up.
        """
        x = x if x.ndim >= self.module.weight.ndim else x[None]
        by_samples, total = at_least_float32(by_outputs).unflatten(1, (len(x), -1)), torch.zeros(())
        for rows in row_chunks(x.shape):
            g = by_samples[:, rows]
            a = at_least_float32(replace(self, bias=False).input_rows(x[rows])).unflatten(1, (g.shape[1], -1))
            by_positions = a.shape[2] * (a.shape[3] + g.shape[3]) < a.shape[3] * g.shape[3]
            total = total + (((a @ a.mT) * (g @ g.mT)).sum() if by_positions else (g.mT @ a).square().sum())
        return torch.stack([total, by_samples.sum(dim=2).square().sum()])

    def _inputs_last(self, x: Tensor) -> Tensor:
        return x[None] if x.ndim == 1 else x

    def _outputs_last(self, y: Tensor) -> Tensor:
        return y

    def _upright(self, tensor: Tensor) -> Tensor:
        return tensor
