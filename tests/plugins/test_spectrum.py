import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from avalanche.training import ICaRL
from matplotlib.figure import Figure
from torch import nn
from torch.utils.checkpoint import checkpoint

from avalanche_subspace import HessianSpectrumPlugin, SubspaceProjectionPlugin
from avalanche_subspace.curvature import Lanczos
from tests.helpers import (
    Hooks,
    all_samples,
    dense_hessian,
    logged,
    network,
    overlap,
    random_state,
    seed_everything,
    split_blobs,
    strategy_for,
    top_pairs,
    weights,
)


def jitter(x):
    return x + 0.1 * (torch.randn_like(x) + random.random() + np.random.rand())


@pytest.mark.parametrize("projected", [False, True])
def test_every_logged_value_agrees_with_the_dense_hessian(projected):
    model, stream = network("fixed", nn.Dropout(0.5)).double(), split_blobs(dtype=torch.float64).train_stream
    expected = {}

    def solve(strategy):
        if strategy.clock.train_exp_iterations % 3 == 0:
            dense = dense_hessian(copy.deepcopy(model).eval(), *all_samples(strategy.experience.dataset))
            gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
            expected[strategy.clock.train_iterations] = (*top_pairs(dense, 4), gradient)

    plugins = [SubspaceProjectionPlugin("bulk", k=2)] * projected
    plugins += [Hooks(after_backward=solve), HessianSpectrumPlugin(k=2, every=3, tolerance=1e-7)]
    strategy = strategy_for(model, plugins)
    strategy.train(stream[:2])

    assert list(logged(strategy, "Hessian/gap")) == list(expected) == [0, 3, 4, 7]
    for step, (values, vectors, gradient) in expected.items():
        answers = {
            "Hessian_eigenvalues_top/001": values[0],
            "Hessian_eigenvalues_top/002": values[1],
            "Hessian_eigenvalues_next/003": values[2],
            "Hessian_eigenvalues_next/004": values[3],
            "Hessian/gap": values[1] - values[2],
            "Hessian/dominant_share": (vectors[:2] @ gradient).square().sum() / gradient.square().sum(),
            "Hessian/residual": 0,
        }
        for experience, first in enumerate([0, 4][: 1 + (step >= 4)]):
            answers[f"Hessian_overlap_top/Exp{experience:03}"] = overlap(vectors[:2], expected[first][1][:2])
            answers[f"Hessian_overlap_next/Exp{experience:03}"] = overlap(vectors[2:], expected[first][1][2:])
        for name, answer in answers.items():
            assert logged(strategy, name)[step] == pytest.approx(float(answer), abs=1e-5), name
    if projected:
        assert logged(strategy, "Hessian/projection_overlap")[4] > 0.95


def test_one_solve_sees_one_matrix_despite_augmentation_and_dropout():
    drawn = []

    class Recording(Lanczos):
        def solve(self, sampler, k):
            found, longer = super().solve(sampler, k), Lanczos(tolerance=1e-10).solve(sampler, k)
            dense = sampler.fixed().multiply(torch.eye(found.vectors.shape[1], dtype=torch.float64))
            torch.testing.assert_close(dense, dense.T)
            torch.testing.assert_close(found.values, longer.values)
            torch.testing.assert_close(found.values, top_pairs(dense, k)[0])
            drawn.append(found)
            return found

    plugin = SubspaceProjectionPlugin("bulk", k=3, solver=Recording(tolerance=1e-6), samples=25)
    strategy = strategy_for(network("fixed", nn.Dropout(0.5)).double(), [plugin], train_mb_size=20)
    strategy.train(split_blobs(dtype=torch.float64, train_transform=jitter).train_stream[:2])
    assert len(drawn) == 2


@pytest.mark.parametrize("projected", [False, True])
def test_logging_changes_nothing(projected):
    outcomes = []
    for logging in (False, True):
        seed_everything()
        model = network("growing", nn.BatchNorm1d(8), nn.Dropout(0.3), nn.BatchNorm1d(8))
        plugins = [HessianSpectrumPlugin(k=2, every=2, trace=True, density=True)] * logging
        plugins += [SubspaceProjectionPlugin("bulk", k=2)] * projected
        plugins += [Hooks(before_training_exp=lambda strategy: strategy.model[3].eval())]
        strategy = strategy_for(model, plugins, optimizer=torch.optim.Adam(model.parameters(), 0.01))
        strategy.train(split_blobs(train_transform=jitter).train_stream)
        state = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
        gradients = [parameter.grad.tolist() for parameter in model.parameters()]
        outcomes.append((state, gradients, [module.training for module in model.modules()], random_state()))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("head", ["growing", "cosine"])
@pytest.mark.parametrize("evaluate", [False, True])
def test_overlaps_stay_aligned_as_the_head_grows(head, evaluate):
    benchmark = split_blobs(order=(1, 0, 3, 2, 5, 4) if head == "cosine" else (2, 0, 3, 1, 5, 4))
    plugin, padded = HessianSpectrumPlugin(k=2), []
    strategy = strategy_for(network(head), [plugin, SubspaceProjectionPlugin("bulk", k=2)])
    for experience in benchmark.train_stream:
        strategy.train(experience)
        blocks = plugin.basis.by_parameter()
        rows = torch.cat([b for name, b in blocks.items() if name.startswith("2.") and b.ndim == 3], dim=1)
        rest = [b for name, b in blocks.items() if name.startswith("2.") and b.ndim == 2]
        parts = [blocks["0.weight"], blocks["0.bias"], F.pad(rows, (0, 0, 0, 6 - rows.shape[1]))]
        parts += [F.pad(block, (0, 6 - block.shape[1])) for block in rest]
        padded.append(torch.cat([part.flatten(1) for part in parts], dim=1))
        if evaluate:
            strategy.eval(benchmark.test_stream)
    for earlier in range(3):
        value = logged(strategy, f"Hessian_overlap_top/Exp{earlier:03}")[8]
        assert value == pytest.approx(overlap(padded[2], padded[earlier]), abs=1e-5)


def test_icarl_is_measured_on_its_training_head():
    model, stream, plugin = network(), split_blobs().train_stream, HessianSpectrumPlugin(k=2, tolerance=1e-4)
    x, y = all_samples(stream[0].dataset)
    dense = dense_hessian(model, x, F.one_hot(y, 6).float(), criterion=F.binary_cross_entropy_with_logits)
    strategy_for(model, [plugin], ICaRL, eval_every=1).train(stream[0])
    torch.testing.assert_close(plugin.basis.values, top_pairs(dense, 2)[0], rtol=1e-3, atol=0)


def test_trace_and_density_come_at_the_end_of_each_experience():
    model, stream = network(), split_blobs().train_stream
    strategy = strategy_for(model, [HessianSpectrumPlugin(k=1, trace=True, density=True)])
    strategy.train(stream)
    trace = dense_hessian(model, *all_samples(stream[2].dataset)).trace().item()
    assert logged(strategy, "Hessian/trace")[2] == pytest.approx(trace, rel=0.05)
    assert [type(figure) for figure in logged(strategy, "Hessian/spectral_density").values()] == [Figure] * 3


def test_stored_bases_are_capped_and_have_the_stated_size():
    plugin = HessianSpectrumPlugin(k=3, max_bases=2)
    strategy = strategy_for(network(), [plugin])
    strategy.train(split_blobs().train_stream)
    bases = plugin.__getstate__()["data"]["first_bases"]
    stored = sum(
        b.untyped_storage().nbytes()
        for basis in bases.values()
        for part in basis.values()
        for b in part.values()
    )
    assert stored == 2 * (2 * 3) * weights(strategy.model).nbytes
    assert "Hessian_overlap_top/Exp002" not in strategy.evaluator.get_last_metrics()


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return self[-1](checkpoint(nn.Sequential(*list(self)[:-1]), x, use_reentrant=False))


def test_activation_checkpointing_changes_nothing():
    model, values = network("fixed", nn.ReLU(), nn.Dropout(0.5)), []
    for variant in (copy.deepcopy(model), Checkpointed(*model)):
        seed_everything()
        plugin = HessianSpectrumPlugin(k=2, every=10)
        benchmark = split_blobs()
        strategy_for(variant, [plugin]).train(benchmark.train_stream[0])
        values.append(plugin.basis.values)
    torch.testing.assert_close(*values)
