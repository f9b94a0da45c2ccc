"""Fit a path so that it keeps the old classes early on, and all of them from the switch point."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_subspace.core.endpoints import Endpoints
from avalanche_subspace.core.tensors import at_least_float32, flatten
from avalanche_subspace.paths.base import MemoryBatch, Path
from avalanche_subspace.paths.bends import BezierPath, ChainPath, SimplexPath
from avalanche_subspace.paths.cylinder import cylinder_point, ensemble, positions
from avalanche_subspace.paths.fourier import FourierPath
from avalanche_subspace.paths.line import Line
from avalanche_subspace.paths.settings import FAST_LR, LONGEST_STEP, PathSettings

GRID_RANGE = (0.1, 0.95)


def make_path(endpoints: Endpoints, settings: PathSettings) -> Path:
    """One of the settings' family, which starts as the straight line."""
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
    return BezierPath(start, end, bends={"bezier": 1, "bezier2": 2}[settings.family])


def total_epochs(path: Path, settings: PathSettings) -> int:
    return path.stages * settings.epoch_count if path.coefficients.numel() else 0


def end_norm(endpoints: Endpoints) -> float:
    """The norm of all the later model's parameters."""
    ends = (
        endpoints.end[name] for name, p in endpoints.weights.parameters().items() if p.is_floating_point()
    )
    return math.hypot(*(at_least_float32(end).norm().item() for end in ends))


def _norm(radius: float, endpoints: Endpoints, settings: PathSettings) -> float:
    return radius * end_norm(endpoints) if radius and settings.radius_unit == "relative" else radius


def split_cross_entropy(logits: Tensor, batch: MemoryBatch, at: float, settings: PathSettings) -> Tensor:
    losses = F.cross_entropy(logits, batch.labels, reduction="none")
    old, new = ((losses * side).sum() / side.sum().clamp(min=1) for side in (batch.is_old, ~batch.is_old))
    late = {"all": losses.mean(), "new": new, "old+new": old + new}[settings.late_loss]
    return (abs(at - 0.5) + 0.1) * (old if at < settings.switch else late)


def fit(
    path: Path, endpoints: Endpoints, epoch: Callable[[], Iterable[MemoryBatch]], settings: PathSettings
) -> Iterator[float]:
    """Train the path, and yield each epoch's mean loss. The model is left somewhere along it."""
    for index in range(total_epochs(path, settings)):
        in_stage = index % settings.epoch_count
        decay = 0.1 ** sum(in_stage >= milestone for milestone in settings.lr_milestones)
        loss = (
            torch.stack([_step(path, endpoints, batch, decay, settings) for batch in epoch()]).mean().item()
        )
        if not (torch.tensor(loss).isfinite() and path.coefficients.isfinite().all()):
            raise FloatingPointError(f"EOPC's path loss is not finite in epoch {index} of the fit")
        if in_stage == settings.epoch_count - 1:
            path.end_stage()
        yield loss


def _step(
    path: Path, endpoints: Endpoints, batch: MemoryBatch, decay: float, settings: PathSettings
) -> Tensor:
    sampled = settings.sampling == "random"
    places = positions(*((0.0, 1.0) if sampled else GRID_RANGE), settings.points, sampled=sampled)
    # One pass for each teacher that this step needs.
    teachers = {}
    if settings.feature_weight:
        for is_late in {at >= settings.switch for at in places}:
            (endpoints.load_end if is_late else endpoints.load_start)()
            with torch.no_grad():
                teachers[is_late] = batch.forward()[0]

    losses, gradient = [], torch.zeros_like(path.coefficients)
    radius = _norm(settings.radius, endpoints, settings)
    for at in places:
        path.resample()
        endpoints.load_point(cylinder_point(path, at, radius, inside=settings.noise == "inside"), at)
        with torch.enable_grad():
            features, logits = batch.forward()
            loss = split_cross_entropy(logits, batch, at, settings)
            if teachers:
                similarity = F.cosine_similarity(features, teachers[at >= settings.switch])
                loss = loss + settings.feature_weight * (1 - similarity).mean()
        by_weights = batch.gradient(loss, list(endpoints.parameters.values()))
        gradient += path.coefficient_gradient(
            at, by_weights.clamp_(-settings.gradient_clamp, settings.gradient_clamp)
        )
        losses.append(loss.detach())
    gradient /= len(places)
    lr = min(FAST_LR, (LONGEST_STEP / gradient.norm()).item()) if settings.lr == "auto" else settings.lr
    path.step(gradient, lr * decay, settings.weight_decay)
    return torch.stack(losses).mean()


def load_ensemble(path: Path, endpoints: Endpoints, settings: PathSettings) -> None:
    """Give the model the average of points around the switch point. None lies beyond an end."""
    centre = settings.switch
    if not path.coefficients.numel() and settings.stays_on_line(epochs=0):
        endpoints.load_on_line(centre)
        return
    reach = min(settings.ensemble_width / 2, centre, 1 - centre)
    sampled = settings.ensemble_sampling == "random"
    places = positions(centre - reach, centre + reach, settings.ensemble_points, sampled=sampled)
    radius = _norm(settings.ensemble_radius, endpoints, settings)
    endpoints.load_point(ensemble(path, places, radius), sum(places) / len(places))
