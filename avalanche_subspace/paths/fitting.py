"""Fit a path so that it keeps the old classes early on, and all of them from the switch point."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_subspace._flat import flatten
from avalanche_subspace.paths.cylinder import cylinder_point, ensemble, positions
from avalanche_subspace.paths.ends import Ends
from avalanche_subspace.paths.fourier import FourierPath
from avalanche_subspace.paths.settings import PathSettings

GRID_RANGE = (0.1, 0.95)


@dataclass(frozen=True)
class MemoryBatch:
    """``forward`` runs the live model on these samples, and gives their features and logits."""

    forward: Callable[[], tuple[Tensor, Tensor]]
    labels: Tensor
    is_old: Tensor


def split_cross_entropy(logits: Tensor, batch: MemoryBatch, at: float, settings: PathSettings) -> Tensor:
    losses = F.cross_entropy(logits, batch.labels, reduction="none")
    old, new = ((losses * side).sum() / side.sum().clamp(min=1) for side in (batch.is_old, ~batch.is_old))
    late = {"all": losses.mean(), "new": new, "old+new": old + new}[settings.late_loss]
    return (abs(at - 0.5) + 0.1) * (old if at < settings.switch_point else late)


def fit(
    path: FourierPath, ends: Ends, epoch: Callable[[], Iterable[MemoryBatch]], settings: PathSettings
) -> Iterator[float]:
    """Train the path, and yield each epoch's mean loss. The model is left somewhere along it."""
    for index in range(settings.epochs):
        lr = settings.lr * 0.1 ** sum(index >= milestone for milestone in settings.lr_milestones)
        losses = [_step(path, ends, batch, lr, settings) for batch in epoch()]
        loss = sum(losses) / len(losses)
        if not (torch.tensor(loss).isfinite() and path.coefficients.isfinite().all()):
            raise FloatingPointError(f"EOPC's path loss is not finite in epoch {index} of the fit")
        yield loss


def _step(path: FourierPath, ends: Ends, batch: MemoryBatch, lr: float, settings: PathSettings) -> float:
    sampled = settings.sampling == "random"
    places = positions(*((0.0, 1.0) if sampled else GRID_RANGE), settings.points, sampled=sampled)
    # One pass for each teacher that this step needs.
    teachers = {}
    for is_late in {at >= settings.switch_point for at in places} if settings.feature_weight else ():
        (ends.load_end if is_late else ends.load_start)()
        with torch.no_grad():
            teachers[is_late] = batch.forward()[0]

    total, gradient = 0.0, torch.zeros_like(path.coefficients)
    for at in places:
        ends.load(cylinder_point(path, at, settings.radius, inside=settings.noise == "inside"), at)
        with torch.enable_grad():
            features, logits = batch.forward()
            loss = split_cross_entropy(logits, batch, at, settings)
            if teachers:
                similarity = F.cosine_similarity(features, teachers[at >= settings.switch_point])
                loss = loss + settings.feature_weight * (1 - similarity).mean()
        by_weights = flatten(
            torch.autograd.grad(loss, list(ends.parameters.values()), materialize_grads=True)
        )
        gradient += path.coefficient_gradient(
            at, by_weights.clamp_(-settings.gradient_clamp, settings.gradient_clamp)
        )
        total += loss.item()
    path.step(gradient / len(places), lr, settings.weight_decay)
    return total / len(places)


def load_ensemble(path: FourierPath, ends: Ends, settings: PathSettings) -> None:
    """Give the model the average of points around the switch point. None lies beyond an end."""
    centre = settings.switch_point
    reach = min(settings.ensemble_width / 2, centre, 1 - centre)
    sampled = settings.ensemble_sampling == "random"
    places = positions(centre - reach, centre + reach, settings.ensemble_points, sampled=sampled)
    ends.load(ensemble(path, places, settings.ensemble_radius), sum(places) / len(places))
