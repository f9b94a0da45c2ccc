"""Loss and accuracy along a path, along the straight line, and on a plane through both."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace.core.checks import check_counts
from avalanche_subspace.core.endpoints import Endpoints, snapshot
from avalanche_subspace.core.isolation import derived_seed, private_randomness
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.paths import fitting
from avalanche_subspace.paths.base import MemoryBatch, Path
from avalanche_subspace.paths.line import Line
from avalanche_subspace.paths.pictures import Landscape, Plane
from avalanche_subspace.paths.settings import Family, PathSettings

Batches = Callable[[], Iterable[MemoryBatch]]

# The number of points at which the path is projected onto the plane, enough to draw a smooth curve.
_PROJECTED_POINTS = 101
# A path that is this close to the line, relative to the line's length, differs from it only by rounding.
_STRAIGHT_TOLERANCE = 1e-4
# The border of the plane around the projected path, relative to the line's length.
_PLANE_MARGIN = 0.2


def landscape(
    start: nn.Module,
    end: nn.Module,
    batches: Iterable[Sequence[Tensor]],
    *,
    old_classes: Collection[int] = (),
    family: Family = "fourier",
    switch_point: float = 0.75,
    epochs: int = 10,
    lr: float = 0.01,
    points: int = 21,
    plane_points: int = 11,
) -> Landscape:
    """Fit a path between two classifiers of one architecture, and measure the loss landscape around it.

    Neither model is changed.

    Args:
        start: the model at λ = 0. Where its head is smaller, the missing rows are those of ``end``.
        end: the model at λ = 1.
        batches: inputs and labels, such as a ``DataLoader``. They are read once and kept in memory.
        old_classes: the labels that ``start`` knows. With them the curves are split into old and new
            classes, and the path is fitted to the old ones alone up to ``switch_point``.
        family: the kind of path, as for ``EOPCPlugin``.
        switch_point: where the fit's loss changes from the old classes to all.
        epochs: the fit's passes over the batches.
        lr: the fit's learning rate.
        points: the number of values of λ to measure at.
        plane_points: the number of grid points on each side of the plane, or 0 for no plane.
    """
    check_counts(2, points=points)
    minimum = 0 if plane_points == 0 else 2
    check_counts(minimum, plane_points=plane_points)
    if family == "curvature":
        raise ValueError("landscape() fits a path. For the curvature path, use CurvaturePath.tradeoff().")
    settings = PathSettings(family=family, switch_point=switch_point, epochs=epochs, lr=lr, feature_weight=0)
    earlier = snapshot(Weights(start))
    model = copy.deepcopy(end).eval().requires_grad_()
    later = Weights(model).tensors()
    for name, tensor in earlier.items():
        if name not in later or tensor.shape[1:] != later[name].shape[1:]:
            raise ValueError(f"The two models are not of one architecture: they differ in {name}")
    endpoints = Endpoints(Weights(model), start=earlier)
    endpoints.convert_to_float32()
    device = endpoints.weights.device
    if not endpoints.parameters:
        raise ValueError("The two models have the same weights, so there is no path between them")

    def forward(x: Tensor) -> tuple[Tensor, Tensor]:
        # This fit has no feature distillation, so the inputs stand in for the features.
        return x, model(x.to(device))

    with private_randomness(derived_seed("landscape")):
        stored = []
        for x, y, *_ in batches:
            if len(old_classes):
                is_old = torch.isin(y, y.new_tensor(list(old_classes)))
            else:
                is_old = torch.ones_like(y, dtype=torch.bool)
            stored.append(MemoryBatch(partial(forward, x), y.to(device), is_old.to(device)))
        if not stored:
            raise ValueError("batches is empty")

        def shuffled() -> Iterator[MemoryBatch]:
            return (stored[index] for index in torch.randperm(len(stored)))

        path = fitting.make_path(endpoints, settings)
        for _ in fitting.fit(path, endpoints, shuffled, settings):
            pass
        return measure_landscape(path, endpoints, lambda: stored, points, plane_points)


@torch.no_grad()
def measure_landscape(
    path: Path, endpoints: Endpoints, batches: Batches, points: int, plane_points: int
) -> Landscape:
    """Evaluate the model along the path, along the straight line and, with ``plane_points``, on a plane.

    ``batches`` must give the same samples at every call. The live model is left at the last point evaluated.
    """
    positions = torch.linspace(0, 1, points, dtype=torch.float64).tolist()
    curves: dict[tuple[str, str, str], list[float]] = {}
    for name, curve in (("line", Line(endpoints)), ("path", path)):
        for position in positions:
            endpoints.load_point(curve.point(position), position)
            for (group, measure), value in _evaluate(batches).items():
                curves.setdefault((name, group, measure), []).append(value)
    plane = _measure_plane(path, endpoints, batches, plane_points) if plane_points else None
    return Landscape(positions, curves, plane)


def _evaluate(batches: Batches) -> dict[tuple[str, str], float]:
    """The live model's loss and accuracy on all samples, and on the old and new ones if there are both."""
    results = []
    for batch in batches():
        _, logits = batch.forward()
        losses = F.cross_entropy(logits, batch.labels, reduction="none")
        results.append((losses, logits.argmax(dim=1) == batch.labels, batch.is_old))
    losses, is_correct, is_old = (torch.cat(column) for column in zip(*results, strict=True))
    groups = {"all": torch.ones_like(is_old)}
    if is_old.any() and not is_old.all():
        groups |= {"old": is_old, "new": ~is_old}
    return {
        (group, measure): values[members].float().mean().item()
        for group, members in groups.items()
        for measure, values in (("loss", losses), ("accuracy", is_correct))
    }


def _measure_plane(path: Path, endpoints: Endpoints, batches: Batches, grid_points: int) -> Plane:
    """Measure the loss on the plane through the endpoints and the path's farthest point from their line.

    The unit of both axes is the distance between the endpoints.
    """
    origin = path.point(0)
    delta = path.point(1) - origin
    positions = torch.linspace(0, 1, _PROJECTED_POINTS).tolist()

    def orthogonal_part(offset: Tensor) -> Tensor:
        return offset - delta * (offset @ delta) / (delta @ delta)

    deviations = (orthogonal_part(path.point(position) - origin) for position in positions)
    normal = max(deviations, key=lambda deviation: deviation.norm().item())
    if normal.norm() < _STRAIGHT_TOLERANCE * delta.norm():
        normal = orthogonal_part(torch.randn_like(delta))
    axes = torch.stack([delta, normal * delta.norm() / normal.norm()])
    products = torch.stack([axes @ (path.point(position) - origin) for position in positions])
    projection = products.cpu() / delta.square().sum().item()

    def grid_around(coordinates: Tensor) -> list[float]:
        low = coordinates.min().item() - _PLANE_MARGIN
        high = coordinates.max().item() + _PLANE_MARGIN
        return torch.linspace(low, high, grid_points).tolist()

    def loss(x: float, y: float) -> float:
        # The buffers are not extrapolated, because a running variance could become negative.
        buffer_position = min(max(x, 0), 1)
        endpoints.load_point(origin + axes.new_tensor([x, y]) @ axes, buffer_position)
        return _evaluate(batches)["all", "loss"]

    xs = grid_around(projection[:, 0])
    ys = grid_around(projection[:, 1])
    losses = [[loss(x, y) for x in xs] for y in ys]
    return Plane(xs, ys, losses, projection.tolist())
