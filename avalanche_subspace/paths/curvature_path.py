"""The curvature path between two models, for any PyTorch program."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from avalanche_subspace._checks import check_counts, check_range
from avalanche_subspace._flat import widened
from avalanche_subspace._isolation import derived_seed, frozen, private_randomness, replaced
from avalanche_subspace._progress import with_progress
from avalanche_subspace._weights import Weights
from avalanche_subspace.batches.loaders import Criterion, Data, Forward, as_objective
from avalanche_subspace.curvature.kronecker.curvature import Curvature
from avalanche_subspace.curvature.kronecker.layers.lora import merged_ends
from avalanche_subspace.curvature.kronecker.lowrank import RANK
from avalanche_subspace.paths.ends import expanded
from avalanche_subspace.paths.quadratic import DAMPING, QuadraticPath
from avalanche_subspace.paths.tradeoff import Tradeoff

Loss = Data | Callable[[nn.Module], float | Tensor]

# What matters is the odds of a position, whose useful range spans decades.
POSITIONS = (0.0, 0.03, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97, 0.99, 0.997, 0.999, 1.0)
_LOG_ODDS, _HALVINGS = 12.0, 9


class CurvaturePath:
    """The models between ``start`` and ``end`` that best trade the old task off against the new one.

    Near each model its loss is taken as a quadratic with Kronecker factors, so the path has a closed
    form. Nothing is trained, and the two models stay as they are. With the weights v and w, and their
    curvatures C₀ and C₁, the point at position λ is

        argmin (1 − λ) ‖θ − v‖²_C₀ + λ ‖θ − w‖²_C₁

    In a basis that makes both diagonal, a direction with the ratio d = C₁ / C₀ has gone λd / (1 − λ + λd) of
    its way. So what matters more to the old task arrives late. What the old data never used, such as a new
    head, stays as it was trained. Kin are Fisher-weighted averaging (Matena and Raffel, 2022), RegMean (Jin
    et al., 2023), MaTS (Tam et al., 2024), IMM (Lee et al., 2017) and BECAME (Li et al., 2025).

    Args:
        start: the earlier model.
        end: the later one. Its heads may have grown. Adapters from PEFT are merged, in a copy.
        start_data: batches of what the earlier model should keep, or their ``Curvature``.
            Labels are not needed.
        end_data: batches of the new task. Without them, every direction counts the same for it.
        damping: what is added to every eigenvalue of a factor, whose mean is 1. More straightens the path.
        samples: the number of samples that each curvature, and each loss, rests on.
        rank: as for ``Curvature``.
        forward: as for ``Curvature``.

    Examples:
        >>> train(model, optimizer, tasks[0])
        >>> start = copy.deepcopy(model)
        >>> train(model, optimizer, tasks[1])
        >>> path = CurvaturePath(start, model, tasks[0], tasks[1])
        >>> figure = path.tradeoff(tasks[0], tasks[1]).figure()
        >>> model.load_state_dict(path.at(path.position_for(tasks[0], tolerance=0.05)))
        <All keys matched successfully>
    """

    def __init__(
        self,
        start: nn.Module,
        end: nn.Module,
        start_data: Data | Curvature,
        end_data: Data | Curvature | None = None,
        *,
        damping: float = DAMPING,
        samples: int = 2000,
        rank: int | None = RANK,
        forward: Forward | None = None,
    ) -> None:
        check_range(1e-4, 1e6, damping=damping)
        check_counts(samples=samples, rank=1 if rank is None else rank)
        start, self._model = merged_ends(start, end)
        earlier, self._weights = Weights(start), Weights(self._model)
        self._samples, self._rank, self._forward = samples, rank, forward
        self._start, self._end = _paired(earlier, self._weights)
        parameters = self._weights.parameters()
        differing = [name for name in self._end if self._start[name] is not self._end[name]]
        moving = [name for name in differing if name in parameters and parameters[name].is_floating_point()]
        if not moving:
            raise ValueError(
                "start and end have the same weights. Take start = copy.deepcopy(model) before training."
            )
        self._buffers = [n for n in differing if n not in parameters and self._end[n].is_floating_point()]
        old = self._curvature(earlier, start_data, moving)
        new = None if end_data is None else self._curvature(self._weights, end_data, moving)
        first, last = ({name: tensors[name] for name in moving} for tensors in (self._start, self._end))
        self._path = QuadraticPath(self._weights, first, last, old, new, damping)

    def at(self, position: float) -> dict[str, Tensor]:
        """A state dict for ``end``, from 0 (exactly the earlier model) to 1 (exactly the later one)."""
        live, values = _tensors(self._weights), self._tensors_at(position)
        copies = {id(live[name]): value.clone() for name, value in values.items()}
        return {key: copies.get(id(x), x) for key, x in self._model.state_dict(keep_vars=True).items()}

    def tradeoff(
        self,
        old: Loss,
        new: Loss,
        positions: Sequence[float] = POSITIONS,
        *,
        criterion: Criterion | None = None,
    ) -> Tradeoff:
        """Measure two losses along the path.

        Args:
            old: held-out batches of the old task, or a function from a model to its loss.
            new: the same for the new task.
            positions: where to measure.
            criterion: ``criterion(outputs, targets)`` gives the loss on batches. By default it is the
                output's own ``loss``, or else the cross-entropy.
        """
        old_loss, new_loss = self._measurer(old, criterion), self._measurer(new, criterion)
        result = Tradeoff(list(positions), [], [])
        for position in with_progress(positions, "Trade-off"):
            with self._visiting(position):
                result.old_losses.append(old_loss())
                result.new_losses.append(new_loss())
        return result

    def position_for(self, old: Loss, tolerance: float, *, criterion: Criterion | None = None) -> float:
        """The furthest position at which the old loss is at most ``tolerance`` above the earlier model's.

        It is found by bisection. ``old`` and ``criterion`` are as for ``tradeoff``.
        """
        check_range(0, tolerance=tolerance)
        old_loss = self._measurer(old, criterion)

        def loss_at(position: float) -> float:
            with self._visiting(position):
                return old_loss()

        limit = loss_at(0.0) + tolerance
        if loss_at(1.0) <= limit:
            return 1.0
        best, log_odds = 0.0, 0.0
        for halving in with_progress(range(1, _HALVINGS + 1), "Choosing a position"):
            position = 1 / (1 + math.exp(-log_odds))
            is_allowed = loss_at(position) <= limit
            best = position if is_allowed else best
            log_odds += (1 if is_allowed else -1) * _LOG_ODDS / 2**halving
        return best

    def _curvature(self, weights: Weights, data: Data | Curvature, moving: Collection[str]) -> Curvature:
        curvature = Curvature(weights, rank=self._rank, samples=self._samples, scaled=False)
        if isinstance(data, Curvature):
            if frozen_then := sorted(data.unmeasured.intersection(moving)):
                raise ValueError(
                    f"{', '.join(frozen_then)} moved, and was frozen when this Curvature was measured. "
                    "Measure it with those weights trainable."
                )
            curvature.add(data)
            return curvature
        with private_randomness(seed := derived_seed("CurvaturePath")), ExitStack() as stack:
            # A model that was loaded for inference may be frozen, and what did not move needs no curvature.
            for name, parameter in weights.parameters().items():
                stack.enter_context(replaced(parameter, "requires_grad", name in moving))
            curvature.check_room("CurvaturePath")
            curvature.measure(
                as_objective(data, weights, self._samples, self._forward), seed, merge_adapters=False
            )
        return curvature

    def _tensors_at(self, position: float) -> dict[str, Tensor]:
        check_range(0, 1, position=position)
        if position in (0, 1):
            return self._end if position else self._start
        buffers = {n: widened(self._start[n]).lerp(widened(self._end[n]), position) for n in self._buffers}
        between = self._path.weights_at(position) | buffers
        return self._end | {name: value.to(self._end[name]).contiguous() for name, value in between.items()}

    @contextmanager
    def _visiting(self, position: float) -> Iterator[None]:
        values = self._tensors_at(position)
        with ExitStack() as stack:
            for name, tensor in _tensors(self._weights).items():
                stack.enter_context(replaced(tensor, "data", values[name]))
            with frozen(self._model), private_randomness(0), torch.no_grad():
                yield

    def _measurer(self, loss: Loss, criterion: Criterion | None) -> Callable[[], float]:
        if callable(loss):
            return lambda: float(loss(self._model))
        with private_randomness(0):
            objective = as_objective(loss, self._weights, self._samples, self._forward, criterion)
        samples = objective.with_loss_rules(objective.read(torch.arange(objective.population)))
        rows = torch.arange(samples.count).split(1)
        shares = torch.ones(samples.count) if samples.weights is None else samples.weights
        counted = [
            (samples.batch(row), share / shares.sum())
            for row, share in zip(rows, shares, strict=True)
            if share
        ]
        return lambda: sum(float(objective.loss(batch)) * float(share) for batch, share in counted)


def _tensors(weights: Weights) -> dict[str, Tensor]:
    return weights.parameters() | weights.buffers()


def _paired(start: Weights, end: Weights) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Copies of both models' tensors in the end's shapes. Equal ones are one object."""
    start.check_whole()
    end.check_whole()
    earlier, later = (
        _tensors(start),
        {name: tensor.detach().clone() for name, tensor in _tensors(end).items()},
    )
    for name, parameter in start.parameters().items():
        shape = later[name].shape if name in later else None
        if shape is None or len(shape) != parameter.ndim or any(map(int.__lt__, shape, parameter.shape)):
            raise ValueError(
                f"start has {name} of shape {tuple(parameter.shape)}, which end lacks or has in a smaller "
                "size. A path needs two versions of one model."
            )
    starts = {}
    for name, tensor in later.items():
        value = expanded(earlier[name].detach() if name in earlier else None, tensor)
        starts[name] = tensor if torch.equal(value, tensor) else value
    return starts, later
