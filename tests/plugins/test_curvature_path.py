import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from avalanche.training import Replay
from torch import nn

from avalanche_subspace import CurvaturePathPlugin, EOPCPlugin, SubspaceProtectionPlugin
from avalanche_subspace.methods.merge.sequential import _fisher_residuals
from avalanche_subspace.models import MultiHeadMLP
from tests.helpers import (
    SIZE,
    Hooks,
    all_samples,
    logged,
    network,
    random_state,
    seed_everything,
    split_blobs,
    strategy_for,
    weights,
)

each_curvature = pytest.mark.parametrize("curvature", ["kronecker", "fisher_diagonal", "identity"])


def second_experience(model, plugin, **options):
    """The model before the second experience, and as that was trained. ``model`` has the result."""
    stream = split_blobs(**options).train_stream
    strategy = strategy_for(model, [plugin])
    strategy.train(stream[0])
    seen = []
    strategy.plugins.insert(
        0,
        Hooks(
            **dict.fromkeys(
                ("before_training_exp", "after_training_exp"), lambda s: seen.append(copy.deepcopy(s.model))
            )
        ),
    )
    strategy.train(stream[1])
    return *seen, strategy


def test_the_identity_gives_the_line():
    model = network("fixed", nn.BatchNorm1d(8))
    start, end, strategy = second_experience(model, CurvaturePathPlugin(curvature="identity", position=0.3))
    torch.testing.assert_close(weights(model), weights(start).lerp(weights(end), 0.3))
    assert logged(strategy, "CurvaturePath/kept_share") == pytest.approx({1: 0.3})


@each_curvature
def test_task_heads_and_new_rows_stay_as_trained(curvature):
    model = MultiHeadMLP(input_size=SIZE, width=8)
    _, end, _ = second_experience(model, CurvaturePathPlugin(curvature=curvature), tasks=True)
    assert torch.equal(weights(model.classifier), weights(end.classifier))
    assert not torch.equal(weights(model.features), weights(end.features))
    for head in ("growing", "cosine"):
        _, end, _ = second_experience(model := network(head), CurvaturePathPlugin(curvature=curvature))
        ours, trained = ([p for p in m[-1].parameters() if p.ndim == 2] for m in (model, end))
        torch.testing.assert_close(torch.cat(ours)[2:], torch.cat(trained)[2:])
        assert not torch.equal(torch.cat(ours)[:2], torch.cat(trained)[:2])


def test_only_the_chosen_parameters_move_back():
    model = network("fixed", nn.BatchNorm1d(8))
    _, end, _ = second_experience(model, CurvaturePathPlugin(parameters="0"))
    assert [k for k, v in model.state_dict().items() if not torch.equal(v, end.state_dict()[k])] == [
        "0.weight",
        "0.bias",
    ]


def test_training_is_untouched():
    outcomes = []
    for plugins in ([], [CurvaturePathPlugin(position=1)]):
        seed_everything()
        strategy_for(model := network("fixed", nn.Dropout()), plugins).train(split_blobs().train_stream)
        outcomes.append((weights(model).tolist(), random_state()))
    assert outcomes[0] == outcomes[1]


def test_it_resumes_and_its_memory_does_not_grow():
    outcomes, sizes = [], []
    for resumed in (False, True):
        seed_everything()
        strategy = strategy_for(network(), [CurvaturePathPlugin(), SubspaceProtectionPlugin()])
        for experience in split_blobs(6).train_stream:
            strategy.train(experience)
            sizes.append(len(stored := pickle.dumps(strategy.plugins[0])))
            if resumed:
                strategy.plugins[0] = pickle.loads(stored)
        outcomes.append(weights(strategy.model))
    assert torch.equal(*outcomes)
    assert max(sizes) < 1.05 * min(sizes)
    assert logged(strategy, "CurvaturePath/position") == {index: 1 / (index + 1) for index in range(1, 6)}


def test_the_fisher_norm_gives_the_fisher_information():
    logits = torch.randn(1, 4).double()
    jacobian = torch.autograd.functional.jacobian(lambda y: _fisher_residuals(lambda: [y])[0], logits).view(
        4, 4
    )
    expected = torch.autograd.functional.hessian(lambda y: F.cross_entropy(y, torch.tensor([0])), logits)
    torch.testing.assert_close(jacobian.T @ jacobian, expected.view(4, 4))


def test_as_a_family_of_eopc_it_bends_between_the_two_models():
    plugin = EOPCPlugin(family="curvature", switch_point=0.5, ensemble_width=0, progress=False)
    strategy = strategy_for(network().double(), [plugin], Replay)
    strategy.train(split_blobs(dtype=torch.float64).train_stream[:2])
    start, middle, end = map(plugin.path.point, (0, 0.5, 1))
    torch.testing.assert_close(weights(strategy.model), middle)
    assert (middle - start.lerp(end, 0.5)).norm() > 0.05 * (end - start).norm()
    torch.testing.assert_close(
        plugin.path.tangent(0.5),
        (plugin.path.point(0.5001) - plugin.path.point(0.4999)) / 2e-4,
        atol=1e-6,
        rtol=1e-4,
    )


def test_the_fisher_diagonal_of_one_real_output_is_the_inputs_second_moment():
    plugin = CurvaturePathPlugin(curvature="fisher_diagonal", outputs="values")
    experience = split_blobs().train_stream[0]
    options = {
        "criterion": lambda output, y: (output[:, 0] - y).square().mean(),
        "train_mb_size": 1,
        "lr": 0.01,
    }
    strategy_for(nn.Linear(SIZE, 1), [plugin], **options).train(experience)
    squares = all_samples(experience.dataset)[0].square().mean(dim=0, keepdim=True)
    torch.testing.assert_close(
        plugin.__getstate__()["data"]["kept"]["diagonal"]["weight"], squares / squares.mean()
    )
