"""JᵀJ in factors, for the Jacobian J of a model's outputs.

That is the Gauss–Newton matrix of the squared change in the outputs. Each pass is carried back from
random signs, and each layer adds its share as the gradient goes by.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch
from torch import Tensor

from avalanche_subspace.core.data.objective import Passes
from avalanche_subspace.core.data.outputs import (
    centred_like,
    counted_numbers,
    counted_outputs,
    fisher_like,
    softmax_spread,
)
from avalanche_subspace.core.graphs import leaves_behind
from avalanche_subspace.core.isolation import derived_seed, private_randomness
from avalanche_subspace.core.parallel import ProcessGroup
from avalanche_subspace.core.precision import full_precision
from avalanche_subspace.core.progress import with_progress
from avalanche_subspace.core.tensors import at_least_float32
from avalanche_subspace.curvature import factors as lowrank
from avalanche_subspace.curvature.estimation.hooks import Taps, gates_behind, is_nonzero, tapped
from avalanche_subspace.curvature.factors import Factor, SecondMoment
from avalanche_subspace.curvature.layers import Layer

# A layer's input is unfolded in pieces of at most this many numbers.
_UNFOLDED = 1 << 22
# By kind, what the random signs become, given the logits.
_DIRECTIONS = {"plain": lambda signs, _: signs, "centred": centred_like, "fisher": fisher_like}


@dataclass
class Gradients:
    """Sums over samples, for one kind of signs. ``outputs`` is by layer, and ``diagonal`` by parameter.

    ``rows`` counts the samples, tokens or pixels, and ``numbers`` their outputs. Each layer's trace is exact
    but for the plain kind, where it is that of its factors.
    """

    outputs: dict[str, Factor] = field(default_factory=dict)
    diagonal: dict[str, Tensor] = field(default_factory=dict)
    traces: dict[str, float] = field(default_factory=dict)
    rows: float = 0
    numbers: float = 0


@dataclass
class Moments:
    layers: dict[str, Layer]
    inputs: dict[str, Factor] = field(default_factory=dict)
    means: dict[str, Tensor] = field(default_factory=dict)
    spread: float = 1.0
    plain: Gradients | None = None
    centred: Gradients | None = None
    fisher: Gradients | None = None

    @property
    def diagonal(self) -> dict[str, Tensor]:
        either = self.plain or self.centred or self.fisher
        assert either is not None
        return either.diagonal


def second_moments(
    layers: Mapping[str, Layer],
    parameters: Mapping[str, Tensor],
    passes: Passes,
    rank: int | None = None,
    kinds: Sequence[str] = ("plain",),
    units: Mapping[str, float] | None = None,
) -> Moments:
    """The sums over all processes. The model must stay in its mode until they are done.

    A layer whose weight is also used outside it gets a diagonal, which counts every use.
    """
    device, process_group = next(iter(parameters.values())).device, passes.process_group
    sums, own = _Sums(layers, rank, kinds), process_group.shard(passes.each)
    with full_precision(device):
        for turn in with_progress(
            range(max(process_group.all_gather_object(len(own)))), "Measuring curvature"
        ):
            with tapped(layers) as taps:
                with torch.enable_grad():
                    outputs = own[turn]() if turn < len(own) else []
                reached = leaves_behind(outputs)
                outside = {name for name, layer in layers.items() if reached & set(map(id, layer.parameters))}
                if shared := set().union(*process_group.all_gather_object(outside)):
                    break
                others = {name: p for name, p in parameters.items() if id(p) in reached}
                signs = _signs(outputs, process_group, device)
                # Only the signs come from the common stream, so no draw depends on the number of processes.
                with private_randomness(
                    derived_seed("sketch", turn * process_group.size + process_group.rank)
                ):
                    sums.add_in_turn(taps, outputs, signs, others, process_group)
                outputs = signs = []
        else:
            return sums.moments(process_group, device, units or {})
    del outputs, sums
    rest = {name: layer for name, layer in layers.items() if name not in shared}
    return second_moments(rest, parameters, passes, rank, kinds, units)


def _signs(outputs: Sequence[Tensor], process_group: ProcessGroup, device: torch.device) -> list[Tensor]:
    """Every process draws everyone's, and so gets those that one process would draw for its pass."""
    own = []
    for process, layouts in enumerate(process_group.all_gather_object([(y.shape, y.dtype) for y in outputs])):
        drawn = [torch.randn(shape, dtype=dtype, device=device) for shape, dtype in layouts]
        own += [each.sign_() for each in drawn if process == process_group.rank]
    return [sign.to(y.device) for sign, y in zip(own, outputs, strict=True)]


class _Sums:
    def __init__(self, layers: Mapping[str, Layer], rank: int | None, kinds: Sequence[str]) -> None:
        self._layers, self._rank, self._kinds = layers, rank, kinds
        # By "inputs" or the kind of signs, and by layer.
        self._sides: dict[tuple[str, str], SecondMoment] = {}
        for name, layer in layers.items():
            _, outputs, inputs = layer.shape
            self._sides["inputs", name] = SecondMoment(lowrank.rank_for(inputs, outputs, rank))
            self._sides |= {
                (kind, name): SecondMoment(lowrank.rank_for(outputs, inputs, rank)) for kind in kinds
            }
        # By the kind of signs, and a parameter or the layer whose trace it is.
        self._others: dict[tuple[str, str], Tensor] = {}
        self._rows = self._numbers = 0
        self._spread = 0.0
        self._agreed: set[tuple[str, str]] = set()

    def add_in_turn(
        self,
        taps: Taps,
        outputs: Sequence[Tensor],
        signs: list[Tensor],
        others: Mapping[str, Tensor],
        process_group: ProcessGroup,
    ) -> None:
        """The first process to reach a layer chooses its test vectors, so that all sketches can be added."""
        add = cache(partial(self._add, taps, outputs, signs, others))
        for process, called in enumerate(
            process_group.all_gather_object(set(taps.called)) if process_group.size > 1 else ()
        ):
            new = {
                key: each
                for key, each in self._sides.items()
                if each.rank and key[1] in called and key not in self._agreed
            }
            if new:
                if process == process_group.rank:
                    add()
                chosen = {key: each.tests.cpu() for key, each in new.items() if each.tests is not None}
                for key, tests in process_group.broadcast_object(chosen, process).items():
                    new[key].tests = tests
                    self._agreed.add(key)
        add()

    def _add(
        self, taps: Taps, outputs: Sequence[Tensor], signs: list[Tensor], others: Mapping[str, Tensor]
    ) -> None:
        if not outputs:
            return
        gates, doubtful = gates_behind(outputs), dict[object, Tensor]()

        def first_look(kind: str, name: str, call: object, x: Tensor, by_y: Tensor) -> None:
            rows = self._layers[name].output_rows(by_y)
            self._sides[kind, name].add(at_least_float32(rows))
            if kind != "plain":
                self._accumulate((f"{kind} traces", name), self._layers[name].traces(x, rows))
            if kind == self._kinds[-1] and (not gates or is_nonzero(rows).all()):
                self._add_inputs(name, x, is_nonzero(rows))
            elif kind == self._kinds[-1]:
                doubtful[call] = is_nonzero(rows)

        def second_look(name: str, call: object, x: Tensor, by_y: Tensor) -> None:
            if call in doubtful:
                self._add_inputs(name, x, doubtful[call] | is_nonzero(self._layers[name].output_rows(by_y)))

        self._rows += max(map(counted_outputs, outputs))
        self._spread += sum(map(softmax_spread, outputs))
        self._numbers += sum(map(counted_numbers, outputs))
        for kind in self._kinds:
            directions = [_DIRECTIONS[kind](sign, y.detach()) for sign, y in zip(signs, outputs, strict=True)]
            gradients = taps.carry_back(outputs, directions, partial(first_look, kind), list(others.values()))
            # The signs are independent, so the products between samples vanish on average.
            for name, gradient in zip(others, gradients, strict=True):
                if gradient is not None:
                    self._accumulate((kind, name), at_least_float32(gradient.to_dense()).square())
            del gradients
        if doubtful:
            for open_gate in gates:
                open_gate()
            taps.carry_back(outputs, signs, second_look)

    def _accumulate(self, key: tuple[str, str], term: Tensor) -> None:
        self._others[key] = self._others[key].add_(term) if key in self._others else term

    def _add_inputs(self, name: str, x: Tensor, counted: Tensor) -> None:
        """Those that are not padding. Past the layer's limit, a random draw stands for all."""
        layer, places = replace(self._layers[name], bias=False), counted.nonzero()[:, 0]
        limit, weight = (self._rank and layer.most_rows) or len(places), 1.0
        if len(places) > limit:
            places, weight = places[torch.randperm(len(places))[:limit]].sort().values, len(places) / limit
        groups, _, side = layer.shape
        if len(places) == len(counted) and len(places) * groups * side <= 4 * _UNFOLDED:
            self._sides["inputs", name].add(at_least_float32(layer.input_rows(x)))
            return
        for some in places.split(max(_UNFOLDED // (groups * side), 2048)):
            self._sides["inputs", name].add(at_least_float32(layer.input_rows(x, some)), weight)

    def moments(
        self, process_group: ProcessGroup, device: torch.device, units: Mapping[str, float]
    ) -> Moments:
        """A process may never have reached a layer."""
        parts = {
            (*key, part): total for key, each in self._sides.items() for part, total in each.sums.items()
        }
        for (side, name, part), total in process_group.all_reduce_dict(parts, device).items():
            self._sides[side, name].sums[part] = total
        others, rows = (
            process_group.all_reduce_dict(self._others, device),
            sum(process_group.all_gather_object(self._rows)),
        )
        numbers = sum(process_group.all_gather_object(self._numbers))
        totals = [*others.values(), *(total for each in self._sides.values() for total in each.sums.values())]
        if not all(total.sum().isfinite() for total in totals):
            raise FloatingPointError("The curvature is not finite")
        del parts, totals
        found = {
            kind: Gradients(
                diagonal={n: d for (k, n), d in others.items() if k == kind}, rows=rows, numbers=numbers
            )
            for kind in self._kinds
        }
        moments = Moments(
            {}, plain=found.get("plain"), centred=found.get("centred"), fisher=found.get("fisher")
        )
        moments.spread = sum(process_group.all_gather_object(self._spread)) / max(rows, 1)
        for name, layer in self._layers.items():
            if (inputs := self._sides.pop(("inputs", name))).sums:
                moments.layers[name] = layer = replace(layer, unit=units.get(name) or inputs.typical_size())
                moments.inputs[name] = inputs.factor(layer.unit if layer.bias else None)
                moments.means[name] = inputs.sums["sum"] / inputs.sums["count"].clamp(min=1)
                for kind in self._kinds:
                    found[kind].outputs[name] = self._sides.pop((kind, name)).factor()
                if moments.plain:
                    product = lowrank.traces(moments.plain.outputs[name]) @ lowrank.traces(
                        moments.inputs[name]
                    )
                    moments.plain.traces[name] = (product / inputs.sums["count"].clamp(min=1)).item()
                for kind in set(self._kinds) - {"plain"}:
                    of_weight, of_bias = others[f"{kind} traces", name].tolist()
                    found[kind].traces[name] = of_weight + layer.bias * layer.unit**2 * of_bias
        return moments
