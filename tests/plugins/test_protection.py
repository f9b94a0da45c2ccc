"""SubspaceProtectionPlugin and GPMPlugin."""

import pickle
from functools import partial

import pytest
import torch
from avalanche.benchmarks import ni_benchmark
from avalanche.training import DER, ER_ACE, ICaRL, Naive, Replay
from torch import nn

from avalanche_subspace import EOPCPlugin, GPMPlugin, HessianSpectrumPlugin, SubspaceProtectionPlugin
from avalanche_subspace.core import memory
from avalanche_subspace.curvature.estimation.estimator import Estimator
from avalanche_subspace.models import MultiHeadMLP
from tests.helpers import (
    SIZE,
    Hooks,
    all_samples,
    blobs,
    dense_hessian,
    logged,
    network,
    random_state,
    seed_everything,
    split_blobs,
    strategy_for,
    top_pairs,
    weights,
)

each_plugin = pytest.mark.parametrize(
    "make",
    [SubspaceProtectionPlugin, partial(SubspaceProtectionPlugin, curvature="hessian", k=4), GPMPlugin],
    ids=["kronecker", "hessian", "gpm"],
)
each_optimizer = pytest.mark.parametrize(
    "optimizer",
    [partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01), partial(torch.optim.AdamW, lr=0.01)],
    ids=["momentum", "adamw"],
)


def second_experience_change(model, plugin, optimizer):
    """The first experience's samples, and how the second moved the weights."""
    stream = split_blobs(dtype=torch.float64).train_stream
    strategy = strategy_for(model.double(), [plugin], optimizer=optimizer(model.parameters()))
    strategy.train(stream[0])
    earlier = pickle.loads(pickle.dumps(model))
    strategy.train(stream[1])
    return all_samples(stream[0].dataset), earlier, strategy


@each_optimizer
def test_hard_protection_keeps_the_change_off_the_old_hessians_top(optimizer):
    plugin = SubspaceProtectionPlugin(curvature="hessian", k=2, projection="hard")
    samples, earlier, strategy = second_experience_change(network(), plugin, optimizer)
    change = weights(strategy.model) - weights(earlier)
    assert (top_pairs(dense_hessian(earlier, *samples), 2)[1] @ change).norm() < 0.01 * change.norm()
    assert logged(strategy, "Protection/free_share") == pytest.approx({0: 1 - 2 / 110, 1: 1 - 2 / 110})


@each_optimizer
def test_gpm_keeps_the_change_off_the_old_inputs_leading_vectors(optimizer):
    (x, _), earlier, strategy = second_experience_change(network(), GPMPlugin(threshold=0.9), optimizer)
    unit = x.square().mean().sqrt()
    _, singular, vectors = torch.linalg.svd(torch.cat([x, unit.expand(len(x), 1)], dim=1))
    rank = int((singular.square().cumsum(0) < 0.9 * singular.square().sum()).sum()) + 1
    now, then = (
        torch.cat([m[0].weight, m[0].bias[:, None] / unit], dim=1) for m in (strategy.model, earlier)
    )
    along = ((now - then) @ vectors.T).norm(dim=0)
    assert along[:rank].max() < 1e-10 < 1e-3 < along[rank:].min()
    shares = logged(strategy, "GPM_free_share/0")
    assert shares[1] < shares[0] == pytest.approx(1 - rank / 7)


def test_a_soft_step_is_the_plain_one_times_the_inverse_of_the_summed_curvature():
    # With one output the Kronecker product is exact.
    model, stream = nn.Linear(SIZE, 1).double(), split_blobs(dtype=torch.float64).train_stream
    plain = []
    hooks = Hooks(
        before_update=lambda s: plain.append(-0.1 * torch.cat([model.weight.grad[0], model.bias.grad]))
    )
    strategy = strategy_for(
        model,
        [SubspaceProtectionPlugin(strength=3), hooks],
        criterion=lambda output, y: (output[:, 0] - y).square().mean(),
        train_mb_size=40,
    )
    strategy.train(stream[:2])
    before, matrix = weights(model), torch.eye(7).double()
    strategy.train(stream[2])
    units = torch.ones(7).double()
    units[-1] = all_samples(stream[0].dataset)[0].square().mean().sqrt()
    for experience in stream[:2]:
        x, y = all_samples(experience.dataset)
        hessian = dense_hessian(model, x, y, criterion=strategy._criterion) * units * units[:, None]
        matrix += 3 * hessian / hessian.diagonal().mean()
    torch.testing.assert_close(weights(model) - before, units * torch.linalg.solve(matrix, plain[-1] / units))


@pytest.mark.parametrize("make", [SubspaceProtectionPlugin, GPMPlugin])
def test_old_outputs_move_far_less(make, device):
    stream, moved = split_blobs().train_stream, []
    x = all_samples(stream[0].dataset)[0].to(device)
    for plugins in ([], [make()]):
        seed_everything()
        model = network("fixed", nn.BatchNorm1d(8))
        strategy = strategy_for(model, plugins, device=device, train_epochs=3)
        strategy.train(stream[0])
        before = model.eval()(x)
        strategy.train(stream[1])
        assert model[1].training
        moved.append(torch.dist(model.eval()(x), before))
    assert moved[1] < 0.25 * moved[0]


@each_plugin
def test_the_first_experience_and_the_global_generators_are_untouched(make):
    outcomes = []
    for plugins in ([], [make()]):
        seed_everything()
        model = network("fixed", nn.BatchNorm1d(8), nn.Dropout(0.2))
        strategy_for(model, plugins).train(split_blobs().train_stream[0])
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        outcomes.append(
            (random_state(), [m.training for m in model.modules()], [t.tolist() for t in tensors])
        )
    assert outcomes[0] == outcomes[1]


@each_plugin
@pytest.mark.parametrize("head", ["growing", "cosine"])
@pytest.mark.parametrize("eval_every", [-1, 1])
def test_growing_heads_are_protected_and_their_new_rows_learn(make, head, eval_every):
    benchmark, plugin = split_blobs(), make()
    strategy = strategy_for(network(head), [plugin], Replay, train_epochs=6, lr=0.3, eval_every=eval_every)
    strategy.train(benchmark.train_stream, eval_streams=[benchmark.test_stream])
    assert "free" not in plugin.treatment.values()
    x, y = all_samples(benchmark.test_stream[1].dataset)
    assert (strategy.model(x)[:, 2:4].argmax(dim=1) + 2 == y).float().mean() > 0.7


@each_plugin
def test_task_heads_are_free(make):
    plugin = make()
    strategy_for(MultiHeadMLP(input_size=SIZE, width=8), [plugin]).train(split_blobs(tasks=True).train_stream)
    assert all((kind == "free") == name.startswith("classifier") for name, kind in plugin.treatment.items())


def test_every_parameter_has_a_stated_treatment():
    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model, plugin = (
        network("fixed", nn.Unflatten(1, (2, 4)), encoder, nn.Flatten()),
        SubspaceProtectionPlugin(),
    )
    model[0].bias.requires_grad_(False)
    strategy_for(model, [plugin]).train(split_blobs().train_stream[:2])
    expected = {
        "0.weight": "kronecker",
        "0.bias": "free",
        "2.linear1.bias": "kronecker",
        "2.norm1.weight": "diagonal",
        "2.self_attn.in_proj_weight": "kronecker",
        "2.self_attn.out_proj.weight": "kronecker",
    }
    assert plugin.treatment.items() >= expected.items()


@each_plugin
def test_the_state_does_not_grow_and_resumes_exactly(make):
    stream, outcomes = ni_benchmark(blobs(), blobs(seed=1), 4, seed=0).train_stream, []
    for reloaded in (False, True):
        seed_everything()
        strategy, sizes = strategy_for(network("fixed", nn.LayerNorm(8)), [make()]), []
        for experience in stream:
            strategy.train(experience)
            sizes.append(len(stored := pickle.dumps(strategy.plugins[0])))
            if reloaded:
                strategy.plugins[0] = pickle.loads(stored)
        assert max(sizes) < 1.05 * sizes[0]
        outcomes.append(weights(strategy.model))
    assert torch.equal(*outcomes)


@pytest.mark.parametrize("kind", [Replay, ICaRL, DER, ER_ACE])
def test_it_takes_the_curvature_of_the_weights_that_eopc_leaves(kind, monkeypatch):
    seen, measure = [], Estimator.measure
    monkeypatch.setattr(
        Estimator, "measure", lambda *a, **k: seen.append(weights(a[0].weights.model)) or measure(*a, **k)
    )
    eopc = EOPCPlugin(epochs=1, switch_point=0.5, progress=False)
    strategy = strategy_for(network(), [SubspaceProtectionPlugin(), HessianSpectrumPlugin(k=2), eopc], kind)
    strategy.train(split_blobs().train_stream[:2])
    assert logged(strategy, "EOPC/relative_weight_change")[1] > 0
    assert torch.equal(seen[-1], weights(strategy.model))


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (SubspaceProtectionPlugin, {"strength": -1}),
        (SubspaceProtectionPlugin, {"projection": "firm"}),
        (SubspaceProtectionPlugin, {"k": 1000, "curvature": "hessian"}),
        (SubspaceProtectionPlugin, {"parameters": "nothing"}),
        (GPMPlugin, {"threshold": 95}),
        (GPMPlugin, {"threshold": []}),
        (GPMPlugin, {"threshold": [0.9] * 3}),
    ],
)
def test_bad_settings_are_named_before_any_step(make, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        strategy_for(network(), [make(**arguments), Hooks(before_forward=pytest.fail)], Naive).train(
            split_blobs().train_stream
        )


def test_too_little_memory_is_refused_before_any_step(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda device: 100)
    strategy = strategy_for(network(), [SubspaceProtectionPlugin(), Hooks(before_forward=pytest.fail)])
    with pytest.raises(MemoryError, match="parameters="):
        strategy.train(split_blobs().train_stream)
