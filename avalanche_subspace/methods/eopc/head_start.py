"""Initialising the head's rows for the new classes at the start of the path."""

from collections.abc import Mapping

from torch import Tensor

from avalanche_subspace.core.endpoints import Endpoints
from avalanche_subspace.paths.settings import HeadStart


def with_new_rows(
    previous: Mapping[str, Tensor],
    endpoints: Endpoints,
    rows: Mapping[str, Tensor],
    rule: HeadStart,
    scale: float,
) -> dict[str, Tensor]:
    """The ``previous`` model's tensors, with the new classes' rows initialised by ``rule``.

    ``rows`` holds a mask of those rows for each parameter. ``PathSettings.head_start`` describes the rules.
    """
    start = dict(previous)
    if rule == "previous":
        return start
    for name, mask in rows.items():
        start[name] = previous[name].clone()
        trained = endpoints.end[name][mask]
        if rule == "trained":
            start[name][mask] = trained
        elif trained.ndim > 1:
            start[name][mask] = _random_like(trained, rule, scale)
        elif name.endswith("bias"):  # Any other vector, such as a gain or a task token, stays as it was.
            start[name][mask] = 0
    return start


def _random_like(rows: Tensor, rule: HeadStart, scale: float) -> Tensor:
    if rule == "uniform":
        return rows.clone().uniform_(-scale, scale)
    fan_out = len(rows)
    fan_in = rows[0].numel()
    variance = {"kaiming": 1 / fan_out, "xavier": 2 / (fan_out + fan_in), "normal": scale**2}
    return rows.clone().normal_(0, variance[rule] ** 0.5)
