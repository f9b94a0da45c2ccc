"""The preconditioned step: each change that the optimiser makes is multiplied by f(C)."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from avalanche_subspace.curvature.blocks.base import Block, Tensors
from avalanche_subspace.curvature.functions import SpectralFunction
from avalanche_subspace.methods.step_rule import StepRule


class PreconditionedStep(StepRule):
    """θ ← θ_before + f(C)·(θ − θ_before). With an f that is 0 or 1, this is a projection."""

    def __init__(self, f: SpectralFunction) -> None:
        self._f = f
        self._rounding_errors: dict[str, Tensor] = {}

    @property
    def gain(self) -> SpectralFunction:
        return self._f

    def correct(self, blocks: Collection[Block], parameters: Tensors, before: Tensors) -> None:
        for block in blocks:
            for chunk in block.chunks(parameters):
                for name, change in chunk.apply(self._f, chunk.difference(parameters, before)).items():
                    if parameters[name].requires_grad:
                        self._write(name, parameters[name], chunk.rows, before[name][chunk.rows] + change)

    def undo_step(self) -> None:
        self._rounding_errors = {}

    def reset(self, parameters: Tensors) -> None:
        self._rounding_errors = {}

    def _write(self, name: str, parameter: Tensor, rows: Any, value: Tensor) -> None:
        if parameter.element_size() >= 4:
            parameter[rows] = value
            return
        # Rounding to 16 bits would move the weights in protected directions, so its error is fed back.
        error = self._rounding_errors.get(name)
        if error is None or (error.shape, error.device) != (parameter.shape, parameter.device):
            error = self._rounding_errors[name] = torch.zeros_like(parameter, dtype=torch.bfloat16)
        value += error[rows]
        parameter[rows] = value
        error[rows] = value.sub_(parameter[rows])
