import pytest
import torch
from torch import nn

from avalanche_subspace.core.endpoints import Endpoints, snapshot
from avalanche_subspace.core.tensors import flatten
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.methods.eopc.connect import _distance_from_end
from avalanche_subspace.paths.line import Line


def test_the_line_agrees_with_lerp_and_leaves_its_endpoints_alone():
    earlier, model = (nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)) for _ in range(2))
    start, end = flatten(earlier.parameters()), flatten(model.parameters())
    endpoints = Endpoints(Weights(model), start=snapshot(Weights(earlier)))
    line = Line(endpoints)
    for position in (0.2, 0.85):
        endpoints.load_on_line(position)
        torch.testing.assert_close(flatten(model.parameters()), start.lerp(end, position))
        torch.testing.assert_close(line.point(position), start.lerp(end, position))
        torch.testing.assert_close(line.tangent(position), end - start)
        assert _distance_from_end(endpoints, endpoints.parameters) == pytest.approx(
            (1 - position) * torch.dist(start, end).item(), rel=1e-5
        )
    assert torch.equal(line.point(0), start)
    assert torch.equal(line.point(1), end)
