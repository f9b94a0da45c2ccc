"""Random small models, losses and batch sizes, against the dense Hessian and dense factors."""

import random

import pytest
import torch
import torch.nn.functional as F
from avalanche.benchmarks import nc_benchmark
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from avalanche_subspace import HessianSpectrumPlugin, Protection, hessian_spectrum
from tests.helpers import dense_hessian, strategy_for, top_pairs


class Lambda(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def edits_a_view(x, layer):
    y = layer(x)
    y[:, :2].mul_(2)
    return y


BLOCKS = [
    nn.ReLU,
    nn.GELU,
    nn.Dropout,
    lambda: nn.LayerNorm(4),
    lambda: nn.BatchNorm1d(4),
    lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    lambda: Lambda(edits_a_view, nn.Linear(4, 4)),
    lambda: Lambda(lambda x, layer: F.linear(layer(x).tanh(), layer.weight.T), nn.Linear(4, 4)),
    lambda: Lambda(
        lambda x, conv: F.max_pool1d(conv(x[:, None]), 2).flatten(1), nn.Conv1d(1, 2, 3, padding=1)
    ),
    lambda: Lambda(lambda x: x.masked_fill(torch.arange(4) == 0, -torch.inf).relu()),
]
CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0]).double()
# Each loss, and whether it is a sum.
LOSSES = [
    (nn.CrossEntropyLoss(), False),
    (nn.CrossEntropyLoss(CLASS_WEIGHTS), False),
    (nn.CrossEntropyLoss(ignore_index=0, label_smoothing=0.1), False),
    (nn.CrossEntropyLoss(reduction="sum"), True),
    (lambda logits, y: F.cross_entropy(logits, y, CLASS_WEIGHTS), False),
    (lambda logits, y: F.mse_loss(logits, F.one_hot(y, 3).double()), False),
]


def plain_twin(model):
    """torch's fused weight_norm has a wrong second derivative, so the dense answer may not use it."""
    for module in model.modules():
        if type(module).__name__ == "_WeightNorm":
            module.forward = lambda g, v: v * g / v.norm(dim=1, keepdim=True)
    return model


@pytest.mark.parametrize("seed", range(24))
def test_the_spectrum_is_that_of_the_dense_hessian(seed):
    torch.manual_seed(seed)
    choose = random.Random(seed)
    blocks = [BLOCKS[seed % len(BLOCKS)](), choose.choice(BLOCKS)()]
    model = nn.Sequential(nn.Linear(3, 4), *blocks, nn.Tanh(), nn.Linear(4, 3)).double()
    criterion, is_sum = LOSSES[seed % len(LOSSES)]
    x, y = torch.randn(45, 3).double(), torch.arange(45) // 15
    data = TensorDataset(x, y)
    data.targets = y.tolist()
    plugin = HessianSpectrumPlugin(k=2, every=10**6, tolerance=1e-6)
    # A collate function of the user's own keeps every batch at the training's size.
    strategy = strategy_for(
        model, [plugin], lr=0, criterion=criterion, train_mb_size=choose.choice([9, 15, 45])
    )
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm1d)):
        norm.momentum = 0
    collate = {"collate_fn": lambda items: torch.utils.data.default_collate(items)} if seed % 5 else {}
    strategy.train(nc_benchmark(data, data, 1, task_labels=False).train_stream, **collate)
    expected, _ = top_pairs(dense_hessian(plain_twin(model).eval(), x, y, criterion=criterion), 2)
    torch.testing.assert_close(plugin.basis.values, expected / (45 if is_sum else 1), rtol=1e-4, atol=0)


@pytest.mark.parametrize("seed", range(6))
def test_the_factors_are_the_dense_second_moments(seed):
    """With one output the Rademacher vectors drop out, so the comparison is exact."""
    torch.manual_seed(seed)
    choose = random.Random(seed)
    geometry = {
        "stride": choose.choice([1, 2]),
        "padding": choose.choice([0, 1]),
        "dilation": choose.choice([1, 2]),
    }
    conv, x = nn.Conv2d(2, 3, 2, **geometry).double(), torch.randn(20, 2, 5, 5).double()
    head = nn.Sequential(nn.Tanh(), nn.Flatten(), nn.Linear(conv(x)[0].numel(), 1)).double()
    (guard := Protection(nn.Sequential(conv, head))).remember(x.split(choose.randint(1, 20)))
    patches = F.unfold(x, 2, **geometry).mT.flatten(0, 1)
    patches = F.pad(patches, (1, 0), value=patches.square().mean().sqrt().item())
    [slopes] = torch.autograd.grad(head(y := conv(x)).sum(), y)
    for side, rows in (("inputs", patches), ("outputs", slopes.movedim(1, -1).flatten(0, 2))):
        moment = rows.T @ rows
        torch.testing.assert_close(
            guard.state_dict()["kept"]["layers"]["0"][side][0], moment / moment.diag().mean()
        )


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_measurement(reentrant):
    block, x, y = (
        nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4)),
        torch.randn(30, 4),
        torch.arange(30) % 4,
    )
    plain = Lambda(lambda x, inner: inner(x), block)
    saving = Lambda(lambda x, inner: checkpoint(inner, x.requires_grad_(), use_reentrant=reentrant), block)
    found = []
    for model in (plain, saving):
        (guard := Protection(model)).remember([x])
        found.append((guard.state_dict()["kept"]["diagonal"], hessian_spectrum(model, [(x, y)], k=2).values))
    torch.testing.assert_close(*found)


def test_layers_without_a_second_derivative_give_their_twins_spectrum():
    tokens, y = torch.randint(9, (20, 3)), torch.arange(20) % 4
    bag, table = nn.EmbeddingBag(9, 4, sparse=True).double(), nn.Embedding(9, 4).double()
    table.weight.data.copy_(bag.weight)
    twin = Lambda(lambda x, table: F.relu6(table(x).mean(dim=1) + 3) / 6, table)
    found = hessian_spectrum(nn.Sequential(bag, nn.Hardsigmoid()), [(tokens, y)], k=2, tolerance=1e-6)
    torch.testing.assert_close(found.values, top_pairs(dense_hessian(twin, tokens, y), 2)[0])


def test_a_weight_that_is_used_twice_gets_a_diagonal():
    (guard := Protection(nn.Sequential(BLOCKS[7](), nn.Linear(4, 2)))).remember([torch.randn(9, 4)])
    assert (guard.treatment["0.layers.0.weight"], guard.treatment["1.weight"]) == ("diagonal", "kronecker")
