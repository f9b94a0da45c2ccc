"""Keep each weight change inside, or out of, the Hessian's top subspace."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor

from avalanche_subspace._checks import check_choice, check_counts
from avalanche_subspace._flat import assign, flatten, unflatten
from avalanche_subspace._state import PlainState
from avalanche_subspace.curvature import Lanczos, Solver, Subspace, Tracker
from avalanche_subspace.plugins import sampling

_SOLVERS = {"track": Tracker, "lanczos": Lanczos}


class SubspaceProjectionPlugin(PlainState, SupervisedPlugin):
    """From the second experience on, project every step with the current experience's Hessian.

    Args:
        subspace: ``"dominant"`` keeps only the part of the weight change that lies along the top k
            eigenvectors, and ``"bulk"`` only the rest.
        k: the number of eigenvectors.
        solver: ``"track"``, a streaming estimate; ``"lanczos"``, a converged solve at every step;
            or any ``avalanche_subspace.curvature.Solver``.
        samples: the number of samples that the Hessian rests on.
        parameters: names or patterns (``"features.*"``) of the parameters to project; the others
            train freely. By default, all but the task heads.

    Attributes:
        basis: the subspace of the latest step, or None before the first.
    """

    __module__ = "avalanche_subspace"
    _SETTINGS = ("subspace", "k", "solver", "samples", "parameters")

    def __init__(
        self,
        subspace: Literal["bulk", "dominant"],
        *,
        k: int = 10,
        solver: Literal["track", "lanczos"] | Solver = "track",
        samples: int = 2000,
        parameters: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        check_choice("subspace", subspace, ("bulk", "dominant"))
        check_counts(k=k, samples=samples)
        if not isinstance(solver, Solver) and solver not in tuple(_SOLVERS):
            raise ValueError(
                f"solver must be 'track', 'lanczos' or an object with solve(sampler, k), not {solver!r}"
            )
        self.subspace = subspace
        self.k = k
        self.solver: Solver = _SOLVERS[solver]() if isinstance(solver, str) else solver
        self.samples = samples
        self.parameters = sampling.as_patterns(parameters)
        self.basis: Subspace | None = None
        self._curvature: sampling.ExperienceCurvature | None = None
        self._resumed: dict[str, Any] | None = None
        self._weights_before = torch.empty(0)
        self._checked = False

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        if not self._checked:
            held = getattr(self.solver, "vectors_held", lambda k: 2 * k)(self.k)
            sampling.check_room(strategy, self.parameters, self.k, held + self.k)
            self._checked = True

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._curvature = self._resumed = None

    def after_backward(self, strategy: Any, **kwargs: Any) -> None:
        if strategy.clock.train_exp_counter == 0:
            return
        if self._curvature is None or not self._curvature.is_current():
            self._curvature = sampling.ExperienceCurvature(
                strategy, self.parameters, self.k, self.samples, "projection", self._resumed
            )
            self._resumed = None
        with sampling.naming_the_step(strategy):
            basis = self.solver.solve(self._curvature.sampler, self.k)
        expected = (self.k, sum(parameter.numel() for parameter in self._curvature.parameters))
        if basis.vectors.shape != expected:
            raise ValueError(f"The solver gave vectors of shape {tuple(basis.vectors.shape)}, not {expected}")
        self.basis = self._curvature.named(basis)

    @torch.no_grad()
    def before_update(self, strategy: Any, **kwargs: Any) -> None:
        if self._curvature is None:
            return
        # Projected too, so that momentum and Adam's scales are built from the part that is kept.
        parameters = self._curvature.parameters
        gradients = unflatten(self._kept(self._curvature.gradient()), parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if parameter.grad is not None:
                parameter.grad.copy_(gradient)
        self._weights_before = flatten(parameters)

    @torch.no_grad()
    def after_update(self, strategy: Any, **kwargs: Any) -> None:
        if self._curvature is None:
            return
        change = flatten(self._curvature.parameters).sub_(self._weights_before)
        assign(self._curvature.parameters, self._weights_before.add_(self._kept(change)))

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self._curvature = self._resumed = None

    def _kept(self, vector: Tensor) -> Tensor:
        assert self.basis is not None
        dominant = self.basis.project(vector)
        return dominant if self.subspace == "dominant" else vector - dominant

    def _save(self) -> dict[str, Any]:
        sampler = self._curvature.sampler.state_dict() if self._curvature else self._resumed
        return {"basis": sampling.save_basis(self.basis), "sampler": sampler}

    def _load(self, data: dict[str, Any]) -> None:
        self.basis = sampling.load_basis(data["basis"])
        self._resumed = data.get("sampler")
