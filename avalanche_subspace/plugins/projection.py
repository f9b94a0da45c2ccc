"""Keep each weight change inside, or out of, the Hessian's top subspace."""

from typing import Any, Literal

from avalanche_subspace.core.isolation import derived_seed
from avalanche_subspace.core.state import StateDict
from avalanche_subspace.core.weights import Patterns, as_patterns
from avalanche_subspace.curvature import Subspace
from avalanche_subspace.curvature.hessian import sampling
from avalanche_subspace.curvature.hessian.operator import SamplerState
from avalanche_subspace.hosts.avalanche.strategy import Strategy, naming_the_step
from avalanche_subspace.hosts.avalanche.support import Need
from avalanche_subspace.hosts.avalanche.weights import AvalancheWeights
from avalanche_subspace.methods.optimizers import refuse_second_weights
from avalanche_subspace.methods.projection import SolverChoice, SubspaceProjection, checked_solver
from avalanche_subspace.plugins.base import Adapter, objective_of


class SubspaceProjectionPlugin(Adapter):
    """From the second experience on, project every step with the current experience's Hessian.

    This is ``SubspaceProjection`` for an Avalanche strategy, with the same settings and ``basis``. The loss
    is the strategy's ``criterion()``, without plugins' penalties, and the data is its ``adapted_dataset``.

    Examples:
        >>> plugin = SubspaceProjectionPlugin("bulk", k=2)
        >>> strategy = Naive(model=model, optimizer=optimizer, plugins=[plugin], **options)
        >>> metrics = strategy.train(benchmark.train_stream)
        >>> len(plugin.basis.values)
        2
    """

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
        self._resumed: SamplerState | None = None

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        super().before_training_exp(strategy)
        self._method = self._resumed = None

    def after_backward(self, strategy: Strategy, **kwargs: Any) -> None:
        if (experience := strategy.clock.train_exp_counter) == 0:
            return
        if self._method is None:
            self._method, seed = self._plain(strategy), derived_seed("projection", experience)
            self._method.follow_objective(objective_of(strategy, kwargs), seed, self._resumed)
        with naming_the_step(strategy):
            self._method.solve()
        self.basis = self._method.basis

    def before_update(self, strategy: Strategy, **kwargs: Any) -> None:
        if self._method is not None:
            self._method.project_gradient()

    def after_update(self, strategy: Strategy, **kwargs: Any) -> None:
        if self._method is not None:
            self._method.after_step()
        if self._method is not None or strategy.clock.train_exp_counter == 0:
            super().after_update(strategy)

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        super().after_training_exp(strategy)
        self._method = self._resumed = None

    def _plain(self, strategy: Strategy) -> SubspaceProjection:
        settings = self._settings()
        return SubspaceProjection(AvalancheWeights(strategy.model), **settings)

    def _check(self, strategy: Strategy) -> None:
        refuse_second_weights(strategy.optimizer, type(self).__name__)
        self._plain(strategy).check()

    def _meet_new_model(self) -> None:
        self.basis = None

    def _save(self) -> StateDict:
        hessians = self._method and self._method.hessians
        sampler = hessians.state_dict() if hessians else self._resumed
        return {"basis": sampling.save_basis(self.basis), "sampler": sampler}

    def _load(self, data: StateDict) -> None:
        self.basis = sampling.load_basis(data["basis"])
        self._resumed = data["sampler"]
