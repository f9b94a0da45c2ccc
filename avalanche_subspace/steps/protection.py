"""Keep later tasks out of the directions in which earlier ones are sharp."""

import operator
from functools import partial
from typing import Literal

from torch import Tensor, nn

from avalanche_subspace._checks import check_choice, check_counts, check_range, refuse_unused
from avalanche_subspace._flat import grown
from avalanche_subspace._weights import Patterns
from avalanche_subspace.batches.loaders import Criterion, Data, Forward
from avalanche_subspace.batches.objective import Objective
from avalanche_subspace.curvature.hessian import krylov, sampling
from avalanche_subspace.curvature.kronecker.curvature import Curvature
from avalanche_subspace.curvature.kronecker.layers.lora import adapters_of
from avalanche_subspace.curvature.kronecker.lowrank import RANK
from avalanche_subspace.steps import top_hessian
from avalanche_subspace.steps.filtering import FilteringMethod, Kept
from avalanche_subspace.steps.filters import (
    DiagonalFilter,
    Filter,
    KroneckerFilter,
    LoRAFilter,
)


def check_settings(
    strength: float, projection: str, curvature: str, k: int, rank: int | None, fast_kernels: bool
) -> None:
    check_range(0, 1e12, strength=strength)
    check_choice("projection", projection, ("soft", "hard"))
    check_choice("curvature", curvature, ("kronecker", "hessian"))
    check_counts(k=k, rank=1 if rank is None else rank)
    unused = {"rank": RANK} if curvature == "hessian" else {"k": 50, "fast_kernels": True}
    refuse_unused({"k": k, "rank": rank, "fast_kernels": fast_kernels}, unused, f"curvature={curvature!r}")


class Protection(FilteringMethod):
    """Keep the curvature of past tasks, and take it out of each weight change.

    For each layer, the curvature is the mean of the tasks' output factors times the sum of their input
    factors, each scaled to a mean eigenvalue of 1. Along an eigenvector with eigenvalue λ, a change is
    divided by 1 + strength · λ. It acts on the change that the optimiser has made, so momentum, weight decay
    and Adam all work. Kin are the online Laplace approximation of Ritter et al. (2018), and the natural
    continual learning of Kao et al. (2021).

    Args:
        model: the model to protect. It may be compiled or wrapped in ``DistributedDataParallel``.
        strength: more keeps old tasks better, and learns new ones more slowly.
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
        strength: float = 5.0,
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
        self._remember_batches(batches, forward, criterion)

    def _gain(self, curvature: Tensor) -> Tensor:
        scaled = self.strength * curvature
        return 1 / (1 + scaled) if self.projection == "soft" else (scaled <= 1).to(scaled)

    def check(self) -> None:
        if self.curvature == "kronecker":
            super().check()
        else:
            sampling.check_room(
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
        return curvature

    def _make_filters(self) -> dict[str, Filter]:
        filters: dict[str, Filter] = {}
        curvature, adapters = (
            self._curvature(),
            adapters_of(self.weights, self.weights.chosen(self.parameters)),
        )
        for name, whole in curvature.layers():
            trained = whole.only(lambda parameter: parameter.requires_grad and parameter.is_leaf)
            if trained.layer.parameters:
                filters[name] = KroneckerFilter(trained, self._gain)
            for index, adapter in enumerate(adapters.get(name, ())):
                of_weight = whole.only(partial(operator.is_, whole.layer.module.weight))
                filters[f"{name}.lora.{index}"] = LoRAFilter(
                    adapter, of_weight, self._gain, self.strength if self.projection == "soft" else None
                )
        for name, (parameters, shape, values) in curvature.diagonals():
            if any(parameter.requires_grad for parameter in parameters):
                filters[name] = DiagonalFilter(parameters, self._gain(grown(values, shape)))
        if hessian := top_hessian.make_filter(
            self._kept.get("hessian", {}), self.weights, self.k, self._gain
        ):
            filters[""] = hessian
        return filters
