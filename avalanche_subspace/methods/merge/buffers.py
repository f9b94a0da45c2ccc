"""Buffers that fit the weights at a point between two models."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from avalanche_subspace.core.data.objective import Passes
from avalanche_subspace.core.data.structure import buffers_in_training, saved_buffers, with_own_buffers
from avalanche_subspace.core.tensors import at_least_float32
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.curvature.curvature import Curvature

Tensors = Mapping[str, Tensor]
SAMPLES = 512
# Enough for a power iteration to converge, and for a running mean to forget its start.
_SETTLING_PASSES = 40
# Stored statistics lag behind the weights. That lag is kept for a quarter of the way.
_FADING = 4


class FittedBuffers:
    """Those that differ between the ``ends``. ``sides`` has passes over each end's data, or over either's.

    BatchNorm's statistics are measured on each side's data, and mixed by the position. Near an end they
    approach the stored ones. A side with a curvature in place of data keeps the stored ones, and its means
    follow the layer before, whose mean input is known. Any other buffer starts on the straight line, and is
    then left to its module in training mode. ``visiting`` gives the model some tensors for a while.
    """

    def __init__(
        self,
        weights: Weights,
        ends: tuple[Tensors, Tensors],
        sides: tuple[Passes | None, Passes | None],
        curvatures: tuple[Curvature, Curvature | None],
        visiting: Callable[[Tensors], AbstractContextManager[None]],
    ) -> None:
        self._ends, self._visiting = ends, visiting
        self._names = {
            id(buffer): name
            for name, buffer in weights.buffers().items()
            if ends[0][name] is not ends[1][name]
        }
        changed = {
            name: module
            for name, module in with_own_buffers(weights).items()
            if any(id(buffer) in self._names for buffer in saved_buffers(module).values())
        }
        self._norms = {name: module for name, module in changed.items() if isinstance(module, _BatchNorm)}
        self._others = {name: module for name, module in changed.items() if name not in self._norms}
        if changed and sides == (None, None):
            raise ValueError(
                f"The buffers of {next(iter(changed))} differ between the two models, and must be measured "
                "again in between. Give batches for at least one end, in place of its Curvature."
            )
        self._sides = [side for side in (sides[0] or sides[1], sides[1] or sides[0]) if side and changed]
        self._has_data = [side is not None for side in sides]
        # For each end, the layers whose mean input is known; and for each norm, the layer that feeds it.
        self._known = [
            None
            if each is None
            else {n: (c.layer, c.mean) for n, c in each.seen_from(weights).layers() if c.mean is not None}
            for each in curvatures
        ]
        self._modules, self._fed_by = weights.modules(), dict[str, str]()
        self._at_ends = [
            self._batch_statistics(end, side) for end, side in zip(ends, self._sides, strict=False)
        ]

    def at(self, position: float, parameters: Tensors) -> dict[str, Tensor]:
        start, end = self._ends
        real = (name for name in self._names.values() if end[name].is_floating_point())
        result = {
            name: at_least_float32(start[name]).lerp(at_least_float32(end[name]), position).to(end[name])
            for name in real
        }
        if self._others:
            result |= self._settled(position, {**parameters, **result})
        if self._norms:
            result |= self._statistics(position, {**parameters, **result})
        return result

    def _statistics(self, position: float, tensors: Tensors) -> dict[str, Tensor]:
        old = self._batch_statistics(tensors, self._sides[0])
        measured = (
            old,
            old if self._sides[1] is self._sides[0] else self._batch_statistics(tensors, self._sides[1]),
        )
        result: dict[str, Tensor] = {}
        for name, norm in self._norms.items():
            keys = [f"{name}.running_{kind}".lstrip(".") for kind in ("mean", "var")]
            means, variances = [], []
            for side, (end, then, now) in enumerate(zip(self._ends, self._at_ends, measured, strict=True)):
                mean, variance = (at_least_float32(end[key]) for key in keys)
                if not self._has_data[side] and self._known[side] is not None:
                    mean = mean + self._shift(name, side, tensors)
                elif name in now:
                    stored = max(1 - _FADING * abs(position - side), 0) if self._has_data[side] else 1
                    mean = now[name][0] + stored * (mean - then[name][0])
                    variance = now[name][1] * ((variance + norm.eps) / (then[name][1] + norm.eps)) ** stored
                means.append(mean)
                variances.append(variance)
            between = position * (1 - position) * (means[0] - means[1]).square()
            mixed = means[0].lerp(means[1], position), variances[0].lerp(variances[1], position) + between
            result |= {key: value.to(self._ends[1][key]) for key, value in zip(keys, mixed, strict=True)}
        return result

    def _shift(self, norm: str, side: int, tensors: Tensors) -> Tensor | float:
        """How far these weights move the mean of that side's inputs to the norm."""
        if (known := (self._known[side] or {}).get(name := self._fed_by.get(norm, "?"))) is None:
            return 0.0

        def change(kind: str) -> Tensor:
            key = f"{name}.{kind}".lstrip(".")
            return at_least_float32(tensors[key]) - self._ends[side][key]

        layer, mean = known
        shift = (
            replace(layer, bias=False).join([change("weight")]) @ mean[:, :, None].to(change("weight"))
        ).flatten()
        return shift if layer.module.bias is None else shift + change("bias")

    @torch.no_grad()
    def _batch_statistics(self, tensors: Tensors, passes: Passes) -> dict[str, Tensor]:
        """Each layer's mean and variance, while all normalise with those of the batch, as in training."""
        found: defaultdict[str, list[Tensor]] = defaultdict(list)

        latest: list[tuple[str, Tensor]] = []

        def after(name: str, _: nn.Module, __: object, output: Tensor) -> None:
            latest[:] = [(name, output)]

        def before(name: str, norm: nn.Module, inputs: Sequence[Tensor]) -> None:
            if latest and latest[0][1] is inputs[0]:
                self._fed_by[name] = latest[0][0]
            variance, mean = torch.var_mean(
                at_least_float32(inputs[0]).transpose(0, 1).flatten(1), dim=1, correction=0
            )
            norm.get_buffer("running_mean").copy_(mean)
            norm.get_buffer("running_var").copy_(variance)
            found[name].append(torch.stack([mean, variance]))

        with self._visiting(tensors), ExitStack() as stack:
            for name, norm in self._norms.items():
                stack.enter_context(norm.register_forward_pre_hook(partial(before, name)))
            for name in {name for known in self._known for name in known or ()}:
                stack.enter_context(self._modules[name].register_forward_hook(partial(after, name)))
            for run in passes.each if self._norms else ():
                run()
        means = {name: torch.stack(each).mean(dim=0) for name, each in found.items()}
        device = next(iter(tensors.values())).device
        return {
            name: total / passes.process_group.size
            for name, total in passes.process_group.all_reduce_dict(means, device).items()
        }

    def _settled(self, position: float, tensors: Tensors) -> dict[str, Tensor]:
        with self._visiting(tensors), buffers_in_training(self._others) as buffers:
            for turn in range(_SETTLING_PASSES):
                passes = self._sides[int((turn + 1) * position) - int(turn * position)].each
                passes[turn % len(passes)]()
        found = {f"{name}.{key}".lstrip("."): b for name, each in buffers.items() for key, b in each.items()}
        return {name: self._sides[0].process_group.broadcast(buffer) for name, buffer in found.items()}
