"""Fitting a path to the replay memory, and loading the weights around its switch point λ*.

The loss of Wen et al. (2023) at position λ is

    (|λ − 0.5| + 0.1) · cross-entropy + feature_weight · mean(1 − cos(features, teacher's features))

Before λ*, the cross-entropy covers the old samples and the teacher is the path's start. From λ* on, it covers
the samples that ``late_loss`` names and the teacher is the path's end.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_subspace.core.endpoints import Endpoints
from avalanche_subspace.core.tensors import at_least_float32, flatten
from avalanche_subspace.paths.base import MemoryBatch, Path
from avalanche_subspace.paths.bends import BezierPath, ChainPath, SimplexPath
from avalanche_subspace.paths.cylinder import cylinder_point, ensemble, positions_between
from avalanche_subspace.paths.fourier import FourierPath
from avalanche_subspace.paths.line import Line
from avalanche_subspace.paths.settings import FAST_LR, MAX_STEP_NORM, PathSettings

# The interval that the authors' code covers with its grid of positions.
GRID_RANGE = (0.1, 0.95)
# The factor on the learning rate at each milestone, as in the published settings.
LR_DECAY = 0.1
# A fit has diverged if an epoch's loss is so many times that of its first step, and so many nats.
_DIVERGENCE_FACTOR = 10


def make_path(endpoints: Endpoints, settings: PathSettings) -> Path:
    """Build a path of the settings' family, initialised to the straight line."""
    if settings.family == "line":
        return Line(endpoints)
    starts = [endpoints.start[name] for name in endpoints.parameters]
    ends = [endpoints.end[name] for name in endpoints.parameters]
    if settings.family == "fourier":
        return FourierPath(starts, ends, frequencies=settings.frequencies)
    start = flatten(starts)
    end = flatten(ends)
    if settings.family == "chain":
        return ChainPath(start, end, settings.switch)
    if settings.family == "simplex":
        return SimplexPath(start, end, settings.switch, settings.area_weight)
    bends = {"bezier": 1, "bezier2": 2}[settings.family]
    return BezierPath(start, end, bends)


def total_epochs(path: Path, settings: PathSettings) -> int:
    """The epochs of all stages together, or 0 for a path with nothing to fit."""
    return path.stages * settings.epoch_count if path.coefficients.numel() else 0


def end_norm(endpoints: Endpoints) -> float:
    """The norm of all the later model's parameters."""
    names = [name for name, p in endpoints.weights.parameters().items() if p.is_floating_point()]
    return math.hypot(*(at_least_float32(endpoints.end[name]).norm().item() for name in names))


def _absolute_radius(radius: float, endpoints: Endpoints, settings: PathSettings) -> float:
    if radius and settings.radius_unit == "relative":
        return radius * end_norm(endpoints)
    return radius


def split_cross_entropy(
    logits: Tensor, batch: MemoryBatch, position: float, settings: PathSettings
) -> Tensor:
    """The first term of the loss: the weighted cross-entropy on the samples that count at this position."""
    losses = F.cross_entropy(logits, batch.labels, reduction="none")
    if position < settings.switch:
        loss = _masked_mean(losses, batch.is_old)
    elif settings.late_loss == "all":
        loss = losses.mean()
    elif settings.late_loss == "new":
        loss = _masked_mean(losses, ~batch.is_old)
    else:
        loss = _masked_mean(losses, batch.is_old) + _masked_mean(losses, ~batch.is_old)
    return (abs(position - 0.5) + 0.1) * loss


def _masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of the selected values, or 0 if none is selected."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def fit(
    path: Path, endpoints: Endpoints, batches: Callable[[], Iterable[MemoryBatch]], settings: PathSettings
) -> Iterator[float]:
    """Train the path, and yield each epoch's mean loss.

    ``batches`` is called once for each epoch. The live model is left at an arbitrary point of the path.
    """
    first_loss = None
    for epoch in range(total_epochs(path, settings)):
        epoch_in_stage = epoch % settings.epoch_count
        decay = LR_DECAY ** sum(epoch_in_stage >= milestone for milestone in settings.lr_milestones)
        losses = [_step(path, endpoints, batch, decay, settings) for batch in batches()]
        loss = torch.stack(losses).mean().item()
        if not (torch.tensor(loss).isfinite() and path.coefficients.isfinite().all()):
            raise FloatingPointError(f"EOPC's path loss is not finite in epoch {epoch} of the fit")
        first_loss = losses[0].item() if first_loss is None else first_loss
        if loss > _DIVERGENCE_FACTOR * max(first_loss, 1):
            raise FloatingPointError(
                f"EOPC's path loss has risen from {first_loss:.3g} to {loss:.3g} in the fit"
            )
        if epoch_in_stage == settings.epoch_count - 1:
            path.end_stage()
        yield loss


def _step(
    path: Path, endpoints: Endpoints, batch: MemoryBatch, decay: float, settings: PathSettings
) -> Tensor:
    """Take one gradient step on the batch's mean loss over several positions, and return that loss."""
    if settings.sampling == "random":
        positions = positions_between(0.0, 1.0, settings.points, sampled=True)
    else:
        positions = positions_between(*GRID_RANGE, settings.points, sampled=False)
    teachers = _teacher_features(endpoints, batch, positions, settings) if settings.feature_weight else {}
    radius = _absolute_radius(settings.radius, endpoints, settings)

    losses = []
    gradient = torch.zeros_like(path.coefficients)
    for position in positions:
        path.resample()
        point = cylinder_point(path, position, radius, inside=settings.noise == "inside")
        endpoints.load_point(point, position)
        with torch.enable_grad():
            features, logits = batch.forward()
            loss = split_cross_entropy(logits, batch, position, settings)
            if teachers:
                similarity = F.cosine_similarity(features, teachers[position >= settings.switch])
                loss = loss + settings.feature_weight * (1 - similarity).mean()
        weight_gradient = batch.gradient(loss, list(endpoints.parameters.values()))
        weight_gradient.clamp_(-settings.gradient_clamp, settings.gradient_clamp)
        gradient += path.coefficient_gradient(position, weight_gradient)
        losses.append(loss.detach())
    gradient /= len(positions)

    lr = min(FAST_LR, (MAX_STEP_NORM / gradient.norm()).item()) if settings.lr == "auto" else settings.lr
    path.step(gradient, lr * decay, settings.weight_decay)
    return torch.stack(losses).mean()


def _teacher_features(
    endpoints: Endpoints, batch: MemoryBatch, positions: list[float], settings: PathSettings
) -> dict[bool, Tensor]:
    """The features of each teacher that these positions need, keyed by whether λ ≥ λ*."""
    features = {}
    for is_late in sorted({position >= settings.switch for position in positions}):
        if is_late:
            endpoints.load_end()
        else:
            endpoints.load_start()
        with torch.no_grad():
            features[is_late] = batch.forward()[0]
    return features


def load_ensemble(path: Path, endpoints: Endpoints, settings: PathSettings) -> None:
    """Load the average of points around the switch point into the live model.

    Their interval is narrowed where it would pass an endpoint.
    """
    centre = settings.switch
    if not path.coefficients.numel() and settings.stays_on_line(epochs=0):
        endpoints.load_on_line(centre)
        return
    half_width = min(settings.ensemble_width / 2, centre, 1 - centre)
    positions = positions_between(
        centre - half_width,
        centre + half_width,
        settings.ensemble_points,
        sampled=settings.ensemble_sampling == "random",
    )
    radius = _absolute_radius(settings.ensemble_radius, endpoints, settings)
    endpoints.load_point(ensemble(path, positions, radius), sum(positions) / len(positions))
