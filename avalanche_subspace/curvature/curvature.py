"""The one owner of old tasks' curvature. Every method reads it here."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from avalanche_subspace.core.checks import check_counts
from avalanche_subspace.core.data.loaders import Data, Forward, as_objective
from avalanche_subspace.core.data.objective import Objective
from avalanche_subspace.core.data.structure import Roles, roles_in
from avalanche_subspace.core.isolation import derived_seed, private_randomness
from avalanche_subspace.core.precision import full_precision
from avalanche_subspace.core.state import STATE_VERSION, StateDict, check_version
from avalanche_subspace.core.tensors import at_least_float32, common_slice, flatten, resized_like
from avalanche_subspace.core.weights import Patterns, Weights, as_patterns, is_selected
from avalanche_subspace.curvature import blocks_old as factors
from avalanche_subspace.curvature import factors as lowrank
from avalanche_subspace.curvature.blocks_old import Factors
from avalanche_subspace.curvature.eigenbasis import Basis, eigenbasis
from avalanche_subspace.curvature.estimation import request as measuring
from avalanche_subspace.curvature.estimation.moments import Moments
from avalanche_subspace.curvature.factors import RANK, Factor
from avalanche_subspace.curvature.layers import Layer, as_layer
from avalanche_subspace.curvature.layers.lora import merged


@dataclass(frozen=True)
class LayerCurvature:
    """``outputs`` ⊗ ``inputs`` is the sum over the tasks, for the columns of ``layer``."""

    layer: Layer
    outputs: Factor
    inputs: Factor
    tasks: float
    mean: Tensor | None = None

    def only(self, wanted: Callable[[Tensor], bool]) -> "LayerCurvature":
        layer, columns = self.layer.only(wanted)
        return replace(self, layer=layer, inputs=lowrank.part(self.inputs, columns))

    def bases(self) -> tuple[Basis, Basis]:
        return eigenbasis(self.outputs), eigenbasis(self.inputs)


class DiagonalCurvature(NamedTuple):
    """``values`` is for the leading corner of the ``parameters``, which have this ``shape`` when joined."""

    parameters: list[Tensor]
    shape: torch.Size
    values: Tensor


class Curvature:
    """How much a model's outputs on old tasks mind each change of its weights.

    Measure it once, where the old data is, and ship it with the weights. ``Protection.remember``,
    ``CurvaturePath`` and ``ProtectionCallback`` take it in place of batches. It holds no samples, and its
    size does not grow with the number of tasks.

    For a linear or convolutional layer, it is G ⊗ A. A is the second moment of the layer's inputs, and G
    that of the gradients of the model's outputs by the layer's outputs, so the training loss plays no
    part. Every other parameter gets one number for each weight: normalisation, embeddings, and any weight
    that is tied or also used outside its layer. LoRA counts as a change of the weight that it adapts.
    Several tasks are kept as one Kronecker product with the trace of their sum, which is exact if they
    agree on G or on A. Passes run in the weights' precision without TF32, sums are in float32 at least, and
    decompositions are in float64 on every device.

    Args:
        model: the model to measure. It may be compiled or wrapped in ``DistributedDataParallel``.
        rank: the number of eigenpairs that are kept of a wide factor, whose other eigenvalues are replaced
            by their mean. A factor is wide if its side n is above twice the rank, and either n is above
            1,024 or the layer has over 250,000 weights. It then takes 4 · rank · n bytes, and 2.5 times
            that while a Nyström sketch gathers it. A convolution with over 512 inputs uses at most 2,048
            patches of a batch. None keeps every factor whole, in about 12 · n² bytes, and gives layers
            with a side above 5,000 a diagonal.
        samples: the number of a task's samples that its curvature rests on, at most ten million.
        parameters: names or patterns, such as ``"features.*"``, of the parameters to cover. A module's name
            stands for all that it holds. By default, all that train, except Avalanche's task heads.
        forward: ``forward(model, batch)`` gives the outputs, for batches that need more than the default.
        scaled: whether to keep the true scale, which ``change`` and the forecast of ``explain_forgetting``
            need. That takes two more backward passes and triples the memory. The protection and the path read
            each task at a mean eigenvalue of 1.

    Examples:
        >>> curvature = Curvature(model)
        >>> curvature.add(tasks[0])
        >>> tuned = copy.deepcopy(model)
        >>> train(tuned, torch.optim.SGD(tuned.parameters(), lr=0.1), tasks[1])
        >>> list(curvature.change(tuned))
        ['0', '2']
    """

    def __init__(
        self,
        model: nn.Module | Weights,
        *,
        rank: int | None = RANK,
        samples: int = 2000,
        parameters: Patterns = None,
        forward: Forward | None = None,
        scaled: bool = True,
    ) -> None:
        check_counts(samples=samples, rank=1 if rank is None else rank)
        self.weights = Weights.of(model)
        self.rank, self.samples, self.parameters, self.forward = (
            rank,
            samples,
            as_patterns(parameters),
            forward,
        )
        self.tasks = 0
        self.balanced = factors.empty()
        self.scaled = factors.empty() if scaled else None
        self.fisher = factors.empty() if scaled else None
        self.spread = 0.0
        self.roles = Roles(idle=[], heads=[], statistics=[])

    def add(self, batches: "Data | Curvature", *, forward: Forward | None = None) -> None:
        """Measure one more task, at the model's weights as they are.

        Args:
            batches: any iterable of batches, such as a ``DataLoader``. Labels are not needed. Another
                ``Curvature`` adds the tasks that it holds.
            forward: takes the place of the constructor's, for this call.
        """
        if isinstance(batches, Curvature):
            self._include(batches)
            return
        self.check_memory("Curvature")
        with private_randomness(seed := derived_seed("Curvature", self.tasks)):
            objective = as_objective(batches, self.weights, self.samples, forward or self.forward)
            roles = roles_in(self.weights, objective, seed)
            self.measure(objective, seed)
        self.roles = roles

    @torch.no_grad()
    def change(self, other_model: nn.Module) -> dict[str, float]:
        """By module name, the estimated squared change of the outputs from the model to ``other_model``.

        Logits are centred over the classes. The squares are summed over the classes, averaged over a task's
        samples or tokens, and summed over the tasks. Each module counts as if it alone had changed, and
        rows that a head has gained count for nothing. The estimate is for small changes.
        """
        if self.scaled is None or not self.tasks:
            raise ValueError("change() needs a Curvature with scaled=True, to which a task has been added")
        if Weights(other_model).model is self.weights.model:
            raise ValueError("change() compares two models. Take copy.deepcopy(model) before training.")
        ours, theirs = (Weights(merged(model)) for model in (self.weights.model, other_model))
        later, ways = theirs.parameters(), {}
        for name, parameter in ours.parameters().items():
            if name not in later or later[name].ndim != parameter.ndim:
                raise ValueError(f"other_model has no {name} like this model's, so it is not a version of it")
            ways[name] = resized_like(later[name], at_least_float32(parameter)).sub_(parameter)
        return self.seen_from(ours).change_along(ways)

    def state_dict(self) -> StateDict:
        """What has been measured, as plain data. ``torch.load(weights_only=True)`` opens it."""
        return {
            "version": STATE_VERSION,
            "method": "Curvature",
            "tasks": self.tasks,
            "balanced": self.balanced,
            "scaled": self.scaled,
            "fisher": self.fisher,
            "spread": self.spread,
            "roles": self.roles,
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Replace what has been measured. The settings stay those that this object was given."""
        if state.get("method") != "Curvature":
            raise ValueError("This is not the state_dict() of a Curvature")
        check_version(self, state["version"])
        check_fits(self.weights, state["balanced"])
        self.tasks, self.balanced, self.scaled = state["tasks"], state["balanced"], state["scaled"]
        self.roles, self.fisher, self.spread = state["roles"], state["fisher"], state["spread"]

    # What the methods use.

    def seen_from(self, weights: Weights) -> "Curvature":
        """The same curvature, for another version of the model."""
        view = copy.copy(self)
        view.weights = weights
        return view

    def check_memory(self, subject: str) -> None:
        measuring.check_memory(self.weights, self.parameters, subject, self.rank)

    def measure(self, objective: Objective, seed: int, *, merge_adapters: bool = True) -> None:
        self.add_moments(self.moments(objective, seed, merge_adapters=merge_adapters))

    def moments(self, objective: Objective, seed: int, *, merge_adapters: bool) -> Moments:
        request = measuring.Request(
            self.samples,
            self.parameters and tuple(self.parameters),
            self.rank,
            earlier=measuring.columns_of(self.balanced["layers"]),
            merge_adapters=merge_adapters,
            kinds=("plain",) if self.scaled is None else ("fisher", "centred", "plain"),
        )
        return measuring.measure(objective, self.weights, request, seed)

    def add_moments(self, moments: Moments) -> None:
        true = (
            self.scaled and factors.true_to_scale(moments, each, self.weights)
            for each in (moments.centred, moments.fisher)
        )
        self._add(factors.balanced(moments, self.weights), *true, tasks=1, spread=moments.spread)

    def layers(self, *, scaled: bool = False) -> Iterator[tuple[str, LayerCurvature]]:
        """Those that the model has now, on their devices. One that has grown is larger than its factors."""
        modules = self.weights.modules()
        for name, kept in self._factors(scaled)["layers"].items():
            if layer := as_layer(modules.get(name), kept["bias"], kept["unit"]):
                device = layer.module.weight.device
                outputs, inputs = (
                    lowrank.moved(kept["outputs"], device),
                    lowrank.moved(kept["inputs"], device),
                )
                yield (
                    name,
                    LayerCurvature(
                        layer, lowrank.divided(outputs, kept["count"]), inputs, kept["count"], kept["mean"]
                    ),
                )

    def diagonals(self, *, scaled: bool = False) -> Iterator[tuple[str, DiagonalCurvature]]:
        groups = self.weights.groups()
        for name, values in self.weights.with_untied_copies(self._factors(scaled)["diagonal"]).items():
            if name in groups:
                parameters, shape = groups[name]
                yield name, DiagonalCurvature(parameters, shape, values.to(parameters[0].device))

    @torch.no_grad()
    def change_along(self, ways: Mapping[str, Tensor], *, scaled: bool = True) -> dict[str, float]:
        """For these changes of the parameters, by name. Balanced factors give that of one output."""
        names, changes = {id(p): name for name, p in self.weights.parameters().items()}, dict[str, float]()

        def way(parameter: Tensor) -> Tensor:
            return (
                ways[name]
                if (name := names[id(parameter)]) in ways
                else torch.zeros_like(at_least_float32(parameter))
            )

        with full_precision(self.weights.device):
            for name, each in self.layers(scaled=scaled):
                matrix = each.layer.join([way(parameter) for parameter in each.layer.parameters])
                size = 1 if scaled else self.size_of(name) / each.tasks
                changes[name] = size * lowrank.squared_norm(matrix, each.outputs, each.inputs).item()
        for name, (parameters, shape, values) in self.diagonals(scaled=scaled):
            squares = flatten(map(way, parameters)).view(shape)[common_slice(shape, values.shape)].square_()
            module, size = name.rpartition(".")[0], 1 if scaled else self.size_of(name) / self.tasks
            changes[module] = changes.get(module, 0) + size * squares.mul_(values).sum().item()
        return changes

    def in_fisher_norm(self) -> "Curvature":
        """The same, with the softmax's Fisher information in place of the centred logits' squares."""
        view = self.seen_from(self.weights)
        view.scaled = self.fisher
        return view

    def size_of(self, name: str) -> float:
        """The true mean eigenvalue of a layer or a diagonal for one output, summed over the tasks."""
        sizes = self.balanced["sizes"]
        return sizes[name] if name in sizes else self.weights.with_untied_copies(sizes)[name]

    def _factors(self, scaled: bool) -> Factors:
        kept = self.scaled if scaled else self.balanced
        assert kept is not None
        return kept

    def _include(self, other: "Curvature") -> None:
        if not other.tasks:
            raise ValueError("This Curvature is empty. Call its add() or load_state_dict() first.")
        if self.scaled is not None and other.scaled is None:
            raise ValueError("A Curvature with scaled=False cannot be added to one that keeps the true scale")
        check_fits(self.weights, other.balanced)

        def chosen(kept: Factors) -> Factors:
            return factors.only(
                kept,
                lambda name: is_selected(f"{name}.weight".lstrip("."), self.parameters),
                lambda name: is_selected(name, self.parameters),
            )

        self._add(
            chosen(other.balanced),
            *(each and chosen(each) for each in (other.scaled, other.fisher)),
            tasks=other.tasks,
            spread=other.spread,
        )
        self.roles = other.roles

    def _add(self, balanced: Factors, *true: Factors | None, tasks: int, spread: float) -> None:
        balanced, pairs = (
            factors.total(self.balanced, balanced),
            zip((self.scaled, self.fisher), true, strict=True),
        )
        self.scaled, self.fisher = (ours and theirs and factors.total(ours, theirs) for ours, theirs in pairs)
        self.balanced, self.tasks, self.spread = balanced, self.tasks + tasks, self.spread + spread


def check_fits(weights: Weights, kept: Mapping[str, object]) -> None:
    """Refuse what was measured on another model. This one may have grown since."""
    modules, groups, unknown = weights.modules(), weights.groups(), []
    for part, entries in kept.items():
        assert isinstance(entries, Mapping)
        for name, entry in entries.items() if part != "sizes" else ():
            if part == "layers":
                fits = _layer_fits(entry, as_layer(modules.get(name), entry["bias"]))
            else:
                shape = entry.shape[1:] if part == "hessian" else entry.shape
                live = groups[name][1] if name in groups else None
                fits = live is not None and len(live) == len(shape) and all(map(int.__le__, shape, live))
            unknown += [] if fits else [name or "the model itself"]
    if unknown:
        raise ValueError(
            f"The curvature is that of {', '.join(sorted(unknown))}, which this model lacks or has in a "
            "smaller size. Use it with the model that it was measured on."
        )


def _layer_fits(kept: Mapping[str, Factor], layer: Layer | None) -> bool:
    if layer is None or (layer.bias and layer.module.bias is None):
        return False
    groups, outputs, inputs = layer.shape
    sides = {"outputs": outputs, "inputs": inputs, "projector": inputs}
    shapes = {key: lowrank.roots_or_whole(kept[key]).shape for key in sides.keys() & kept}
    return all(shape[0] == groups and shape[1] <= sides[key] for key, shape in shapes.items())
