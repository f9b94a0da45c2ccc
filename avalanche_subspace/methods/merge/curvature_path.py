"""The curvature path between two models, for any PyTorch program."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_subspace.core import relatives
from avalanche_subspace.core.checks import check_counts, check_range
from avalanche_subspace.core.data.drawing import size_of
from avalanche_subspace.core.data.loaders import (
    NO_TARGET,
    Criterion,
    Data,
    Forward,
    LoaderObjective,
    as_objective,
    drawn,
)
from avalanche_subspace.core.data.sampling import evenly_spaced, output_passes
from avalanche_subspace.core.isolation import derived_seed, evaluation_mode, private_randomness, replaced
from avalanche_subspace.core.parallel import SINGLE_PROCESS, ProcessGroup, default_process_group
from avalanche_subspace.core.progress import with_progress
from avalanche_subspace.core.relatives import check_related, untied, without_adapters
from avalanche_subspace.core.tensors import at_least_float32
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.curvature.curvature import Curvature
from avalanche_subspace.curvature.factors import RANK
from avalanche_subspace.methods.merge import buffers
from avalanche_subspace.methods.merge.interpolation import DAMPING
from avalanche_subspace.methods.merge.segment import Segment
from avalanche_subspace.methods.merge.tradeoff import Tradeoff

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

    When it is built, the path proves on one batch that its ends give the two models' outputs. Buffers that
    differ, such as BatchNorm's statistics, are measured again at each position, on 512 samples of each end
    that the path keeps. Weights of 16 bits are rounded so that the errors cancel on the old data.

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
        before, self._model = without_adapters(start, end)
        earlier, is_inside = Weights(before), relatives.is_inside(start, end)
        self._weights = weights = Weights(self._model)
        self._samples, self._rank, self._forward = samples, rank, forward
        check_related(earlier, weights)
        self._segment = segment = Segment(weights, earlier.aliases() | earlier.buffers())
        if not segment.moving:
            raise ValueError(
                "start and end have the same weights. Take start = copy.deepcopy(model) before training."
            )
        with private_randomness(seed := derived_seed("CurvaturePath")):
            old_batches, new_batches = self._drawn(start_data, earlier), self._drawn(end_data, weights)
        process_group = default_process_group() if old_batches or new_batches else SINGLE_PROCESS
        if old_batches or new_batches:
            with end.disable_adapter() if is_inside else nullcontext():  # type: ignore[operator]
                given = self._outputs(end if is_inside else start, (old_batches or new_batches)[0])
            self._prove("start", given, (old_batches or new_batches)[0])
            self._prove("end", self._outputs(end, batch := (new_batches or old_batches)[0]), batch)
        with untied(earlier, weights):
            old = self._curvature(earlier, old_batches or start_data, process_group, None)
        new = (
            None
            if end_data is None
            else self._curvature(weights, new_batches or end_data, process_group, old)
        )
        first, second = (
            output_passes(
                LoaderObjective(weights, _some(batches), forward, process_group=process_group),
                buffers.SAMPLES,
                seed,
            )
            if batches
            else None
            for batches in (old_batches, new_batches)
        )
        segment.bend(old, new, damping, (first, second))
        del old, new
        segment.own_copies()

    def at(self, position: float) -> dict[str, Tensor]:
        """A state dict for ``end``, from 0 (exactly the earlier model) to 1 (exactly the later one)."""
        check_range(0, 1, position=position)
        segment, live = self._segment, self._weights.tensors()
        copies = {
            id(live[name]): value.clone()
            if value is segment.start[name] or value is segment.end[name]
            else value
            for name, value in segment.tensors_at(position).items()
        }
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
        old_loss, new_loss = self._measurer(old, criterion, "old"), self._measurer(new, criterion, "new")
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
        old_loss = self._measurer(old, criterion, "old")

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

    def _drawn(self, data: Data | Curvature | None, weights: Weights) -> list[Any]:
        return drawn(data, weights, self._samples, self._forward) if isinstance(data, Iterable) else []

    @torch.no_grad()
    def _outputs(self, model: nn.Module, batch: Any) -> list[Tensor]:
        return LoaderObjective(Weights(model), [batch], self._forward).outputs(batch)

    def _prove(self, side: str, given: list[Tensor], batch: Any) -> None:
        """That end of the path must give the ``given`` outputs, unless a head has grown."""
        with self._visiting(float(side == "end")):
            ours = self._outputs(self._model, batch)
        # Merging an adapter rounds the weights.
        coarsest = max(torch.finfo(p.dtype).eps for p in self._model.parameters() if p.is_floating_point())
        for found, wanted in zip(ours, given, strict=False):
            if wanted.isnan().any():
                raise ValueError(f"The outputs of {side} on the data are not finite")
            if found.shape == wanted.shape:
                found, wanted = (
                    at_least_float32(each).to(wanted.device).nan_to_num(torch.inf, 0, 0)
                    for each in (found, wanted)
                )
                if not (gap := torch.dist(found, wanted)) <= max(1e-4, 8 * coarsest) * wanted.norm():
                    raise ValueError(
                        f"With {side}'s weights, the path's model does not give {side}'s outputs: they "
                        f"differ by {gap / wanted.norm():.2%}. Something besides the parameters and buffers "
                        f"differs between the two, such as a setting or a replaced forward(). Copy start "
                        f"before a trainer sees it."
                    )

    def _curvature(
        self, weights: Weights, data: Any, process_group: ProcessGroup, old: Curvature | None
    ) -> Curvature:
        curvature, moving = (
            Curvature(weights, rank=self._rank, samples=self._samples, scaled=False),
            self._segment.moving,
        )
        if isinstance(data, Curvature):
            curvature.add(data)
            held = {id(p) for _, each in curvature.layers() for p in each.layer.parameters}
            held |= {id(p) for _, each in curvature.diagonals() for p in each.parameters}
            lacking = {name for name, p in weights.parameters().items() if id(p) not in held} - set(
                data.roles["idle"]
            )
            if names := [name for name in moving if name in lacking]:
                raise ValueError(
                    f"{', '.join(names)} moved, and was frozen or absent when this Curvature was measured. "
                    "Measure it with those weights trainable."
                )
            return curvature
        with private_randomness(seed := derived_seed("CurvaturePath")), ExitStack() as stack:
            # A model that was loaded for inference may be frozen, and what did not move needs no curvature.
            for name, parameter in weights.parameters().items():
                stack.enter_context(replaced(parameter, "requires_grad", name in moving))
            curvature.check_memory("CurvaturePath")
            objective = LoaderObjective(weights, data, self._forward, process_group=process_group)
            curvature.add_moments(
                (old or curvature).seen_from(weights).moments(objective, seed, merge_adapters=False)
            )
        return curvature

    @contextmanager
    def _visiting(self, position: float) -> Iterator[None]:
        check_range(0, 1, position=position)
        tensors = self._segment.tensors_at(position)
        with (
            self._segment.visiting(tensors),
            evaluation_mode(self._model),
            private_randomness(0),
            torch.no_grad(),
        ):
            yield

    def _measurer(self, loss: Loss, criterion: Criterion | None, name: str) -> Callable[[], float]:
        """The mean over all processes."""
        terms: list[tuple[Callable[[], Any], float]]
        if callable(loss):
            process_group, terms = default_process_group(), [(partial(loss, self._model), 1.0)]
        else:
            with private_randomness(0):
                objective = as_objective(loss, self._weights, self._samples, self._forward, criterion)
            samples = objective.with_loss_rules(objective.read(torch.arange(objective.population)))
            shares = torch.ones(samples.count) if samples.weights is None else samples.weights
            rows = zip(torch.arange(samples.count).split(1), shares.tolist(), strict=True)
            process_group, terms = (
                objective.process_group,
                [(partial(objective.loss, samples.batch(row)), share) for row, share in rows if share],
            )
        if not (total := sum(process_group.all_gather_object(sum(share for _, share in terms)))):
            raise ValueError(NO_TARGET)

        def measure() -> float:
            if not math.isfinite(
                mean := sum(
                    process_group.all_gather_object(sum(float(term()) * share for term, share in terms))
                )
                / total
            ):
                raise ValueError(f"The loss on the {name} data is {mean}, so positions cannot be compared")
            return mean

        return measure


def _some(batches: list[Any]) -> list[Any]:
    """Those that the path holds on to, if it has buffers to fit."""
    return [
        batches[index]
        for index in evenly_spaced(len(batches), -(-buffers.SAMPLES // size_of(batches[0]))).tolist()
    ]
