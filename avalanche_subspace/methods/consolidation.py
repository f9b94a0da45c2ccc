"""Stop forgetting with no settings: a pull after each step, and a path after each task, on one curvature."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from avalanche_subspace.core import mutation
from avalanche_subspace.core.checks import check_range
from avalanche_subspace.core.data.loaders import Criterion, Data, Forward, LoaderObjective
from avalanche_subspace.core.data.losses import loss_terms, mean_loss
from avalanche_subspace.core.data.objective import Objective
from avalanche_subspace.core.isolation import derived_seed, private_randomness
from avalanche_subspace.core.weights import Patterns
from avalanche_subspace.curvature.adapters import on_adapters, ways_since
from avalanche_subspace.curvature.curvature import Curvature
from avalanche_subspace.curvature.factors import RANK
from avalanche_subspace.methods.merge.segment import Segment
from avalanche_subspace.methods.protection import STIFFNESS, Protection

DAMPING, WEIGHT = 0.05, 1.0
_SCORED_SAMPLES = 256


@dataclass(frozen=True)
class Outcome:
    """What a task has learned, and what that has cost the earlier ones.

    Attributes:
        loss_before: the loss on some of its samples, at the weights that it began with. It is None for the
            first task, and where the loss is not known.
        loss: the same at the weights that it leaves.
        old_change: the estimated root mean square by which it has moved an output of the earlier tasks.
    """

    loss_before: float | None = None
    loss: float | None = None
    old_change: float = 0.0


class Consolidation(Protection):
    """Learn task after task without forgetting, with no stored sample and nothing to tune.

    Keep the learning rate that suits plain training. Two things act on the old tasks' ``Curvature``.

    **A pull.** After each step, the way that a layer has come since the task began is divided by 1 + μλ along
    an eigenvector with eigenvalue λ, where each old task has a mean λ of 1. This is the penalty of the online
    Laplace approximation (Ritter et al., 2018), as a proximal step. For step t, of length d on n weights,

        μ = 60 · strength · d · √(c / n) · L · s / √(1 + t / 30)

    c is the layer's true mean eigenvalue for one output, so μ follows any optimiser, schedule and scale of
    the loss. L is the number of layers, whose changes add up. s is the old tasks' mean of 1 − Σp² for the
    softmax p, and at least 0.05, since logits matter less to a model that is sure. The last factor stops at a
    tenth. The constants were chosen on half of a suite of streams, and on validation data of three others.

    **A path.** ``consolidate`` steps back along the ``CurvaturePath`` from the task's start, to where it
    counts as much as each earlier task, divided by the strength. It measures the curvature before and after
    that.

    Task heads and new rows of a head train freely. BatchNorm keeps, and trains with, the first task's
    statistics. Besides the curvature it holds one copy of the weights that train, and a second one during a
    step.

    Args:
        model: the model to train. It may be compiled or wrapped in ``DistributedDataParallel``.
        strength: more keeps old tasks better, and less learns new ones better. Try factors of 3.
        samples: as for ``Curvature``.
        parameters: as for ``Curvature``.
        forward: as for ``Curvature``.
        rank: as for ``Curvature``.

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
        model: nn.Module,
        *,
        strength: float = 1.0,
        samples: int = 2000,
        parameters: Patterns = None,
        forward: Forward | None = None,
        rank: int | None = RANK,
    ) -> None:
        super().__init__(model, samples=samples, parameters=parameters, forward=forward, rank=rank)
        check_range(0, 1e9, strength=strength)
        self.strength: float = strength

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
        return self.consolidate_task(self.task_of(batches, forward, criterion), self._tasks)

    def consolidate_task(self, task: Objective | Curvature, index: int) -> Outcome:
        segment = Segment(self.weights, self._anchors if self._has_begun else {})
        with private_randomness(seed := derived_seed(self.NAME, "path", index)), self._restoring(segment):
            with segment.visiting(segment.start):
                loss_before = _loss(task, seed) if segment.moving else None
            if segment.moving and self.strength:
                self._step_back(segment, task, seed)
            change = self._change_since({name: segment.start[name] for name in segment.moving})
            outcome = Outcome(loss_before, _loss(task, seed), change)
            self.remember_task(task, index)
        return outcome

    def _change_since(self, start: dict[str, Tensor]) -> float:
        old = self._curvature()
        return (
            (sum(old.change_along(ways_since(old, start), scaled=False).values()) / self._tasks) ** 0.5
            if start
            else 0.0
        )

    def _step_back(self, segment: Segment, task: Objective | Curvature, seed: int) -> None:
        old = self._curvature()
        new = Curvature(self.weights, rank=self.rank, parameters=self.parameters, scaled=False)
        if isinstance(task, Curvature):
            new.add(task)
        else:
            new.add_moments(old.moments(task, seed, merge_adapters=True))
        segment.bend(on_adapters(old), on_adapters(new), DAMPING, (None, None))
        segment.move_to(WEIGHT / (WEIGHT + self.strength * self._tasks))

    @contextmanager
    def _restoring(self, segment: Segment) -> Iterator[None]:
        """The trained weights come back if anything fails."""
        live = self.weights.parameters()
        trained: dict[str, Tensor] = {name: live[name].detach().clone() for name in segment.moving}
        try:
            yield
        except BaseException:
            with torch.no_grad():
                for name, value in trained.items():
                    live[name].copy_(value)
            mutation.allow(live.values())
            raise

    @property
    def _filter_strength(self) -> None:
        return None

    def _stiffness(self) -> float:
        return STIFFNESS * self.strength


def _loss(task: Objective | Curvature, seed: int) -> float | None:
    if isinstance(task, Curvature) or (isinstance(task, LoaderObjective) and not task.knows_loss()):
        return None
    return mean_loss(task, loss_terms(task, _SCORED_SAMPLES, seed))
