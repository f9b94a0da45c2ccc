"""End each experience on the curvature path from the previous model to the new one."""

from typing import Any

from torch import Tensor

from avalanche_subspace.core.checks import check_range
from avalanche_subspace.core.isolation import derived_seed, private_randomness
from avalanche_subspace.core.state import StateDict
from avalanche_subspace.core.weights import Patterns, as_patterns
from avalanche_subspace.curvature import blocks_old as factors
from avalanche_subspace.curvature.estimation import request as measuring
from avalanche_subspace.curvature.factors import RANK
from avalanche_subspace.hosts.avalanche.faults import request_final_evaluation, run_before_consumers
from avalanche_subspace.hosts.avalanche.strategy import Strategy, naming_the_step, publish
from avalanche_subspace.hosts.avalanche.support import Need
from avalanche_subspace.hosts.avalanche.weights import AvalancheWeights
from avalanche_subspace.methods.merge.interpolation import DAMPING
from avalanche_subspace.methods.merge.sequential import Kind, Stream
from avalanche_subspace.paths.ends import snapshot
from avalanche_subspace.plugins.base import Adapter, objective_of
from avalanche_subspace.plugins.filtering import FilteringPlugin


class CurvaturePathPlugin(Adapter):
    """After each experience, take back the part of its weight change that the earlier ones mind most.

    Training is untouched, and no samples are stored. Task heads and new rows of a head stay as they
    were trained. BatchNorm's statistics are measured again, on the new experience.
    It logs ``CurvaturePath/position``,
    and as ``CurvaturePath/kept_share`` the length of the change that is left, as a share of the trained one.

    Args:
        position: where to stop, from 0 (the previous model) to 1 (the new one). By default it is
            weight / (weight + n), where n is the number of earlier experiences.
        weight: what the new experience counts for in that default, in earlier experiences.
        curvature: ``"kronecker"`` factors, or one of two baselines: ``"fisher_diagonal"`` gives
            Fisher-weighted averaging, and ``"identity"`` the straight line.
        damping: as for ``CurvaturePath``.
        samples: as for ``Curvature``.
        rank: as for ``Curvature``.
        parameters: as for ``Curvature``.

    Examples:
        >>> strategy = Naive(model=model, optimizer=optimizer, plugins=[CurvaturePathPlugin()], **options)
        >>> metrics = strategy.train(benchmark.train_stream[:2])
        >>> metrics["CurvaturePath/position"]
        0.5
    """

    MEASURES = STEPS_BACK = True
    _NEEDS = (Need.SEVERAL_EXPERIENCES, Need.ONE_MODEL, Need.FREE_WEIGHTS)

    def __init__(
        self,
        *,
        position: float | None = None,
        weight: float = 1.0,
        curvature: Kind = "kronecker",
        damping: float = DAMPING,
        samples: int = 2000,
        rank: int | None = RANK,
        parameters: Patterns = None,
    ) -> None:
        super().__init__()
        check_range(0, 1, position=0 if position is None else position)
        check_range(1e-6, 1e6, weight=weight)
        if position is not None and weight != 1:
            raise ValueError("weight has no effect beside a fixed position. Give one of the two.")
        self.position = position
        self.weight = weight
        self.curvature = curvature
        self.damping = damping
        self.samples = samples
        self.rank = rank
        self.parameters = as_patterns(parameters)
        self._stream()
        self._kept = factors.empty()
        self._experiences = 0
        self._start: dict[str, Tensor] | None = None

    def before_training(self, strategy: Strategy, **kwargs: Any) -> None:
        super().before_training(strategy)
        run_before_consumers(strategy, self, FilteringPlugin)

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        super().before_training_exp(strategy)
        self._start = snapshot(strategy.model) if self._experiences else None

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        stream, index = self._stream(), strategy.clock.train_exp_counter
        start, self._start = self._start, None
        seed = derived_seed("CurvaturePath", index)
        with private_randomness(seed), naming_the_step(strategy):
            task = AvalancheWeights(strategy.model), objective_of(strategy, kwargs), seed
            if start is not None:
                position = (
                    self.weight / (self.weight + self._experiences)
                    if self.position is None
                    else self.position
                )
                share = stream.step_back(self._kept, start, position, *task)
                publish(
                    strategy,
                    self,
                    {"CurvaturePath/position": position, "CurvaturePath/kept_share": share},
                    index,
                )
                request_final_evaluation(strategy)
            self._kept = stream.with_task(self._kept, *task)
        self._experiences += 1

    def _stream(self) -> Stream:
        return Stream(self.curvature, self.damping, self.samples, self.rank, self.parameters)

    def _check(self, strategy: Strategy) -> None:
        measuring.check_memory(
            AvalancheWeights(strategy.model), self.parameters, type(self).__name__, self.rank
        )

    def _save(self) -> StateDict:
        return {"kept": self._kept, "experiences": self._experiences, "start": self._start}

    def _load(self, data: StateDict) -> None:
        self._kept, self._experiences, self._start = data["kept"], data["experiences"], data["start"]
