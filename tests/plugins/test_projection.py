import gc
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from avalanche.models import MultiTaskModule
from avalanche.training import (
    AGEM,
    DER,
    ER_ACE,
    EWC,
    Cumulative,
    ICaRL,
    LwF,
    Naive,
    Replay,
    SynapticIntelligence,
)
from torch import nn

from avalanche_subspace import HessianSpectrumPlugin, SubspaceProjectionPlugin
from avalanche_subspace.core import memory
from avalanche_subspace.curvature import Lanczos, Subspace, Tracker
from avalanche_subspace.models import MultiHeadMLP
from tests.helpers import (
    SIZE,
    Hooks,
    all_samples,
    assert_orthonormal,
    dense_hessian,
    network,
    overlap,
    split_blobs,
    strategy_for,
    top_pairs,
    weights,
)


class Steps(Hooks):
    """For each projected step, the share of the weight change's norm that lies along the basis."""

    def __init__(self, plugin):
        self.shares = []

        def before(strategy):
            self.start = {name: p.detach().clone() for name, p in strategy.model.named_parameters()}

        def after(strategy):
            if plugin.basis is not None:
                start = torch.cat([self.start[name].flatten() for name in plugin.basis.names])
                change = weights(strategy.model, plugin.basis.names) - start
                self.shares.append(((plugin.basis.vectors @ change).norm() / change.norm()).item())

        super().__init__(before_training_iteration=before, after_training_iteration=after)


OPTIMIZERS = {
    "momentum and decay": partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.05),
    "adam": partial(torch.optim.Adam, lr=0.01),
    "adamw": partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("subspace", "share"), [("bulk", 0), ("dominant", 1)])
@pytest.mark.parametrize("solver", ["track", "lanczos"])
def test_the_weight_change_is_constrained(optimizer, subspace, share, solver, device):
    model, plugin = network().double(), SubspaceProjectionPlugin(subspace, k=3, solver=solver)
    steps = Steps(plugin)
    strategy = strategy_for(
        model, [plugin, steps], optimizer=OPTIMIZERS[optimizer](model.parameters()), device=device
    )
    strategy.train(split_blobs(dtype=torch.float64).train_stream)
    assert steps.shares == pytest.approx([share] * 8, abs=1e-9)
    assert plugin.basis.vectors.dtype == torch.float64


def test_the_first_experience_is_left_alone():
    results = []
    for plugins in ([], [plugin := SubspaceProjectionPlugin("dominant", k=2)]):
        torch.manual_seed(1)
        strategy = strategy_for(network(), plugins)
        strategy.train(split_blobs().train_stream[0])
        results.append(weights(strategy.model))
    assert torch.equal(*results)
    assert plugin.basis is None


def test_a_step_is_the_gradient_projected_with_the_dense_eigenvectors():
    model, stream = network().double(), split_blobs(dtype=torch.float64).train_stream
    strategy = strategy_for(
        model, [SubspaceProjectionPlugin("bulk", k=3, solver=Lanczos(tolerance=1e-9))], train_mb_size=40
    )
    strategy.train(stream[0])
    x, y = all_samples(stream[1].dataset)
    _, vectors = top_pairs(dense_hessian(model, x, y), 3)
    gradient = torch.cat(
        [g.flatten() for g in torch.autograd.grad(F.cross_entropy(model(x), y), model.parameters())]
    )
    expected = weights(model) - 0.1 * (gradient - vectors.T @ (vectors @ gradient))
    strategy.train(stream[1])
    torch.testing.assert_close(weights(model), expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Replay, {}),
        (DER, {}),
        (ER_ACE, {}),
        (ICaRL, {"eval_every": 1}),
        (Cumulative, {}),
        (EWC, {"ewc_lambda": 1}),
        (SynapticIntelligence, {"si_lambda": 1}),
        (LwF, {"alpha": 1, "temperature": 2}),
        (AGEM, {"patterns_per_exp": 10, "sample_size": 10}),
    ],
)
def test_every_strategy_is_projected(kind, options):
    plugin = SubspaceProjectionPlugin("bulk", k=2)
    steps = Steps(plugin)
    strategy = strategy_for(network(), [plugin, steps, HessianSpectrumPlugin(k=2)], kind, **options)
    strategy.train(split_blobs().train_stream)
    assert len(steps.shares) >= 8
    assert max(steps.shares) < 1e-3


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.TransformerEncoderLayer(2, 2, 4, batch_first=True), nn.Linear(SIZE, 6)

    def forward(self, x):
        return self.head(self.layer(x.view(-1, 3, 2)).flatten(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.LSTM(2, 4, num_layers=2, dropout=0.3, batch_first=True), nn.Linear(4, 6)

    def forward(self, x):
        return self.head(self.layer(x.view(-1, 3, 2))[0][:, -1])


@pytest.mark.parametrize("kind", [Attention, Recurrent])
@pytest.mark.parametrize("solver", ["track", "lanczos"])
def test_layers_with_fused_kernels_work(kind, solver, device):
    plugin = SubspaceProjectionPlugin("bulk", k=2, solver=solver)
    steps = Steps(plugin)
    strategy = strategy_for(kind(), [plugin, steps], device=device)
    strategy.train(split_blobs(2).train_stream)
    assert max(steps.shares) < 1e-3
    assert len(plugin.basis.names) == len(list(strategy.model.parameters()))


def test_idle_heads_and_frozen_and_unused_layers_stay_out():
    model = MultiHeadMLP(input_size=SIZE, width=5, depth=3)
    model.features[1].requires_grad_(False)
    model.unused = nn.Linear(2, 2)
    plugin, benchmark = SubspaceProjectionPlugin("dominant", k=2, solver="lanczos"), split_blobs(tasks=True)
    x, y = all_samples(benchmark.train_stream[1].dataset)

    def compare(strategy):
        if plugin.basis is not None:
            values, vectors = top_pairs(dense_hessian(model, x, y, plugin.basis.names, extra=(1,)), 2)
            torch.testing.assert_close(plugin.basis.values, values, rtol=1e-3, atol=0)
            assert overlap(plugin.basis.vectors, vectors) > 0.99

    strategy = strategy_for(model, [plugin, Hooks(before_update=compare)])
    strategy.train(benchmark.train_stream[0])
    strategy.eval(benchmark.test_stream)
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    strategy.train(benchmark.train_stream[1])
    moved = {name for name, parameter in model.named_parameters() if not torch.equal(parameter, before[name])}
    assert plugin.basis.names == (
        "features.3.weight",
        "features.3.bias",
        "features.5.weight",
        "features.5.bias",
    )
    assert moved == {
        *plugin.basis.names,
        *(f"classifier.classifiers.1.classifier.{p}" for p in ("weight", "bias")),
    }


def test_a_users_own_task_heads_are_free():
    class Heads(MultiTaskModule):
        def __init__(self):
            super().__init__()
            self.body = nn.ModuleList([nn.Linear(SIZE, 4), nn.Linear(4, 4)])
            self.heads = nn.ModuleDict({f"task{task}": nn.Linear(4, 2) for task in range(3)})

        def forward_single_task(self, x, task):
            return self.heads[f"task{task}"](self.body[1](self.body[0](x).tanh()))

    plugin = SubspaceProjectionPlugin("bulk", k=2)
    strategy_for(Heads(), [plugin]).train(split_blobs(tasks=True).train_stream)
    assert {name.partition(".")[0] for name in plugin.basis.names} == {"body"}


@pytest.mark.parametrize("parameters", ["0", ["0.*"], ("0.bias", "0.weight")])
def test_parameters_are_chosen_by_name(parameters):
    plugin, spectrum = (
        SubspaceProjectionPlugin("bulk", k=2, parameters=parameters),
        HessianSpectrumPlugin(k=2),
    )
    strategy_for(network(), [spectrum, plugin]).train(split_blobs().train_stream)
    assert plugin.basis.names == spectrum.basis.names == ("0.weight", "0.bias")


def test_a_strategys_own_criterion_is_the_loss():
    class Squared(Naive):
        def criterion(self):
            return (self.mb_output - F.one_hot(self.mb_y, 6)).square().mean()

    plugin, stream = SubspaceProjectionPlugin("bulk", k=8, solver="lanczos"), split_blobs().train_stream
    strategy_for(nn.Linear(SIZE, 6, bias=False), [plugin], Squared).train(stream)
    x, _ = all_samples(stream[2].dataset)
    expected = torch.linalg.eigvalsh(x.T @ x * 2 / (6 * len(x))).flip(0).repeat_interleave(6)
    torch.testing.assert_close(plugin.basis.values, expected[:8], rtol=1e-3, atol=0)


def test_a_custom_solver_is_called_at_every_step():
    class FirstAxes:
        calls = 0

        def solve(self, sampler, k):
            self.calls += 1
            return Subspace(torch.eye(k, sampler.fixed().size), torch.ones(k))

    solver, stream = FirstAxes(), split_blobs().train_stream
    strategy = strategy_for(network(), [SubspaceProjectionPlugin("dominant", k=3, solver=solver)])
    strategy.train(stream[0])
    before = weights(strategy.model)
    strategy.train(stream[1])
    assert solver.calls == 4
    assert (weights(strategy.model) != before).nonzero().flatten().tolist() == [0, 1, 2]


def test_a_head_grown_in_mid_experience_is_followed():
    benchmark, plugin = split_blobs(), SubspaceProjectionPlugin("bulk", k=2)

    def grow(strategy):
        if strategy.clock.train_exp_counter == 1:
            strategy.eval(benchmark.test_stream)

    strategy = strategy_for(network("growing"), [plugin, Hooks(after_training_epoch=grow)], train_epochs=2)
    strategy.train(benchmark.train_stream[:2])
    assert plugin.basis.vectors.shape == (2, len(weights(strategy.model)))


def test_memory_stays_flat_over_500_refreshes():
    sizes = []

    def count(strategy):
        if strategy.clock.train_exp_counter == 1 and strategy.clock.train_exp_iterations in (20, 520):
            gc.collect()
            tensors = [o for o in gc.get_objects() if issubclass(type(o), torch.Tensor)]
            sizes.append(Counter(tensor.shape for tensor in tensors))

    plugin = SubspaceProjectionPlugin("bulk", k=2, solver=Tracker(max_interval=1))
    plugins = [plugin, HessianSpectrumPlugin(k=1, every=10), Hooks(after_update=count)]
    strategy, stream = strategy_for(network(), plugins, lr=0.01), split_blobs().train_stream
    strategy.train(stream[0])
    strategy.train_epochs = 131
    strategy.train(stream[1])
    assert sizes[0] == sizes[1]
    assert_orthonormal(plugin.basis.vectors)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"subspace": "top"}, "subspace must be one of 'bulk', 'dominant'"),
        ({"k": 0}, "k must be a whole number"),
        ({"samples": 2.5}, "samples must be a whole number"),
        ({"solver": "arpack"}, "solver must be"),
        ({"parameters": "body.*"}, "'body.*' matches no trainable parameter.*0.weight"),
        ({"k": 500}, "more than the 110 weights"),
    ],
)
def test_bad_arguments_stop_before_any_step(arguments, message):
    def train():
        plugin = SubspaceProjectionPlugin(**{"subspace": "bulk"} | arguments)
        strategy_for(network(), [plugin, Hooks(before_forward=pytest.fail)]).train(split_blobs().train_stream)

    with pytest.raises(ValueError, match=message):
        train()


@pytest.mark.parametrize("make", [partial(SubspaceProjectionPlugin, "bulk"), HessianSpectrumPlugin])
def test_too_little_memory_is_refused_before_training(make, monkeypatch):
    from torchvision.models import resnet18

    monkeypatch.setattr(memory, "available_bytes", lambda _: 16e9)
    with pytest.raises(MemoryError, match=r"k=100 needs about \d+\.\d GB.*16.0 GB is free.*Lower k"):
        strategy_for(resnet18(), [make(k=100)]).train(split_blobs().train_stream)


def test_a_nan_hessian_names_the_step():
    def poison(strategy):
        if strategy.clock.train_iterations == 5:
            strategy.model[0].weight.data.fill_(torch.nan)

    plugins = [SubspaceProjectionPlugin("bulk", k=2), Hooks(before_forward=poison)]
    with pytest.raises(FloatingPointError, match="Hessian is not finite at step 1 of experience 1"):
        strategy_for(network(), plugins).train(split_blobs().train_stream)
