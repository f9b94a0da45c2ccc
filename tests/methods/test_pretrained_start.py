"""A pretrained model is recognised, and is protected from its first task on."""

import copy

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from avalanche_subspace import Consolidation, ConsolidationPlugin, GaussianHead
from avalanche_subspace.core.pretrained import fresh_head, is_pretrained
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.datasets import SplitDigits
from avalanche_subspace.models import ConvNet
from tests.helpers import seed_everything, strategy_for
from tests.plain import flat, train

X, Y = (torch.tensor(array) for array in load_digits(return_X_y=True))
X = (X / 16).float()


def batches(classes):
    rows = torch.isin(Y, torch.tensor(classes))
    return list(zip(X[rows].split(32), Y[rows].split(32), strict=True))


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


@pytest.fixture
def pretrained():
    model = mlp()
    train(model, torch.optim.Adam(model.parameters(), lr=3e-3), batches(range(10)))
    model[4] = nn.Linear(64, 10)
    return model


@pytest.mark.parametrize("init", [None, nn.init.orthogonal_, nn.init.xavier_normal_, nn.init.zeros_])
@pytest.mark.parametrize("make", [mlp, ConvNet, lambda: nn.LSTM(3, 4), lambda: nn.Linear(2, 2)])
def test_no_initialisation_counts_as_pretrained(make, init):
    for _ in range(10):
        model = make()
        for matrix in (p for p in model.parameters() if init and p.ndim > 1):
            matrix.data = init(torch.empty(matrix.shape))
        assert not is_pretrained(Weights(model))


def test_a_trained_backbone_is_told_from_its_new_head(pretrained):
    assert is_pretrained(Weights(pretrained)) and fresh_head(Weights(pretrained)) == ["4"]


def feature_change(model, start):
    return (model[:4](X) - start[:4](X)).norm().item()


def test_the_plugin_protects_the_first_experience_unless_it_is_overruled(pretrained):
    models = []
    for plugins in ([], [ConsolidationPlugin(pretrained=False)], [ConsolidationPlugin()]):
        seed_everything()
        models.append(model := copy.deepcopy(pretrained))
        strategy = strategy_for(nn.Sequential(nn.Flatten(), model), plugins, train_epochs=3)
        strategy.train(SplitDigits(2, seed=0).train_stream[0])
    plain, overruled, protected = models
    assert torch.equal(flat(plain), flat(overruled))
    assert feature_change(protected, pretrained) < 0.5 * feature_change(plain, pretrained)
    assert not torch.equal(protected[4].weight, pretrained[4].weight)


def test_a_plain_loop_merges_the_first_task_with_the_pretrained_model(pretrained):
    method = Consolidation(model := copy.deepcopy(pretrained))
    method.attach(optimizer := torch.optim.Adam(model.parameters(), lr=3e-3))
    GaussianHead(model).loss(model(X), Y)
    model[:4].requires_grad_(False)  # As usual, the new head is trained alone at first.
    train(model, optimizer, batches([0, 1, 2]), epochs=1)
    model.requires_grad_(True)
    train(model, optimizer, batches([0, 1, 2]))
    trained = feature_change(model, pretrained)
    method.consolidate(batches([0, 1, 2]))
    assert method.tasks == 2 and feature_change(model, pretrained) < 0.5 * trained


@pytest.mark.parametrize("rollback", [True, False])
def test_training_that_gains_nothing_leaves_the_head_of_a_frozen_backbone(pretrained, rollback):
    frozen = GaussianHead(copy.deepcopy(pretrained))
    head = GaussianHead(pretrained, rollback=rollback)
    for each in (frozen, head):
        each.update(batches([0, 1, 2]))
    train(pretrained, torch.optim.Adam(pretrained.parameters(), lr=0.01), batches([4, 6]))
    for each in (frozen, head):
        each.update(batches([4, 6]))
    assert torch.equal(pretrained.eval()(X), frozen.weights.model.eval()(X)) == rollback
