"""Sampling weights from a cylinder around a path, and averaging them (Wen et al., 2023)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_subspace.paths.base import Path


def cylinder_point(path: Path, position: float, radius: float, *, inside: bool = False) -> Tensor:
    """The path's point plus noise in a random direction that is orthogonal to the tangent.

    The norm of the noise is ``radius``, or is drawn from U(0, radius) if ``inside`` is set.
    """
    point = path.point(position)
    if radius == 0:
        return point
    direction = F.normalize(path.tangent(position), dim=0)
    noise = torch.randn_like(point)
    noise -= direction * (noise @ direction)
    norm = radius * torch.rand(()).item() if inside else radius
    return point + norm * F.normalize(noise, dim=0)


def positions_between(low: float, high: float, count: int, *, sampled: bool) -> list[float]:
    """``count`` values of λ: drawn uniformly, or evenly spaced with both bounds included."""
    if sampled:
        return torch.empty(count, dtype=torch.float64).uniform_(low, high).tolist()
    if count == 1:
        return [(low + high) / 2]
    return torch.linspace(low, high, count, dtype=torch.float64).tolist()


def ensemble(path: Path, positions: list[float], radius: float) -> Tensor:
    """Average one random point inside the cylinder for each position, which gives one set of weights."""
    total = cylinder_point(path, positions[0], radius, inside=True)
    for position in positions[1:]:
        total += cylinder_point(path, position, radius, inside=True)
    return total / len(positions)
