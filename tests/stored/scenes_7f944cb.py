"""The programs that wrote ``format_1/7f944cb``, and that go on from it. They must stay as they are."""

import torch
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

import avalanche_subspace as ours
from tests.experiments import tiny_images
from tests.plain import two_tasks

FIRST, SECOND = two_tasks()


def model():
    return nn.Sequential(nn.Linear(6, 2), nn.BatchNorm1d(2), nn.Linear(2, 12), nn.Tanh(), nn.Linear(12, 3))


def wide_model():
    """Wide enough for low-rank factors."""
    return nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 1030), nn.Tanh(), nn.Linear(1030, 1), nn.Linear(1, 3))


def train(network, consolidation, loss, batches):
    optimizer = torch.optim.SGD(network.parameters(), lr=0.05)
    with consolidation.attach(optimizer):
        for x, y in batches:
            optimizer.zero_grad()
            loss(network.train()(x), y).backward()
            optimizer.step()


def finish_second_task(network, consolidation, head):
    """The state was stored after one epoch of it."""
    train(network, consolidation, head.loss if head else nn.functional.cross_entropy, SECOND)
    consolidation.consolidate(SECOND)
    if head:
        head.update(SECOND)
    return dict(network.named_parameters()) | {"predictions": network.eval()(FIRST[0][0]).softmax(dim=1)}


def strategy():
    """For Avalanche's own checkpoints."""
    torch.manual_seed(0)
    network = tiny_images.network()
    return Naive(
        model=network,
        optimizer=torch.optim.SGD(network.parameters(), lr=0.05),
        criterion=nn.CrossEntropyLoss(),
        plugins=[ours.ConsolidationPlugin(), ours.GaussianHeadPlugin(), ours.ForgettingPlugin(samples=8)],
        train_mb_size=8,
        evaluator=EvaluationPlugin(),
    )
