"""Merging along a stream of tasks: after each, move part of the way back to the model from before it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from avalanche_subspace.core.checks import check_choice, check_counts, check_range, refuse_unused
from avalanche_subspace.core.data.objective import Objective, Pass
from avalanche_subspace.core.data.sampling import OUTPUTS, Outputs, default_outputs, output_passes
from avalanche_subspace.core.endpoints import Endpoints, snapshot
from avalanche_subspace.core.isolation import derived_seed, private_randomness
from avalanche_subspace.core.state import StateDict
from avalanche_subspace.core.weights import Patterns, Weights, as_patterns, is_selected, module_name
from avalanche_subspace.curvature.block_diagonal import BlockDiagonal
from avalanche_subspace.curvature.curvature import Curvature
from avalanche_subspace.curvature.estimation.estimator import Estimator
from avalanche_subspace.curvature.factors import DEFAULT_RANK
from avalanche_subspace.curvature.storage import load_blocks, save_blocks
from avalanche_subspace.curvature.task_sum import TaskSum
from avalanche_subspace.methods.base import Method, MethodConfig
from avalanche_subspace.methods.merge import buffers
from avalanche_subspace.methods.merge.interpolation import DEFAULT_DAMPING, Interpolation

CurvatureKind = Literal["kronecker", "fisher_diagonal", "identity"]
# A diagonal gets one random draw from each batch, so it needs many small ones.
_DIAGONAL_BATCH_SIZE = 8


@dataclass(frozen=True, kw_only=True)
class SequentialMergeConfig(MethodConfig):
    position: float | None
    weight: float
    curvature: CurvatureKind
    damping: float
    rank: int | None
    outputs: Outputs | None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(0, 1, position=0 if self.position is None else self.position)
        check_range(1e-6, 1e6, weight=self.weight)
        if self.position is not None and self.weight != 1:
            raise ValueError("weight has no effect beside a fixed position. Give one of the two.")
        check_choice("curvature", self.curvature, get_args(CurvatureKind))
        check_range(1e-4, 1e6, damping=self.damping)
        check_counts(rank=1 if self.rank is None else self.rank)
        if self.outputs is not None:
            check_choice("outputs", self.outputs, OUTPUTS)
        if self.curvature != "kronecker":
            refuse_unused(vars(self), {"rank": DEFAULT_RANK}, f"curvature={self.curvature!r}")
        if self.curvature == "identity":
            refuse_unused(vars(self), {"damping": DEFAULT_DAMPING}, "curvature='identity'")


class SequentialMerge(Method[SequentialMergeConfig]):
    """The method behind ``CurvaturePathPlugin``, which takes these settings but for the model.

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
        outputs: as for ``Consolidation``.
    """

    NAME = "CurvaturePath"

    def __init__(
        self,
        model: nn.Module | Weights,
        *,
        position: float | None = None,
        weight: float = 1.0,
        curvature: CurvatureKind = "kronecker",
        damping: float = DEFAULT_DAMPING,
        samples: int = 2000,
        rank: int | None = DEFAULT_RANK,
        parameters: Patterns = None,
        outputs: Outputs | None = None,
    ) -> None:
        config = SequentialMergeConfig(
            position=position,
            weight=weight,
            curvature=curvature,
            damping=damping,
            samples=samples,
            rank=rank,
            parameters=as_patterns(parameters),
            outputs=outputs,
        )
        super().__init__(model, config)
        self._curvature = Curvature(
            self.weights, rank=rank, samples=samples, parameters=parameters, scaled=False
        )
        self._start: dict[str, Tensor] | None = None
        # The latest task's curvature at the weights that it was left with, until the next task begins.
        self.latest: TaskSum | None = None

    @property
    def tasks(self) -> int:
        return self._curvature.tasks

    def check(self) -> None:
        self._curvature.check_memory("CurvaturePathPlugin")

    def begin_task(self, task: Objective, index: int) -> None:
        self.latest = None
        if self.tasks:
            self._start = {name: t for name, t in snapshot(self.weights).items() if self._is_merged(name)}

    def end_task(self, task: Objective, index: int) -> dict[str, float]:
        start = self._start
        self._start = None
        seed = derived_seed(self.NAME, index)
        with private_randomness(seed):
            figures = {} if start is None else self._merge(Endpoints(self.weights, start=start), task, seed)
            self.latest = self._measure(task, seed)
        self._curvature.accumulate(self.latest)
        return figures

    def save(self) -> StateDict:
        """The keys belong to the stored format."""
        return {
            "kept": save_blocks(self._curvature.sum.normalised),
            "experiences": self.tasks,
            "start": self._start,
        }

    def restore(self, state: StateDict) -> None:
        self._curvature.restore(TaskSum(load_blocks(state["kept"]), tasks=state["experiences"]))
        self._start = state["start"]

    def _merge(self, endpoints: Endpoints, task: Objective, seed: int) -> dict[str, float]:
        config = self.config
        position = (
            config.weight / (config.weight + self.tasks) if config.position is None else config.position
        )
        kept_share = 1.0
        if endpoints.parameters:
            old = self._curvature.sum.normalised
            new = self._measure(task, seed).normalised
            data = None, output_passes(task, buffers.SAMPLES, seed)
            kept_share = Interpolation(endpoints, old, new, config.damping, data).load(position)
        return {"CurvaturePath/position": position, "CurvaturePath/kept_share": kept_share}

    def _is_merged(self, name: str) -> bool:
        """Running statistics count as part of their layer."""
        patterns = self.config.parameters
        is_statistic = ".running_" in name
        return is_selected(name, patterns) or (
            is_statistic and is_selected(f"{module_name(name)}.weight", patterns)
        )

    def _measure(self, task: Objective, seed: int) -> TaskSum:
        outputs = self.config.outputs or default_outputs(self.weights.model)
        if self.config.curvature == "kronecker":
            return self._curvature.measure(task, seed, outputs=outputs, merge_adapters=False)
        if self.config.curvature == "fisher_diagonal":
            return TaskSum(self._fisher_diagonal(task, seed, outputs), tasks=1)
        return TaskSum(self._identity(task, seed, outputs), tasks=1)

    def _fisher_diagonal(self, task: Objective, seed: int, outputs: Outputs) -> BlockDiagonal:
        passes = output_passes(
            task,
            self.config.samples,
            seed,
            largest=_DIAGONAL_BATCH_SIZE,
            outputs=outputs,
            weights=self.weights,
        )
        repeats = max(
            task.smallest // _DIAGONAL_BATCH_SIZE, 1
        )  # Batches that cannot be cut get several draws.
        # The Fisher information of real values, under a unit Gaussian, is JᵀJ itself.
        runs = (
            passes.each if outputs == "values" else [partial(_fisher_residuals, run) for run in passes.each]
        )
        passes = replace(passes, each=list(runs) * repeats)
        estimator = Estimator(self.weights, self.config.parameters, factored=False)
        return estimator.measure(passes).normalised_blocks(self.weights)

    def _identity(self, task: Objective, seed: int, outputs: Outputs) -> BlockDiagonal:
        """Ones for the parameters that the task uses, which one batch shows."""
        passes = output_passes(task, self.config.samples, seed, outputs=outputs, weights=self.weights)
        estimator = Estimator(self.weights, self.config.parameters, factored=False)
        used = (
            estimator.measure(replace(passes, each=passes.each[:1])).normalised_blocks(self.weights).diagonals
        )
        return BlockDiagonal(
            diagonals={name: replace(b, values=torch.ones_like(b.values)) for name, b in used.items()}
        )


def _fisher_residuals(forward: Pass) -> list[Tensor]:
    """√p∘(y − p·y) for logits y with the softmax p. Their JᵀJ is the Fisher information."""
    residuals = []
    for logits in forward():
        probabilities = logits.detach().softmax(dim=-1)
        residuals.append(probabilities.sqrt() * (logits - (probabilities * logits).sum(dim=-1, keepdim=True)))
    return residuals
