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
    """Fit a path between two classifiers of one architecture, and measure around it. Neither changes.

    Args:
        start: the model at λ = 0. Where its head is smaller, the missing rows are those of ``end``.
        end: the model at λ = 1.
        batches: inputs and labels, such as a ``DataLoader``. They are read once and held in memory.
        old_classes: the labels that ``start`` knows. With them the curves are split into old and new
            classes, and the path is fitted to the old ones alone up to ``switch_point``.
        family: the kind of path, as for ``EOPCPlugin``.
        switch_point: where the fit's loss changes from the old classes to all.
        epochs: the fit's passes over the batches.
        lr: its step size.
        points: the number of values of λ to measure at.
        plane_points: the side of the plane's grid, or 0 for no plane.
    """
    check_counts(2, points=points)
    check_counts(0 if plane_points == 0 else 2, plane_points=plane_points)
    if family == "curvature":
        raise ValueError("landscape() fits a path. For the curvature path, use CurvaturePath.tradeoff().")
    settings = PathSettings(family=family, switch_point=switch_point, epochs=epochs, lr=lr, feature_weight=0)
    earlier, model = snapshot(Weights(start)), copy.deepcopy(end).eval().requires_grad_()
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
        return x, model(x.to(device))

    with private_randomness(derived_seed("landscape")):
        held = []
        for x, y, *_ in batches:
            is_old = torch.isin(y, y.new_tensor(list(old_classes))) if len(old_classes) else y == y
            held.append(MemoryBatch(partial(forward, x), y.to(device), is_old.to(device)))
        if not held:
            raise ValueError("batches is empty")

        def shuffled() -> Iterator[MemoryBatch]:
            return (held[index] for index in torch.randperm(len(held)))

        path = fitting.make_path(endpoints, settings)
        list(fitting.fit(path, endpoints, shuffled, settings))
        return survey(path, endpoints, lambda: held, points, plane_points)


@torch.no_grad()
def survey(path: Path, endpoints: Endpoints, batches: Batches, points: int, plane_points: int) -> Landscape:
    """``batches`` must give the same samples at every call. The model is left somewhere on the way."""
    positions, line = torch.linspace(0, 1, points, dtype=torch.float64).tolist(), Line(endpoints)
    curves: dict[tuple[str, str, str], list[float]] = {}
    for route, curve in (("line", line), ("path", path)):
        for at in positions:
            endpoints.load_point(curve.point(at), at)
            for (group, measure), value in _measure(batches).items():
                curves.setdefault((route, group, measure), []).append(value)
    return Landscape(
        positions, curves, _plane(path, endpoints, batches, plane_points) if plane_points else None
    )


def _measure(batches: Batches) -> dict[tuple[str, str], float]:
    rows = []
    for batch in batches():
        logits = batch.forward()[1]
        losses = F.cross_entropy(logits, batch.labels, reduction="none")
        rows.append((losses, logits.argmax(dim=1) == batch.labels, batch.is_old))
    losses, hits, is_old = (torch.cat(column) for column in zip(*rows, strict=True))
    groups = {"all": torch.ones_like(is_old)}
    if is_old.any() and not is_old.all():
        groups |= {"old": is_old, "new": ~is_old}
    return {
        (group, measure): values[members].float().mean().item()
        for group, members in groups.items()
        for measure, values in (("loss", losses), ("accuracy", hits))
    }


def _plane(path: Path, endpoints: Endpoints, batches: Batches, side: int) -> Plane:
    """Through the two ends and the path's farthest point from their line, in units of their distance."""
    origin = path.point(0)
    along = path.point(1) - origin
    places = torch.linspace(0, 1, 101).tolist()

    def off_the_line(offset: Tensor) -> Tensor:
        return offset - along * (offset @ along) / (along @ along)

    across = max((off_the_line(path.point(at) - origin) for at in places), key=lambda v: v.norm().item())
    if across.norm() < 1e-4 * along.norm():
        across = off_the_line(torch.randn_like(along))
    axes = torch.stack([along, across * along.norm() / across.norm()])
    trace = (
        torch.stack([axes @ (path.point(at) - origin) for at in places]).cpu() / along.square().sum().item()
    )
    bounds = zip(trace.amin(dim=0).tolist(), trace.amax(dim=0).tolist(), strict=True)
    xs, ys = (torch.linspace(low - 0.2, high + 0.2, side).tolist() for low, high in bounds)

    def loss(x: float, y: float) -> float:
        # Beyond the ends, an extrapolated variance could be negative.
        endpoints.load_point(origin + axes.new_tensor([x, y]) @ axes, min(max(x, 0), 1))
        return _measure(batches)["all", "loss"]

    return Plane(xs, ys, [[loss(x, y) for x in xs] for y in ys], trace.tolist())
