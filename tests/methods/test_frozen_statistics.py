import copy

import pytest
import torch
import torch.nn.functional as F
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from sklearn.datasets import load_digits
from torch import nn
from torch.optim.swa_utils import update_bn

from avalanche_subspace import Consolidation, ConsolidationPlugin
from avalanche_subspace.core.frozen_statistics import freeze_statistics, unfreeze_statistics
from avalanche_subspace.datasets import SplitDigits


def frozen_norm(kind=nn.BatchNorm1d):
    norm = kind(3)
    norm.running_mean.normal_()
    norm.running_var.copy_(torch.tensor([0.1, 1.0, 10.0]))
    nn.init.normal_(norm.weight)
    freeze_statistics(norm)
    return norm


def input_gradient(layer, x, upstream):
    return torch.autograd.grad(layer(x), x, upstream)[0]


@pytest.mark.parametrize(("kind", "shape"), [(nn.BatchNorm1d, (16, 3)), (nn.BatchNorm2d, (4, 3, 2, 2))])
def test_the_value_is_that_of_evaluation_and_the_gradient_that_of_training(kind, shape):
    norm, x, upstream = frozen_norm(kind), torch.randn(shape, requires_grad=True), torch.randn(shape)
    plain, state = copy.deepcopy(norm), copy.deepcopy(norm.state_dict())
    assert torch.equal(norm(x), plain.eval()(x))

    ratio = (state["running_var"] / x.transpose(0, 1).flatten(1).var(dim=1)).sqrt()
    # The scale is relative to the stored deviation, so a batch of smaller variance gets a smaller gradient.
    scale = (1 / ratio).clamp(max=1).view(-1, *[1] * (x.ndim - 2))
    expected = scale * input_gradient(plain.train(), x, upstream)
    torch.testing.assert_close(input_gradient(norm, x, upstream), expected, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(norm.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(("training", "rows"), [(False, 8), (True, 1)])
def test_without_batch_statistics_the_gradient_is_the_true_one(training, rows):
    norm, x = frozen_norm().train(training), torch.randn(rows, 3, requires_grad=True)
    expected = input_gradient(copy.deepcopy(norm).eval(), x, x)
    assert torch.equal(input_gradient(norm, x, x), expected)


def test_a_reset_is_refused_until_the_layer_is_unfrozen():
    norm, batches = frozen_norm(), [torch.randn(8, 3)]
    variance = norm.running_var.clone()
    with pytest.raises(ValueError, match="update_bn"):
        update_bn(batches, norm)
    assert torch.equal(norm.running_var, variance)
    unfreeze_statistics(norm, training=True)
    update_bn(batches, norm)
    torch.testing.assert_close(norm.running_var, batches[0].var(dim=0))


def normalised_mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 100), nn.BatchNorm1d(100), nn.ReLU(), nn.Linear(100, 10))


def test_the_rate_of_plain_training_learns_and_keeps_every_task():
    x, y = (torch.tensor(array) for array in load_digits(return_X_y=True))
    tasks = [(x / 16).float()[:, torch.randperm(64)] for _ in range(3)]
    model = normalised_mlp()
    optimizer, consolidation = torch.optim.SGD(model.parameters(), lr=0.3), Consolidation(model)
    consolidation.attach(optimizer)
    for images in tasks:
        batches = list(zip(images[:1280].split(32), y[:1280].split(32), strict=True))
        for inputs, labels in batches * 3:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        consolidation.consolidate(batches)
    for images in tasks:
        assert (model.eval()(images[1280:]).argmax(dim=1) == y[1280:]).float().mean() > 0.8


def test_the_plugin_keeps_the_statistics_and_leaves_the_layer_as_it_was():
    model, stream = normalised_mlp(), SplitDigits(2).train_stream
    strategy = Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        train_mb_size=16,
        plugins=[ConsolidationPlugin(samples=64)],
        evaluator=EvaluationPlugin(loggers=[]),
    )
    strategy.train(stream[0])
    mean = model[2].running_mean.clone()
    strategy.train(stream[1])
    assert torch.equal(model[2].running_mean, mean)
    assert vars(model[2]).keys() == vars(nn.BatchNorm1d(100)).keys()
