"""Points in a cylinder around a path, and their average."""

import torch
from torch import Tensor

from avalanche_subspace.paths.base import Path


def cylinder_point(path: Path, at: float, radius: float, *, inside: bool = False) -> Tensor:
    """The path's point plus noise orthogonal to it, of norm ``radius`` or, inside, uniformly less."""
    point = path.point(at)
    if radius == 0:
        return point
    direction = torch.nn.functional.normalize(path.tangent(at), dim=0)
    noise = torch.randn_like(point)
    noise -= direction * (noise @ direction)
    norm = radius * (torch.rand(()).item() if inside else 1)
    return point + norm * torch.nn.functional.normalize(noise, dim=0)


def positions(low: float, high: float, count: int, *, sampled: bool) -> list[float]:
    """``count`` values of λ: drawn uniformly, or evenly spaced with both ends included."""
    if sampled:
        return torch.empty(count, dtype=torch.float64).uniform_(low, high).tolist()
    if count == 1:
        return [(low + high) / 2]
    return torch.linspace(low, high, count, dtype=torch.float64).tolist()


def ensemble(path: Path, places: list[float], radius: float) -> Tensor:
    """The mean of one point inside the cylinder at each place: one set of weights."""
    total = cylinder_point(path, places[0], radius, inside=True)
    for at in places[1:]:
        total += cylinder_point(path, at, radius, inside=True)
    return total / len(places)
