import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import Ridge
from torch import nn

from avalanche_subspace import Consolidation, GaussianHead
from avalanche_subspace.heads.drift import Drift
from avalanche_subspace.heads.moments import Classes


def ridge_with_prior(x, change, old):
    """The prior is the old classes' samples with no change, at a tenth of the task's weight."""
    alpha = 0.01 * (1 + x.shape[1] / len(x)) * x.var(axis=0).mean()
    weights = np.r_[np.full(len(x), 1 / len(x)), np.full(len(old), 0.1 / len(old))]
    return Ridge(alpha).fit(np.r_[x, old], np.r_[change, 0 * old], sample_weight=weights)


def test_it_coincides_with_scikit_learns_ridge_regression():
    labels = torch.arange(120) % 2
    old, x = (torch.randn(120, 4) + 2 * torch.randn(2, 4)[labels] for _ in range(2))
    change = 0.5 * (x @ torch.randn(4, 4)).tanh()
    classes, drift = Classes(), Drift()
    classes.add(old, labels)
    for rows in torch.arange(120).split(50):
        drift.add(x[rows], (x + change)[rows], labels[rows])
    drift.compensate(classes)

    old, x, change, labels = old.double().numpy(), x.double().numpy(), change.double().numpy(), labels.numpy()
    moved = old + ridge_with_prior(x, change, old).predict(old)
    covariance = np.zeros((4, 4))
    for label in (0, 1):
        own = labels == label
        np.testing.assert_allclose(classes.each[label].mean, moved[own].mean(axis=0), atol=1e-4)
        residual = change[own] - ridge_with_prior(x[~own], change[~own], old).predict(x[own])
        covariance += (np.cov(moved[own].T, bias=True) + residual.T @ residual / len(residual)) / 2
    np.testing.assert_allclose(classes.scatter / 120, covariance, atol=1e-4)


def test_old_classes_survive_adam_on_two_classes_at_a_time():
    x, y = (torch.tensor(array) for array in load_digits(return_X_y=True))
    x = (x / 16).float()
    train, test = torch.randperm(len(y)).split(1280)
    model = nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    head, consolidation = GaussianHead(model), Consolidation(model)
    consolidation.attach(optimizer)
    for task in range(5):
        batches = [(x[rows], y[rows]) for rows in train[y[train] // 2 == task].split(32)]
        for inputs, labels in batches * 5:
            optimizer.zero_grad()
            head.loss(model.train()(inputs), labels).backward()
            optimizer.step()
        consolidation.consolidate(batches)
        head.update(batches)
    is_right = (model.eval()(x[test]).argmax(dim=1) == y[test]).float()
    assert min(is_right[y[test] // 2 == task].mean() for task in range(5)) > 0.7


def test_the_drift_of_a_layer_that_was_frozen_until_now_is_compensated():
    model, y = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 4)), torch.arange(200) % 2
    x, head = torch.randn(200, 3), GaussianHead(model)
    head.update([(x, y)])
    means = head.gaussians.means.clone()
    model.requires_grad_(True)
    head.loss(model(x), y + 2)
    model[0].bias.data += 1
    head.update([(x, y + 2)], exemplars=[(x, y)])
    torch.testing.assert_close(head.gaussians.means[:2], means + 1)
