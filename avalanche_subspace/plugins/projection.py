"""Keep each weight change inside, or out of, the Hessian's top subspace."""

from typing import Any, Literal

from avalanche_subspace._isolation import derived_seed
from avalanche_subspace.curvature import Subspace, sampling
from avalanche_subspace.curvature.weights import Patterns, as_patterns
from avalanche_subspace.host.strategy import Strategy, naming_the_step
from avalanche_subspace.host.support import Need
from avalanche_subspace.host.weights import AvalancheWeights
from avalanche_subspace.plugins.base import Adapter, objective_of
from avalanche_subspace.steps.projection import SolverChoice, SubspaceProjection, checked_solver


class SubspaceProjectionPlugin(Adapter):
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
        fast_kernels: whether to use our quicker second derivatives of common layers.

    Attributes:
        basis: the subspace of the latest step, or None before the first.

    Examples:
        >>> plugin = SubspaceProjectionPlugin("bulk", k=2)
        >>> strategy = Naive(model=model, optimizer=optimizer, plugins=[plugin], **options)
        >>> metrics = strategy.train(benchmark.train_stream)
        >>> len(plugin.basis.values)
        2
    """

    _SETTINGS = ("subspace", "k", "solver", "samples", "parameters", "fast_kernels")
    _NEEDS = (Need.STEPS, Need.SEVERAL_EXPERIENCES, Need.FREE_WEIGHTS)

    def __init__(
        self,
        subspace: Literal["bulk", "dominant"],
        *,
        k: int = 10,
        solver: SolverChoice = "track",
        samples: int = 2000,
        parameters: Patterns = None,
        fast_kernels: bool = True,
    ) -> None:
        super().__init__()
        self.solver = checked_solver(subspace, k, samples, solver)
        self.subspace = subspace
        self.k = k
        self.samples = samples
        self.parameters = as_patterns(parameters)
        self.fast_kernels = fast_kernels
        self.basis: Subspace | None = None
        self._method: SubspaceProjection | None = None
        self._resumed: dict[str, Any] | None = None

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        super().before_training_exp(strategy)
        self._method = self._resumed = None

    def after_backward(self, strategy: Strategy, **kwargs: Any) -> None:
        if (experience := strategy.clock.train_exp_counter) == 0:
            return
        if self._method is None:
            self._method, seed = self._plain(strategy), derived_seed("projection", experience)
            self._method._follow(objective_of(strategy, kwargs), seed, self._resumed)
        with naming_the_step(strategy):
            self._method._solve()
        self.basis = self._method.basis

    def before_update(self, strategy: Strategy, **kwargs: Any) -> None:
        if self._method is not None:
            self._method._project_gradient()

    def after_update(self, strategy: Strategy, **kwargs: Any) -> None:
        if self._method is not None:
            self._method._after_step()
        if self._method is not None or strategy.clock.train_exp_counter == 0:
            super().after_update(strategy)

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        super().after_training_exp(strategy)
        self._method = self._resumed = None

    def _plain(self, strategy: Strategy) -> SubspaceProjection:
        settings = {name: getattr(self, name) for name in self._SETTINGS}
        return SubspaceProjection(AvalancheWeights(strategy.model), **settings)

    def _check(self, strategy: Strategy) -> None:
        self._plain(strategy)._check()

    def _meet_new_model(self) -> None:
        self.basis = None

    def _save(self) -> dict[str, Any]:
        hessians = self._method and self._method._hessians
        sampler = hessians.state_dict() if hessians else self._resumed
        return {"basis": sampling.save_basis(self.basis), "sampler": sampler}

    def _load(self, data: dict[str, Any]) -> None:
        self.basis = sampling.load_basis(data["basis"])
        self._resumed = data.get("sampler")
