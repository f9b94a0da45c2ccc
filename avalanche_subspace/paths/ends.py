"""The two ends of a path in one live model: pairing their tensors, and moving between them."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from avalanche_subspace.core import mutation
from avalanche_subspace.core.tensors import at_least_float32, resized_like, unflatten
from avalanche_subspace.paths.line import Line
from avalanche_subspace.paths.settings import HeadStart


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name: tensor.detach().clone() for name, tensor in tensors if not nn.parameter.is_lazy(tensor)}


class Ends:
    """An earlier snapshot of a model (the start) and its weights now (the end).

    The path covers the parameters that differ, so frozen and idle ones stay as they are. Float
    buffers that differ follow the straight line, and all other buffers stay at the end's values.
    """

    def __init__(self, model: nn.Module, earlier: Mapping[str, Tensor]) -> None:
        def changed(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
            starts = {name: resized_like(earlier.get(name), tensor) for name, tensor in named.items()}
            return {
                name: at_least_float32(each)
                for name, each in starts.items()
                if not torch.equal(each, named[name])
            }

        parameters = {name: p for name, p in model.named_parameters() if p.is_floating_point()}
        self.start = changed(parameters)
        self.end = {name: at_least_float32(parameters[name].detach()).clone() for name in self.start}
        self.parameters: dict[str, Tensor] = {name: parameters[name] for name in self.start}
        buffers = {name: b for name, b in model.named_buffers() if b.is_floating_point()}
        self._buffers = {
            name: (start, buffers[name].to(start, copy=True)) for name, start in changed(buffers).items()
        }
        self._model, self.place = model, 1.0
        self.end_norm = math.hypot(
            *(at_least_float32(each.detach()).norm().item() for each in parameters.values())
        )
        count = sum(each.numel() for each in parameters.values())
        self.moving_share = sum(each.numel() for each in self.end.values()) / count

    def load(self, weights: Tensor, at: float) -> None:
        """Give the model these weights, and the buffers that belong at λ = ``at``."""
        self._load(unflatten(weights, list(self.parameters.values())), at)

    @torch.no_grad()
    def _load(self, tensors: Iterable[Tensor], at: float) -> None:
        for parameter, tensor in zip(self.parameters.values(), tensors, strict=True):
            parameter.copy_(tensor.to_dense())
        mutation.allow(self.parameters.values())
        self.place = at
        for name, (start, end) in self._buffers.items():
            self._model.get_buffer(name).copy_(start.lerp(end, at))

    def line(self) -> Line:
        return Line(self.start.values(), self.end.values())

    def load_on_line(self, at: float) -> None:
        self._load(self.line().tensors(at), at)

    def distance_from_end(self) -> float:
        """That of the model's weights now."""
        offsets = (self.parameters[name].detach() - end for name, end in self.end.items())
        return math.hypot(*(offset.norm().item() for offset in offsets))

    def load_start(self) -> None:
        self._load(self.start.values(), 0.0)

    def load_end(self) -> None:
        self._load(self.end.values(), 1.0)

    def start_new_rows(self, rows: Mapping[str, Tensor], rule: HeadStart, scale: float) -> None:
        """Set the start's ``rows`` (a mask for each parameter), which only new classes use."""
        if rule == "previous":
            return
        for name, mask in rows.items():
            block = self.end[name][mask]
            if rule == "trained":
                pass
            elif block.ndim == 1:
                # The rules are for matrices. A gain or a task token stays as the model made it.
                block = block.zero_() if name.endswith("bias") else self.start[name][mask]
            elif rule == "uniform":
                block.uniform_(-scale, scale)
            else:
                fan_out, fan_in = len(block), block[0].numel()
                variance = {"kaiming": 1 / fan_out, "xavier": 2 / (fan_out + fan_in), "normal": scale**2}
                block.normal_(0, variance[rule] ** 0.5)
            self.start[name][mask] = block
