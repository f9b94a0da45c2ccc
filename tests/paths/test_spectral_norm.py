import pytest
import torch
from torch import nn

from avalanche_subspace.core.endpoints import Endpoints, snapshot
from avalanche_subspace.core.weights import Weights


@pytest.mark.parametrize("normalised", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_a_layer_between_two_models_has_a_norm_of_one(normalised):
    start, end = (normalised(nn.Linear(8, 8, bias=False)).eval() for _ in range(2))
    endpoints = Endpoints(Weights(end), start=snapshot(Weights(start)))
    endpoints.load_on_line(0.5)
    assert torch.linalg.matrix_norm(end(torch.eye(8)), 2).item() == pytest.approx(1, abs=0.02)
