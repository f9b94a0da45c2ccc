"""From an objective to what the solvers draw their samples from."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from avalanche_subspace.core import memory
from avalanche_subspace.core.data.objective import Objective
from avalanche_subspace.core.data.sampling import evenly_spaced, read_seeded
from avalanche_subspace.core.graphs import leaves_behind
from avalanche_subspace.core.state import StateDict
from avalanche_subspace.core.tensors import at_least_float32, flatten
from avalanche_subspace.core.weights import Weights, are_initialised
from avalanche_subspace.curvature.hessian.operator import HessianSampler, SamplerState
from avalanche_subspace.curvature.hessian.subspace import Subspace

PROBE_SAMPLES = 32


def check_memory(weights: Weights, patterns: Sequence[str] | None, k: int, vectors: int) -> None:
    """Refuse a k that the parameters or the memory cannot hold."""
    weights.check_unsharded()
    parameters = weights.covered(patterns).values()
    if are_initialised(parameters):
        _check_dimension(k, sum(parameter.numel() for parameter in parameters))
        needed = vectors * sum(p.numel() * max(p.element_size(), 4) for p in parameters)
        remedy = "Lower k, or choose fewer layers with parameters=."
        memory.require(needed, weights.device, f"k={k}", remedy)


def _check_dimension(k: int, size: int) -> None:
    if k > size:
        raise ValueError(f"k={k} is more than the {size} weights that the curvature is taken over")


class ObjectiveSampler(HessianSampler):
    """The Hessians of an objective, over the chosen parameters that its loss depends on."""

    def __init__(
        self,
        objective: Objective,
        weights: Weights,
        patterns: Sequence[str] | None,
        *,
        k: int,
        samples: int,
        seed: int,
        fast_kernels: bool,
    ) -> None:
        if objective.process_group.size > 1 and not objective.process_group.same_data:
            raise ValueError(
                "Each process would take the Hessian on its own data, and find other eigenvectors. Use one "
                "process, or the protection's Kronecker curvature."
            )
        self.objective, self._weights = objective, weights
        parameters = weights.covered(patterns, _used(objective, seed))
        _check_dimension(k, sum(parameter.numel() for parameter in parameters.values()))
        super().__init__(
            objective.loss,
            parameters,
            lambda indices: objective.with_loss_rules(read_seeded(objective, seed, indices)),
            objective.population * objective.row_size,
            samples=samples,
            seed=seed + 1,
            fast_kernels=fast_kernels,
        )

    def is_current(self) -> bool:
        """False once a head has grown, which replaces its parameters, or a parameter has been frozen."""
        live = {id(parameter) for parameter in self._weights.model.parameters() if parameter.requires_grad}
        return all(id(parameter) in live for parameter in self.parameters.values())

    def named(self, subspace: Subspace) -> Subspace:
        shapes = tuple(tuple(parameter.shape) for parameter in self.parameters.values())
        return replace(subspace, names=tuple(self.parameters), shapes=shapes)

    def gradient(self) -> Tensor:
        """The mini-batch gradient that the parameters hold now."""
        gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters.values())
        return at_least_float32(flatten(gradients))

    def _next_indices(self, count: int) -> Tensor:
        rows = max(-(-count // self.objective.row_size), self.objective.smallest)
        return self._next_rows(rows, self.objective.population)


class SamplerSettings(Protocol):
    k: int
    samples: int
    fast_kernels: bool


class CurrentSampler:
    """One task's sampler, which is made anew whenever the model's parameters have been replaced.

    ``resumed`` is the sampler's state, from a checkpoint taken within this task.
    """

    def __init__(
        self,
        objective: Objective,
        weights: Weights,
        patterns: Sequence[str] | None,
        settings: SamplerSettings,
        seed: int,
        resumed: SamplerState | None = None,
    ) -> None:
        self._make = partial(
            ObjectiveSampler,
            objective,
            weights,
            patterns,
            k=settings.k,
            samples=settings.samples,
            seed=seed,
            fast_kernels=settings.fast_kernels,
        )
        self._sampler = self._make()
        if resumed is not None:
            self._sampler.load_state_dict(resumed)

    def get(self) -> ObjectiveSampler:
        if not self._sampler.is_current():
            self._sampler = self._make()
        return self._sampler

    def state_dict(self) -> SamplerState:
        return self._sampler.state_dict()


def _used(objective: Objective, seed: int) -> set[int]:
    samples = read_seeded(
        objective, seed, evenly_spaced(objective.population, max(PROBE_SAMPLES, objective.smallest))
    )
    samples, used = objective.with_loss_rules(samples), set()
    size = samples.largest or samples.count
    for rows in torch.arange(samples.count).split(size):
        with torch.enable_grad():
            loss = objective.loss(samples.batch((rows[0] + torch.arange(size)) % samples.count))
        used |= leaves_behind([loss] * loss.requires_grad)
    if not used:
        raise ValueError("The loss has no gradient in evaluation mode, which is where curvature is taken")
    return used


def save_basis(basis: Subspace | None) -> StateDict | None:
    if basis is None:
        return None
    # Cloned, because a slice would carry the rows beside it into the file.
    return vars(basis) | {"vectors": basis.vectors.clone(), "values": basis.values.clone()}


def load_basis(data: StateDict | None) -> Subspace | None:
    return None if data is None else Subspace(**data)
