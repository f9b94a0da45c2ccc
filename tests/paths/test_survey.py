import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from avalanche_subspace.paths import landscape
from tests.helpers import SIZE, blobs, network, random_state, weights


def test_curves_and_plane_are_those_of_interpolated_models():
    start, end, data = network().double(), network().double(), blobs(dtype=torch.float64)
    before = random_state(), weights(start).tolist(), weights(end).tolist()
    loader = DataLoader(data, 50, shuffle=True)
    found = landscape(start, end, loader, old_classes=[0, 1], lr=0.1, points=3, plane_points=3)
    assert before == (random_state(), weights(start).tolist(), weights(end).tolist())

    middle, (x, y) = copy.deepcopy(start), data.tensors
    nn.utils.vector_to_parameters((weights(start) + weights(end)) / 2, middle.parameters())
    for group, rows in (("old", y < 2), ("new", y >= 2), ("all", y >= 0)):
        losses = [F.cross_entropy(model(x[rows]), y[rows]).item() for model in (start, middle, end)]
        assert found.curves["line", group, "loss"] == pytest.approx(losses)
        assert found.curves["path", group, "loss"][::2] == pytest.approx(losses[::2])
    assert found.curves["line", "all", "accuracy"][1] == pytest.approx((middle(x).argmax(1) == y).sum() / 120)
    assert found.curves["path", "old", "loss"][1] < found.curves["line", "old", "loss"][1]
    assert [*found.plane.trace[0], *found.plane.trace[-1]] == pytest.approx([0, 0, 1, 0], abs=1e-6)
    assert len(found.curves_figure().axes[0].lines) == 6

    straight = landscape(start, end, loader, family="line", points=3, plane_points=3)
    assert straight.plane.losses[1][1] == pytest.approx(losses[1], rel=1e-5)
    assert straight.plane_figure().axes


def test_models_without_a_path_are_refused():
    model, batches = nn.Linear(SIZE, 6), [blobs().tensors]
    with pytest.raises(ValueError, match="differ in weight"):
        landscape(nn.Linear(3, 6), model, batches)
    with pytest.raises(ValueError, match="same weights"):
        landscape(model, model, batches)
