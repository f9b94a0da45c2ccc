"""Stop forgetting with no settings: a proximal step after each update, and a merge after each task."""

from dataclasses import asdict, dataclass

import torch
from torch import Tensor, nn

from avalanche_subspace.core.adapters import lora_adapters
from avalanche_subspace.core.checks import check_counts, check_range
from avalanche_subspace.core.data.loaders import Criterion, Data, Forward, LoaderObjective
from avalanche_subspace.core.data.losses import loss_terms, mean_loss
from avalanche_subspace.core.data.objective import Objective
from avalanche_subspace.core.data.sampling import Outputs
from avalanche_subspace.core.endpoints import Endpoints
from avalanche_subspace.core.isolation import derived_seed, private_randomness
from avalanche_subspace.core.precision import full_precision
from avalanche_subspace.core.tensors import at_least_float32
from avalanche_subspace.core.weights import Patterns, Weights, as_patterns
from avalanche_subspace.curvature.blocks.kronecker import KroneckerBlock
from avalanche_subspace.curvature.curvature import Curvature
from avalanche_subspace.curvature.factors import DEFAULT_RANK
from avalanche_subspace.methods.merge.interpolation import Interpolation
from avalanche_subspace.methods.protective import ProtectiveConfig, ProtectiveMethod
from avalanche_subspace.methods.proximal import SCALE_WITH_MERGE, ProximalStep
from avalanche_subspace.methods.summaries import KroneckerSummary

# What the merge adds to every factor's eigenvalues. It was chosen together with the proximal step's
# constants.
MERGE_DAMPING = 0.05
# Enough samples for the outcome's two losses, at a small share of the cost of measuring the curvature.
_OUTCOME_SAMPLES = 256


@dataclass(frozen=True)
class Outcome:
    """What a task has learned, and what that has cost the earlier ones.

    Attributes:
        loss_before: the loss on some of its samples, with the protected weights as they were when it
            began, and free ones such as task heads as trained. It is None for the first task, and where the
            loss is not known.
        loss: the same at the weights that it leaves.
        old_change: the estimated root mean square by which it has moved an output of the earlier tasks.
    """

    loss_before: float | None = None
    loss: float | None = None
    old_change: float = 0.0


@dataclass(frozen=True, kw_only=True)
class ConsolidationConfig(ProtectiveConfig):
    strength: float
    rank: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(0, 1e9, strength=self.strength)
        check_counts(rank=1 if self.rank is None else self.rank)


class Consolidation(ProtectiveMethod[ConsolidationConfig]):
    """Learn task after task without forgetting, with no stored sample and nothing to tune.

    Keep the learning rate that suits plain training. The method keeps the earlier tasks' K-FAC ``Curvature``
    C, in which each task has a mean eigenvalue of 1, and uses it in two ways. θ₀ are the weights at the start
    of the task.

    **A proximal step** follows each step of the optimiser: θ ← θ₀ + (I + μ·C)⁻¹·(θ − θ₀). This applies the
    penalty of the online Laplace approximation (Ritter et al., 2018). For step k of a task, which has the
    length d in a layer of n weights,

        μ = 60 · strength · d · √(c / n) · L · s / √(1 + k / 30)

    Here c is the layer's true mean eigenvalue for one output, so μ suits any optimiser, schedule and scale of
    the loss. L is the number of layers. s is the earlier tasks' mean of 1 − Σp² for the softmax p, and at
    least 0.05. The last factor never falls below a tenth.

    **A merge** ends each task. ``consolidate`` moves the weights part of the way back to θ₀, furthest in the
    directions where the earlier tasks' curvature is large against the new task's. After T earlier tasks, that
    is the position 1 / (1 + strength · T) of the ``CurvaturePath``. It then adds the new task to C.

    Task heads and new rows of a head train freely. BatchNorm keeps, and trains with, the first task's
    statistics. Besides the curvature, the method stores one copy of the weights that train, and a second one
    during a step.

    Args:
        model: the model to train. It may be compiled or wrapped in ``DistributedDataParallel``.
        strength: more keeps old tasks better, and less learns new ones better. Try factors of 3.
        samples: as for ``Curvature``.
        parameters: as for ``Curvature``.
        forward: as for ``Curvature``.
        rank: as for ``Curvature``.
        outputs: what to keep, as for ``Curvature``. By default, that is what the model predicts from: the
            ``"features"`` once a ``GaussianHead`` has given its loss or been updated, and else the
            ``"logits"``.

    Examples:
        >>> consolidation = Consolidation(model)
        >>> handle = consolidation.attach(optimizer)
        >>> for loader in tasks:
        ...     train(model, optimizer, loader)
        ...     outcome = consolidation.consolidate(loader)
        >>> outcome.loss < outcome.loss_before
        True
    """

    NAME = "Consolidation"

    def __init__(
        self,
        model: nn.Module | Weights,
        *,
        strength: float = 1.0,
        samples: int = 2000,
        parameters: Patterns = None,
        forward: Forward | None = None,
        rank: int | None = DEFAULT_RANK,
        outputs: Outputs | None = None,
    ) -> None:
        weights = Weights.of(model)
        patterns = as_patterns(parameters)
        config = ConsolidationConfig(
            strength=strength, samples=samples, parameters=patterns, rank=rank, outputs=outputs
        )
        summary = KroneckerSummary(weights, samples=samples, parameters=patterns, rank=rank)
        self._curvature = summary.curvature
        self._proximal_step = ProximalStep(self._curvature, SCALE_WITH_MERGE * strength)
        super().__init__(weights, config, summary, self._proximal_step, forward)

    def consolidate(
        self, batches: Data | Curvature, *, forward: Forward | None = None, criterion: Criterion | None = None
    ) -> Outcome:
        """End a task. This may move the weights. Before any training, it keeps what a pretrained model knows.

        Args:
            batches: any iterable of the task's batches, such as a ``DataLoader``, or their ``Curvature``.
                Labels are not needed.
            forward: ``forward(model, batch)`` gives the outputs, for this call.
            criterion: ``criterion(outputs, targets)`` gives the loss in the outcome. By default that is the
                output's own ``loss``, or the cross-entropy with labels of classes.
        """
        return self._consolidate(self.as_task(batches, forward, criterion), self.tasks)

    def end_task(self, task: Objective, index: int) -> dict[str, float]:
        figures = asdict(self._consolidate(task, index))
        return {f"Consolidation/{name}": value for name, value in figures.items() if value is not None}

    def _consolidate(self, task: Objective | Curvature, index: int) -> Outcome:
        endpoints = Endpoints(self.weights, start=self._proximal_step.start)
        seed = derived_seed(self.NAME, "path", index)
        try:
            with private_randomness(seed):
                outcome = (
                    self._merge(endpoints, task, seed)
                    if endpoints.changed
                    else Outcome(loss=_loss(task, seed))
                )
                self.add_task(task, index)
        except BaseException:
            endpoints.load_end()  # The trained weights must not be lost.
            raise
        return outcome

    def _merge(self, endpoints: Endpoints, task: Objective | Curvature, seed: int) -> Outcome:
        with endpoints.substituted(endpoints.start):
            loss_before = _loss(task, seed)
        if self.config.strength:
            if isinstance(task, Curvature):
                new = self._curvature.checked_sum_of(task, self._outputs())
            else:
                new = self._curvature.measure(task, seed, outputs=self._outputs())
            interpolation = Interpolation(
                endpoints, self._curvature.sum.normalised, new.normalised, MERGE_DAMPING
            )
            interpolation.load(1 / (1 + self.config.strength * self.tasks))
        return Outcome(loss_before, _loss(task, seed), self._old_change(endpoints.start))

    @torch.no_grad()
    def _old_change(self, start: dict[str, Tensor]) -> float:
        """√(δᵀ·C·δ) for one output of one earlier task, at C's true scale."""
        live = self.weights.parameters()
        adapters = list(lora_adapters(self.weights))

        def delta(name: str) -> Tensor:
            change = at_least_float32(live[name]) - start[name]
            for adapter in adapters:
                if adapter.weight == name:
                    change += adapter.product(live) - adapter.product(start)
            return change

        old = self._curvature.sum.normalised.for_model(self.weights).restricted(live)
        with full_precision(self.weights.device):
            forms = old.quadratic_forms(delta)
        total = 0.0
        for name, block in old.blocks().items():
            tasks = block.total_weight if isinstance(block, KroneckerBlock) else self.tasks
            total += forms[name].item() * block.true_mean_eigenvalue / tasks
        return (total / self.tasks) ** 0.5


def _loss(task: Objective | Curvature, seed: int) -> float | None:
    if isinstance(task, Curvature) or (isinstance(task, LoaderObjective) and not task.knows_loss()):
        return None
    return mean_loss(task, loss_terms(task, _OUTCOME_SAMPLES, seed))
