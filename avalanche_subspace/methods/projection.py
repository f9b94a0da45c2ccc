"""Keep each weight change inside, or out of, the Hessian's top subspace."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from avalanche_subspace.core.checks import check_choice, check_counts
from avalanche_subspace.core.data.loaders import Criterion, Data, Forward, as_objective
from avalanche_subspace.core.data.objective import Objective
from avalanche_subspace.core.isolation import derived_seed, private_randomness
from avalanche_subspace.core.precision import full_precision
from avalanche_subspace.core.tensors import assign, at_least_float32, flatten, unflatten
from avalanche_subspace.core.weights import Patterns, Weights
from avalanche_subspace.curvature import Lanczos, Solver, Subspace, Tracker
from avalanche_subspace.curvature.hessian import sampling
from avalanche_subspace.curvature.hessian.operator import SamplerState
from avalanche_subspace.hosts.optimizer import StepMethod

_SOLVERS = {"track": Tracker, "lanczos": Lanczos}
SolverChoice = Literal["track", "lanczos"] | Solver


def checked_solver(subspace: str, k: int, samples: int, solver: SolverChoice) -> Solver:
    check_choice("subspace", subspace, ("bulk", "dominant"))
    check_counts(k=k, samples=samples)
    if not isinstance(solver, Solver) and solver not in tuple(_SOLVERS):
        raise ValueError(
            f"solver must be 'track', 'lanczos' or an object with solve(sampler, k), not {solver!r}"
        )
    return _SOLVERS[solver]() if isinstance(solver, str) else solver


class SubspaceProjection(StepMethod):
    """Project every step of an optimiser with the Hessian of the task in training.

    This is the method of Asadli et al., "Does Catastrophic Forgetting Happen in Tiny Subspaces?". Both the
    gradient and the weight change are projected, so the constraint holds under momentum and Adam. Bulk
    steps let the top eigenvalues grow, so a rate that suits plain SGD can diverge. With the tracker it
    holds about 160 vectors of the weights' size for k = 10, and checks beforehand that they fit.

    Args:
        model: the model in training.
        subspace: ``"dominant"`` keeps only the part of the weight change that lies along the top k
            eigenvectors, and ``"bulk"`` only the rest.
        k: the number of eigenvectors.
        solver: ``"track"``, a streaming estimate; ``"lanczos"``, a converged solve at every step;
            or any ``avalanche_subspace.curvature.Solver``.
        samples: the number of samples that the Hessian rests on.
        parameters: names or patterns (``"features.*"``) of the parameters to project; the others
            train freely. By default, all that the loss depends on.
        fast_kernels: whether to use our quicker second derivatives of common layers.

    Attributes:
        basis: the subspace of the latest step, or None before the first.

    Examples:
        >>> projection = SubspaceProjection(model, "bulk", k=2)
        >>> with projection.attach(optimizer):
        ...     for loader in tasks:
        ...         projection.follow(loader)
        ...         train(model, optimizer, loader)
        >>> len(projection.basis.vectors)
        2
    """

    def __init__(
        self,
        model: nn.Module | Weights,
        subspace: Literal["bulk", "dominant"],
        *,
        k: int = 10,
        solver: SolverChoice = "track",
        samples: int = 2000,
        parameters: Patterns = None,
        fast_kernels: bool = True,
    ) -> None:
        super().__init__(model, parameters)
        self.solver = checked_solver(subspace, k, samples, solver)
        self.subspace = subspace
        self.k = k
        self.samples = samples
        self.fast_kernels = fast_kernels
        self.basis: Subspace | None = None
        self.hessians: sampling.CurrentSampler | None = None
        self._tasks = 0
        self._before = torch.empty(0)

    def follow(
        self, batches: Data, *, forward: Forward | None = None, criterion: Criterion | None = None
    ) -> None:
        """Take the Hessian on this data from now on. Call it before each task.

        Args:
            batches: any iterable of batches with labels. Enough of them for ``samples`` are held in memory.
            forward: ``forward(model, batch)`` gives the outputs, for batches that need more than the default.
            criterion: ``criterion(outputs, targets)`` gives the loss. By default it is the output's own
                ``loss``, or else the cross-entropy.
        """
        self.check()
        seed = derived_seed("projection", self._tasks)
        with private_randomness(seed):
            objective = as_objective(batches, self.weights, self.samples, forward, criterion)
        self.follow_objective(objective, seed)
        self._tasks += 1

    def follow_objective(self, objective: Objective, seed: int, resumed: SamplerState | None = None) -> None:
        self.hessians = sampling.CurrentSampler(objective, self.weights, self.parameters, self, seed, resumed)

    def check(self) -> None:
        held = getattr(self.solver, "vectors_held", lambda k: 2 * k)(self.k)
        sampling.check_memory(self.weights, self.parameters, self.k, held + self.k)

    def before_step(self, optimizer: Any) -> None:
        self.solve()
        self.project_gradient()

    def solve(self) -> None:
        if self.hessians is None:
            raise RuntimeError(
                "SubspaceProjection has no data yet. Call follow(batches) before the first step."
            )
        sampler = self.hessians.get()
        with full_precision(self.weights.device):
            basis = self.solver.solve(sampler, self.k)
        expected = (self.k, sum(parameter.numel() for parameter in sampler.parameters.values()))
        if basis.vectors.shape != expected:
            raise ValueError(f"The solver gave vectors of shape {tuple(basis.vectors.shape)}, not {expected}")
        self.basis, self._sampler = sampler.named(basis), sampler

    @torch.no_grad()
    def project_gradient(self) -> None:
        # Projected too, so that momentum and Adam's scales are built from the part that is kept.
        parameters = list(self._sampler.parameters.values())
        gradients = unflatten(self._kept(self._sampler.gradient()), parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = gradient.to(parameter).to_sparse(parameter.grad.sparse_dim())
            elif parameter.grad is not None:
                parameter.grad.copy_(gradient)
        self._before = at_least_float32(flatten(parameters))

    @torch.no_grad()
    def after_step(self, optimizer: Any = None) -> None:
        parameters = list(self._sampler.parameters.values())
        change = at_least_float32(flatten(parameters)).sub_(self._before)
        assign(parameters, self._before + self._kept(change))

    def undo_step(self) -> None:
        assign(self._held(), self._before)

    def _held(self) -> list[Tensor]:
        return list(self.hessians.get().parameters.values()) if self.hessians else []

    def _kept(self, vector: Tensor) -> Tensor:
        assert self.basis is not None
        with full_precision(vector.device):
            dominant = self.basis.project(vector)
        return dominant if self.subspace == "dominant" else vector - dominant
