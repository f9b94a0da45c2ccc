import copy
import io

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from torch import nn

from avalanche_subspace import GaussianHead
from avalanche_subspace.heads import random_features
from avalanche_subspace.heads.mixing import _RANDOM_WEIGHT, MixtureLosses
from avalanche_subspace.heads.random_features import RandomFeatures

CLASSES, SIZE = 6, 24


@pytest.fixture(autouse=True)
def shared_covariance_only(monkeypatch):
    """A class's own covariance would capture these few clusters too."""
    monkeypatch.setattr("avalanche_subspace.heads.choosing.SHARES", (0.0,) * 5)


def clusters(count, modes):
    """Classes that are mixtures of ``modes`` Gaussians."""
    centres = torch.randn(CLASSES, modes, SIZE, generator=torch.Generator().manual_seed(1))
    y = torch.arange(count) % CLASSES
    spread = 0.9 if modes > 1 else 3.0
    return centres[y, torch.randint(modes, (count,))] + spread * torch.randn(count, SIZE), y


def network():
    backbone = nn.Linear(SIZE, SIZE)
    nn.init.orthogonal_(backbone.weight)
    return nn.Sequential(backbone, nn.Linear(SIZE, CLASSES))


def learn(head, x, y, tasks=(0, 1)):
    for task in tasks:
        rows = y // 3 == task
        head.update(list(zip(x[rows].split(500), y[rows].split(500), strict=True)))
    return head


def test_it_is_scikit_learns_ridge_regression_on_the_random_features(monkeypatch):
    monkeypatch.setattr(random_features, "_CHUNK_SIZE", 100)
    monkeypatch.setattr(random_features, "_SHRINKAGE_FOR_FEW_SAMPLES", 0)
    x, y = clusters(900, modes=3)
    classifier = RandomFeatures()
    for rows in y.argsort(descending=True).split(70):
        classifier.add(x[rows], 7 * y[rows])
    assert classifier.fit() and classifier.class_ids.tolist() == [0, 7, 14, 21, 28, 35]
    expanded = (F.normalize(x - classifier.centre) @ classifier.projection).relu().double()
    variance_within_classes = torch.stack([expanded[y == c].var(dim=0, correction=0) for c in y.unique()])
    penalty = len(y) * random_features._SHRINKAGE * variance_within_classes.mean().item()
    predicted = Ridge(alpha=penalty).fit(expanded, F.one_hot(y)).predict(expanded)
    scores = torch.tensor(predicted).float() - 1 / CLASSES
    expected = scores / scores.amax(dim=1, keepdim=True).sqrt()
    torch.testing.assert_close(classifier(x), expected, atol=1e-3, rtol=0)


def test_a_rare_class_is_predicted_about_as_often_as_a_frequent_one():
    x, y = clusters(6000, modes=2)
    is_kept = (y != 0) | (torch.arange(len(y)) < 1200)
    classifier = RandomFeatures()
    classifier.add(x[is_kept], y[is_kept])
    assert classifier.fit()
    shares = classifier(clusters(6000, modes=2)[0]).argmax(dim=1).bincount() / 6000
    assert shares[0] == pytest.approx(1 / CLASSES, abs=0.01)


def test_they_help_with_classes_that_are_not_gaussian_and_are_dropped_with_those_that_are():
    head = learn(GaussianHead(model := network()), *clusters(3000, modes=4))
    x, y = clusters(3000, modes=4)
    mixed, alone = model.eval()(x), head.gaussians.own_logits(model[0](x))
    assert (mixed.argmax(dim=1) == y).sum() > (alone.argmax(dim=1) == y).sum() + 30
    assert learn(GaussianHead(network()), *clusters(3000, modes=1)).gaussians.random_features is None


def validated(seed, random_logits):
    """The losses on 2,000 samples, where the logits of both classifiers are their class's mean plus noise."""
    torch.manual_seed(seed)
    targets = torch.randint(10, (2000,))
    signal, noise, other_noise = 3.0 * F.one_hot(targets), torch.randn(2000, 10), torch.randn(2000, 10)
    own = 3 * (signal + noise)
    return MixtureLosses().with_task(own, random_logits(signal, other_noise) / _RANDOM_WEIGHT, targets)


def test_a_loss_that_may_be_chance_leaves_them_unused_but_does_not_drop_them():
    # The signal makes up for the noise, so the sum is exactly as accurate as the Gaussians alone.
    even = [validated(seed, lambda signal, noise: (10**0.5 - 3) * signal + noise) for seed in range(20)]
    unlucky = [losses for losses in even if losses.mixed > losses.alone]
    assert len(unlucky) >= 5
    assert all(losses.best_factors() == (1.0, 0.0) for losses in unlucky)
    gains = torch.tensor([losses.alone - losses.mixed for losses in even])
    assert even[0].variance ** 0.5 == pytest.approx(gains.std().item(), rel=0.35)


@pytest.mark.parametrize("noise_scale", [0, 3])
def test_they_are_dropped_if_they_change_nothing_or_clearly_harm(noise_scale):
    assert validated(0, lambda signal, noise: noise_scale * noise).best_factors() is None


@pytest.mark.parametrize("settings", [{"rollback": False}, {"carry": False}])
def test_they_are_dropped_once_the_features_drift(settings):
    x, y = clusters(3000, modes=4)
    head = learn(GaussianHead(model := network(), **settings), x, y, [0])
    assert head.gaussians.random_features is not None
    model[0].weight.data += 0.05 * torch.randn(SIZE, SIZE)
    assert learn(head, x, y, [1]).gaussians.random_features is None
    assert not any("random_features" in name for name in model.state_dict())


def test_a_rollback_gives_the_frozen_result_with_them():
    x, y = clusters(3000, modes=4)
    frozen = copy.deepcopy(model := network())
    learn(GaussianHead(frozen), x, y)
    head = learn(GaussianHead(model), x, y, [0])
    model[0].weight.data += 0.01 * torch.randn(SIZE, SIZE)
    assert learn(head, x, y, [1]).gaussians.random_features is not None
    torch.testing.assert_close(model.eval()(x), frozen.eval()(x))


def test_they_go_on_after_a_reload_and_are_exported():
    x, y = clusters(3000, modes=4)
    head = learn(GaussianHead(model := network()), x, y, [0])
    torch.save([model.state_dict(), head.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    reloaded = GaussianHead(other := network())
    other.load_state_dict(weights)
    reloaded.load_state_dict(state)
    for each in (head, reloaded):
        assert learn(each, x, y, [1]).gaussians.random_features.mixture[1] > 0
    assert torch.equal(model.eval()(x), other.eval()(x))
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))


def test_they_give_way_to_many_classes(monkeypatch):
    monkeypatch.setattr("avalanche_subspace.heads.choosing.MAX_CLASSES", 4)
    x, y = clusters(3000, modes=4)
    head = learn(GaussianHead(network()), x, y, [0])
    assert head.gaussians.random_features is not None
    assert learn(head, x, y, [1]).gaussians.random_features is None
