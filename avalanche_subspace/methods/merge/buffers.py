"""Estimating buffers, such as BatchNorm's statistics, that fit the weights at a point between two models."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from avalanche_subspace.core.data.objective import Passes
from avalanche_subspace.core.data.structure import buffers_in_training, float_buffers, with_float_buffers
from avalanche_subspace.core.endpoints import Endpoints, Tensors
from avalanche_subspace.core.tensors import at_least_float32
from avalanche_subspace.core.weights import child_name
from avalanche_subspace.curvature.block_diagonal import BlockDiagonal
from avalanche_subspace.curvature.blocks.layout import MatrixLayout

# The samples of each task on which the buffers are estimated.
SAMPLES = 512
# Enough for a power iteration to converge, and for a running mean to forget its start.
_SETTLING_PASSES = 40
# Running statistics lag behind the weights. An endpoint's lag fades out over this much of the path.
_LAG_FADES_OVER = 0.25


class Statistics(NamedTuple):
    mean: Tensor
    variance: Tensor


class _Side(NamedTuple):
    """One endpoint and its task.

    Attributes:
        passes: over its own data if it ``has_data``, and else over the other side's.
        mean_inputs: by layer, the layout of its weight and its mean input. None if it has no curvature.
    """

    position: int
    tensors: Tensors
    passes: Passes
    has_data: bool
    mean_inputs: dict[str, tuple[MatrixLayout, Tensor]] | None


class BufferEstimator:
    """Estimates the buffers that differ between two endpoints.

    BatchNorm's statistics are measured on each task's data, and are those of the two tasks' mixture. Near an
    endpoint they approach its running statistics. A task with a curvature in place of data keeps its running
    statistics, and its means follow the layer before, whose mean input the curvature holds. Any other buffer
    starts on the straight line, and its module then updates it in training mode.
    """

    def __init__(
        self,
        endpoints: Endpoints,
        data: tuple[Passes | None, Passes | None],
        curvatures: tuple[BlockDiagonal, BlockDiagonal | None],
    ) -> None:
        self._endpoints = endpoints
        modules = _with_changed_buffers(endpoints)
        self._norms = {name: module for name, module in modules.items() if isinstance(module, _BatchNorm)}
        self._others = {name: module for name, module in modules.items() if name not in self._norms}
        # For each norm that directly follows a layer with a known mean input, that layer.
        self._preceding_layers: dict[str, str] = {}
        if not modules:
            return
        either = data[0] or data[1]
        if either is None:
            raise ValueError(
                f"The buffers of {next(iter(modules))} differ between the two models, and must be measured "
                "again in between. Give batches for at least one end, in place of its Curvature."
            )
        self._sides = [
            _Side(
                index,
                tensors,
                data[index] or either,
                data[index] is not None,
                _mean_inputs(curvatures[index]),
            )
            for index, tensors in enumerate((endpoints.start, endpoints.end))
        ]
        self._at_endpoints = [self._batch_statistics(side.tensors, side.passes) for side in self._sides]

    def at(self, position: float, tensors: Tensors) -> dict[str, Tensor]:
        """The buffers for the parameters in ``tensors``, which are those at this position."""
        endpoints = self._endpoints
        buffers = {
            name: endpoints.on_line(name, position).to(endpoints.end[name]) for name in endpoints.buffers
        }
        if self._others:
            buffers |= self._settled(position, {**tensors, **buffers})
        if self._norms:
            buffers |= self._mixed_statistics(position, {**tensors, **buffers})
        return buffers

    def _mixed_statistics(self, position: float, tensors: Tensors) -> dict[str, Tensor]:
        old_side, new_side = self._sides
        on_old_data = self._batch_statistics(tensors, old_side.passes)
        is_same_data = new_side.passes is old_side.passes
        on_new_data = on_old_data if is_same_data else self._batch_statistics(tensors, new_side.passes)
        buffers = {}
        for name in self._norms:
            old = self._side_statistics(name, old_side, on_old_data.get(name), position, tensors)
            new = self._side_statistics(name, new_side, on_new_data.get(name), position, tensors)
            # The law of total variance, for a mixture with the share ``position`` of the new task.
            between = position * (1 - position) * (old.mean - new.mean).square()
            mean = old.mean.lerp(new.mean, position)
            variance = old.variance.lerp(new.variance, position) + between
            for key, value in zip(_statistics_names(name), (mean, variance), strict=True):
                buffers[key] = value.to(new_side.tensors[key])
        return buffers

    def _side_statistics(
        self, name: str, side: _Side, measured: Statistics | None, position: float, tensors: Tensors
    ) -> Statistics:
        """The statistics of one task's inputs to a norm, under the weights in ``tensors``."""
        running = Statistics(*(at_least_float32(side.tensors[key]) for key in _statistics_names(name)))
        if not side.has_data and side.mean_inputs is not None:
            return Statistics(running.mean + self._mean_shift(name, side, tensors), running.variance)
        if measured is None:
            return running
        # What was measured is corrected by how the running statistics differed from it at the endpoint.
        at_endpoint = self._at_endpoints[side.position][name]
        share = max(1 - abs(position - side.position) / _LAG_FADES_OVER, 0) if side.has_data else 1
        eps = self._norms[name].eps
        mean = measured.mean + share * (running.mean - at_endpoint.mean)
        variance = measured.variance * ((running.variance + eps) / (at_endpoint.variance + eps)) ** share
        return Statistics(mean, variance)

    def _mean_shift(self, norm: str, side: _Side, tensors: Tensors) -> Tensor | float:
        """ΔW·E[x] + Δb, by which the layer before a norm has moved the mean of the norm's inputs."""
        layer = self._preceding_layers.get(norm)
        if side.mean_inputs is None or layer is None or layer not in side.mean_inputs:
            return 0.0

        def change(name: str) -> Tensor:
            return at_least_float32(tensors[name]) - side.tensors[name]

        layout, mean_input = side.mean_inputs[layer]
        matrix = layout.join({name: change(name) for name in layout.names})
        shift = (matrix @ mean_input[:, :, None].to(matrix)).flatten()
        bias = child_name(layer, "bias")
        return shift + change(bias) if bias in tensors else shift

    @torch.no_grad()
    def _batch_statistics(self, tensors: Tensors, passes: Passes) -> dict[str, Statistics]:
        """Each norm's mean and variance, while all normalise with those of the batch, as in training."""
        if not self._norms:
            return {}
        by_batch: defaultdict[str, list[Tensor]] = defaultdict(list)
        latest_output: dict[str, Tensor] = {}

        def after_layer(name: str, _: nn.Module, __: object, output: Tensor) -> None:
            latest_output.clear()
            latest_output[name] = output

        def before_norm(name: str, norm: nn.Module, inputs: Sequence[Tensor]) -> None:
            for layer, output in latest_output.items():
                if output is inputs[0]:
                    self._preceding_layers[name] = layer
            by_channel = at_least_float32(inputs[0]).transpose(0, 1).flatten(1)
            variance, mean = torch.var_mean(by_channel, dim=1, correction=0)
            norm.get_buffer("running_mean").copy_(mean)  # A pass works on copies of the buffers.
            norm.get_buffer("running_var").copy_(variance)
            by_batch[name].append(torch.stack([mean, variance]))

        modules = self._endpoints.weights.modules()
        with self._endpoints.substituted(tensors), ExitStack() as stack:
            for name, norm in self._norms.items():
                stack.enter_context(norm.register_forward_pre_hook(partial(before_norm, name)))
            for name in {name for side in self._sides for name in side.mean_inputs or ()} & modules.keys():
                stack.enter_context(modules[name].register_forward_hook(partial(after_layer, name)))
            for run in passes.each:
                run()
        group = passes.process_group
        means = {name: torch.stack(each).mean(dim=0) for name, each in by_batch.items()}
        sums = group.all_reduce_dict(means, self._endpoints.weights.device)
        return {name: Statistics(*(total / group.size)) for name, total in sums.items()}

    def _settled(self, position: float, tensors: Tensors) -> dict[str, Tensor]:
        """The other buffers after passes of which the share ``position`` is on the new task's data."""
        with self._endpoints.substituted(tensors), buffers_in_training(self._others) as buffers:
            for index in range(_SETTLING_PASSES):
                side = int((index + 1) * position) - int(index * position)
                passes = self._sides[side].passes.each
                passes[index % len(passes)]()
        group = self._sides[0].passes.process_group
        return {
            child_name(module, key): group.broadcast(buffer)
            for module, own in buffers.items()
            for key, buffer in own.items()
        }


def _with_changed_buffers(endpoints: Endpoints) -> dict[str, nn.Module]:
    live = endpoints.weights.buffers()
    changed = {id(live[name]) for name in endpoints.buffers}
    modules = with_float_buffers(endpoints.weights)
    return {name: m for name, m in modules.items() if changed & set(map(id, float_buffers(m).values()))}


def _mean_inputs(curvature: BlockDiagonal | None) -> dict[str, tuple[MatrixLayout, Tensor]] | None:
    if curvature is None:
        return None
    return {
        name: (block.layout.restricted({block.layout.weight})[0], block.mean_input)
        for name, block in curvature.layers.items()
        if block.mean_input is not None
    }


def _statistics_names(norm: str) -> tuple[str, str]:
    return child_name(norm, "running_mean"), child_name(norm, "running_var")
