"""Keep later tasks out of the directions in which earlier ones are sharp."""

import math
import operator
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

from avalanche_subspace.core.checks import check_choice, check_counts, check_range, refuse_unused
from avalanche_subspace.core.data.loaders import Criterion, Data, Forward
from avalanche_subspace.core.data.objective import Objective
from avalanche_subspace.core.state import StateDict
from avalanche_subspace.core.tensors import resized_like, zero_padded
from avalanche_subspace.core.weights import Patterns
from avalanche_subspace.curvature.curvature import Curvature
from avalanche_subspace.curvature.factors import RANK
from avalanche_subspace.curvature.hessian import krylov, sampling
from avalanche_subspace.curvature.layers.lora import adapters_of
from avalanche_subspace.methods import top_hessian
from avalanche_subspace.methods.filtering import FilteringMethod, Kept
from avalanche_subspace.methods.filters import DiagonalFilter, Filter, KroneckerFilter, LoRAFilter
from avalanche_subspace.methods.pull import DiagonalPull, KroneckerPull, LoRAPull, Pull

# The pull's stiffness, alone and where a path follows.
ALONE_STIFFNESS, STIFFNESS = 180.0, 60.0
_EASING_STEPS, _EASIEST = 30, 0.1
_USUAL_STRENGTH, _LEAST_DOUBT = 5.0, 0.05


def check_settings(
    strength: float | None, projection: str, curvature: str, k: int, rank: int | None, fast_kernels: bool
) -> None:
    check_range(0, 1e12, strength=strength or 0)
    check_choice("projection", projection, ("soft", "hard"))
    check_choice("curvature", curvature, ("kronecker", "hessian"))
    check_counts(k=k, rank=1 if rank is None else rank)
    unused = {"rank": RANK} if curvature == "hessian" else {"k": 50, "fast_kernels": True}
    refuse_unused({"k": k, "rank": rank, "fast_kernels": fast_kernels}, unused, f"curvature={curvature!r}")


class Protection(FilteringMethod):
    """Keep the curvature of past tasks, and take it out of each weight change.

    For each layer, the curvature is the mean of the tasks' output factors times the sum of their input
    factors, each scaled to a mean eigenvalue of 1. By default, each step is followed by the pull of
    ``Consolidation``, three times as stiff and without its path. With a ``strength``, each change is filtered
    instead: along an eigenvector with eigenvalue λ, it is divided by 1 + strength · λ. Both act on the change
    that the optimiser has made, so momentum, weight decay and Adam all work. Kin are the online Laplace
    approximation of Ritter et al. (2018), and the natural continual learning of Kao et al. (2021).

    Args:
        model: the model to protect. It may be compiled or wrapped in ``DistributedDataParallel``.
        strength: more keeps old tasks better, and learns new ones more slowly, so it needs tuning together
            with the learning rate. A hard projection and the Hessian always filter, by default at 5.
        projection: ``"soft"``, as above, or ``"hard"``: directions with strength · λ > 1 are removed,
            and the rest pass whole.
        curvature: ``"kronecker"`` factors for each layer, or the ``"hessian"``'s top k eigenpairs.
        k: the number of those, for all past tasks together.
        samples: as for ``Curvature``.
        parameters: as for ``Curvature``.
        freeze_statistics: whether BatchNorm keeps, and trains with, the first task's statistics.
        forward: as for ``Curvature``.
        fast_kernels: for the Hessian, whether to use our quicker second derivatives of common layers.
        rank: as for ``Curvature``.

    Attributes:
        treatment: for each parameter, ``"kronecker"``, ``"diagonal"``, ``"hessian"`` or ``"free"``.
            ``remember`` fills it.

    Examples:
        >>> protection = Protection(model)
        >>> handle = protection.attach(optimizer)
        >>> for loader in tasks:
        ...     train(model, optimizer, loader)
        ...     protection.remember(loader)
        >>> protection.treatment["0.weight"]
        'kronecker'
    """

    NAME = "Protection"

    def __init__(
        self,
        model: nn.Module,
        *,
        strength: float | None = None,
        projection: Literal["soft", "hard"] = "soft",
        curvature: Literal["kronecker", "hessian"] = "kronecker",
        k: int = 50,
        samples: int = 2000,
        parameters: Patterns = None,
        freeze_statistics: bool = True,
        forward: Forward | None = None,
        fast_kernels: bool = True,
        rank: int | None = RANK,
    ) -> None:
        super().__init__(model, samples, parameters, freeze_statistics, forward)
        check_settings(strength, projection, curvature, k, rank, fast_kernels)
        self.strength = strength
        self.projection = projection
        self.curvature = curvature
        self.k = k
        self.fast_kernels = fast_kernels
        self.rank = rank
        self.is_followed_by_path = False
        self._default_strength: float | None = None
        self._spread, self._patterns = 0.0, self.parameters
        # Where the task began. They are made at the end of the one before, and filled in at the first step.
        self._anchors: dict[str, Tensor] = {}
        self._steps = 0

    def remember(
        self, batches: Data | Curvature, *, forward: Forward | None = None, criterion: Criterion | None = None
    ) -> None:
        """Measure the model on a task's data, and protect that task from now on.

        Args:
            batches: any iterable of batches, such as a ``DataLoader``, or a ``Curvature`` of this model.
                Only the Hessian needs labels.
            forward: ``forward(model, batch)`` gives the outputs, for this call.
            criterion: ``criterion(outputs, targets)`` gives the loss whose Hessian is taken. By default it
                is the output's own ``loss``, or else the cross-entropy.
        """
        self.remember_task(self.task_of(batches, forward, criterion), self._tasks)

    def state_dict(self) -> StateDict:
        """What has been remembered, as plain data. ``torch.load(weights_only=True)`` opens it."""
        anchors = dict(self._anchors) if self._has_begun else {}
        return super().state_dict() | {
            "anchors": anchors,
            "default_strength": self._default_strength,
            "spread": self._spread,
            "steps": self._steps,
        }

    def restore(self, state: StateDict) -> None:
        self._anchors, self._default_strength = dict(state["anchors"]), state["default_strength"]
        self._steps, self._spread = state["steps"], state["spread"]
        super().restore(state)

    def remember_task(self, task: Objective | Curvature, index: int) -> None:
        super().remember_task(task, index)
        self._steps = 0

    def before_step(self, optimizer: Any) -> None:
        super().before_step(optimizer)
        if self._kept and not self._has_begun:
            live = self.weights.parameters()
            held = set(map(id, self._held()))
            self._anchors = {name: a for name, a in self._anchors.items() if id(live.get(name)) in held}
            for name, anchor in self._anchors.items():
                anchor.copy_(live[name].detach())
        self._steps += bool(self._kept)

    @property
    def _has_begun(self) -> bool:
        return self._steps > 0

    @property
    def _filter_strength(self) -> float | None:
        """None if it pulls."""
        if self.strength is not None:
            return self.strength
        can_pull = (self.projection, self.curvature) == ("soft", "kronecker")
        return self._default_strength if can_pull else _USUAL_STRENGTH

    def _filter(self, each: Filter | Pull) -> None:
        if isinstance(each, Pull):
            # A long task has seen more data, and may move further.
            each.apply(
                self._before, self._stiffness() * max((1 + self._steps / _EASING_STEPS) ** -0.5, _EASIEST)
            )
        else:
            super()._filter(each)

    def _stiffness(self) -> float:
        return STIFFNESS if self.is_followed_by_path else ALONE_STIFFNESS

    def _gain(self, curvature: Tensor) -> Tensor:
        scaled = (_USUAL_STRENGTH if self._filter_strength is None else self._filter_strength) * curvature
        return 1 / (1 + scaled) if self.projection == "soft" else (scaled <= 1).to(scaled)

    def check(self) -> None:
        if self.curvature == "kronecker":
            super().check()
        else:
            sampling.check_memory(
                self.weights, self.parameters, self.k, krylov.vectors_held(self.k) + 4 * self.k
            )

    def _with_task(self, task: Objective | Curvature, seed: int) -> Kept:
        if self.curvature == "hessian":
            if isinstance(task, Curvature):
                raise ValueError(
                    "A Curvature holds Kronecker factors. For curvature='hessian', give batches."
                )
            sampler = sampling.ObjectiveSampler(
                task,
                self.weights,
                self.parameters,
                k=1,
                samples=self.samples,
                seed=seed,
                fast_kernels=self.fast_kernels,
            )
            rows = top_hessian.with_task(self._kept.get("hessian", {}), sampler, self.weights, self.k)
            return self._kept | {"hessian": rows}
        curvature = self._curvature()
        if isinstance(task, Curvature):
            curvature.add(task)
        else:
            curvature.measure(task, seed)
        self._spread = curvature.spread if self.parameters == self._patterns else self._spread
        return self._kept | curvature.balanced

    def _curvature(self) -> Curvature:
        curvature = Curvature(
            self.weights, rank=self.rank, samples=self.samples, parameters=self.parameters, scaled=False
        )
        curvature.balanced = {
            "layers": self._kept.get("layers", {}),
            "diagonal": self._kept.get("diagonal", {}),
            "sizes": self._kept.get("sizes", {}),
        }
        curvature.tasks, curvature.spread = self._tasks, self._spread
        return curvature

    def _make_filters(self) -> dict[str, Filter | Pull]:
        filters: dict[str, Filter | Pull] = {}
        curvature, adapters = (
            self._curvature(),
            adapters_of(self.weights, self.weights.chosen(self.parameters)),
        )
        names, gain, strength = (
            {id(p): name for name, p in self.weights.parameters().items()},
            self._gain,
            self._filter_strength,
        )

        # The layers' changes add up, and the square of a sum is at most their number times the sum of
        # squares.
        depth = max(len(curvature.balanced["layers"]), 1)
        # A change of the logits matters less to a model that is sure of its predictions.
        doubt = max(self._spread / max(self._tasks, 1), _LEAST_DOUBT)

        def anchor(parameter: Tensor) -> Tensor:
            kept = self._anchors.get(name := names[id(parameter)])
            fits = (
                kept is not None
                and self._has_begun
                and (kept.shape, kept.dtype, kept.device)
                == (parameter.shape, parameter.dtype, parameter.device)
            )
            self._anchors[name] = self._anchors[name] if fits else resized_like(kept, parameter)
            return self._anchors[name]

        def reach(name: str, count: int) -> float:
            """Times a step's length, it is about the change of an output that a random step would make."""
            return depth * doubt * (curvature.size_of(name) / self._tasks / count) ** 0.5

        for name, whole in curvature.layers():
            trained = whole.only(lambda parameter: parameter.requires_grad and parameter.is_leaf)
            count = math.prod(whole.layer.shape)
            if trained.layer.parameters and strength is None:
                filters[name] = KroneckerPull(trained, anchor, reach(name, count), gain)
            elif trained.layer.parameters:
                filters[name] = KroneckerFilter(trained, gain)
            for index, adapter in enumerate(adapters.get(name, ())):
                of_weight = whole.only(partial(operator.is_, whole.layer.module.weight))
                filters[f"{name}.lora.{index}"] = (
                    LoRAPull(adapter, of_weight, anchor, reach(name, count), gain)
                    if strength is None
                    else LoRAFilter(adapter, of_weight, gain, strength if self.projection == "soft" else None)
                )
        for name, (parameters, shape, values) in curvature.diagonals():
            if any(parameter.requires_grad for parameter in parameters):
                values = values if values.shape == shape else zero_padded(values, shape)
                filters[name] = (
                    DiagonalPull(parameters, values, anchor, reach(name, shape.numel()), gain)
                    if strength is None
                    else DiagonalFilter(parameters, gain(values))
                )
        if hessian := top_hessian.make_filter(self._kept.get("hessian", {}), self.weights, self.k, gain):
            filters[""] = hessian
        return filters
