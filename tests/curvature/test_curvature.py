import copy
import io

import pytest
import torch
from torch import nn

from avalanche_subspace import (
    Curvature,
    CurvaturePath,
    CurvaturePathPlugin,
    Protection,
    SubspaceProtectionPlugin,
)
from avalanche_subspace.curvature.estimation.estimator import Estimator
from tests.helpers import network, split_blobs, strategy_for
from tests.plain import flat, mlp, two_tasks


def transposed():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(12, 6)


def around(layer, features):
    return nn.Sequential(layer, nn.Tanh(), nn.Flatten(), nn.Linear(features, 5)).double()


# The model, whose first layer changes, and its inputs.
KINDS = {
    "linear": lambda: (around(nn.Linear(6, 12), 12), torch.randn(4096, 6) + 0.5),
    "head": lambda: (nn.Sequential(nn.Linear(6, 5)), torch.randn(4096, 6)),
    "transposed": lambda: (around(transposed(), 12), torch.randn(4096, 6)),
    "on tokens": lambda: (around(nn.Linear(6, 8), 32), torch.randn(4096, 4, 6)),
    "convolution": lambda: (around(nn.Conv2d(2, 6, 3), 54), torch.randn(4096, 2, 5, 5)),
    "pooled convolution": lambda: (
        around(nn.Sequential(nn.Conv2d(2, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)), 6),
        torch.rand(4096, 2, 5, 5),
    ),
    "grouped convolution": lambda: (around(nn.Conv1d(4, 8, 3, groups=2), 24), torch.randn(4096, 4, 5)),
    "normalisation": lambda: (around(nn.LayerNorm(24), 24), torch.randn(4096, 24)),
    "embedding": lambda: (around(nn.Embedding(10, 6), 12), torch.randint(10, (4096, 2))),
}


@torch.no_grad()
def measured_change(model, other, x):
    change = other(x) - model(x)
    return (change - change.mean(dim=1, keepdim=True)).square().sum(dim=1).mean().item()


def changed(model, parameters):
    other = copy.deepcopy(model)
    for parameter in parameters(other):
        parameter.data += 1e-3 * torch.randn_like(parameter)
    return other


def assert_estimates(model, x, parameters):
    (curvature := Curvature(model, samples=len(x))).add(x.split(16))
    others = [changed(model, parameters) for _ in range(30)]
    estimated = sum(sum(curvature.change(other).values()) for other in others)
    assert estimated == pytest.approx(sum(measured_change(model, other, x) for other in others), rel=0.05)


@pytest.mark.parametrize("kind", KINDS)
def test_a_small_random_change_is_estimated_within_five_percent(kind):
    model, x = KINDS[kind]()
    assert_estimates(model.double(), x.double() if x.is_floating_point() else x, lambda m: m[0].parameters())


def test_lora_counts_as_a_change_of_its_layer():
    peft = pytest.importorskip("peft")
    model, x = KINDS["linear"]()
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["0"]))
    assert_estimates(adapted, x.double(), lambda m: [p for n, p in m.named_parameters() if "lora_B" in n])


def test_tasks_add_up_and_an_unchanged_layer_has_nothing():
    model, tasks = mlp(), two_tasks()
    other, both, alone = changed(model, lambda m: m[2].parameters()), Curvature(model), 0
    for task in tasks * 10:
        (one := Curvature(model)).add(task)
        both.add(one)
        alone += one.change(other)["2"]
    assert both.change(other) == {"0": 0, "2": pytest.approx(alone, rel=0.05)}


def shipped(model, batches):
    (curvature := Curvature(model)).add(batches)
    torch.save(curvature.state_dict(), file := io.BytesIO())
    (loaded := Curvature(model)).load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return loaded


def test_the_protection_and_the_path_take_it_in_place_of_batches():
    """With one output, nothing is left to chance."""
    start, (old, new) = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1)), two_tasks()
    end, reached = changed(start, lambda m: m.parameters()), []
    for given in (old, shipped(start, old)):
        model = copy.deepcopy(start)
        (protection := Protection(model)).remember(given)
        with protection.attach(optimizer := torch.optim.SGD(model.parameters(), lr=0.1)):
            model(new[0][0]).sum().backward()
            optimizer.step()
        reached.append((flat(model), CurvaturePath(start, end, given).at(0.5)))
    torch.testing.assert_close(*reached)


def test_another_models_curvature_is_refused():
    curvature = shipped(mlp(), two_tasks()[0])
    with pytest.raises(ValueError, match="which this model lacks"):
        Protection(nn.Sequential(nn.Linear(6, 2))).remember(curvature)


def test_plugins_on_one_strategy_share_a_measurement(monkeypatch):
    calls, measure = [], Estimator.measure
    monkeypatch.setattr(Estimator, "measure", lambda *given: calls.append(1) or measure(*given))
    strategy = strategy_for(network(), [SubspaceProtectionPlugin(), CurvaturePathPlugin()])
    strategy.train(split_blobs().train_stream)
    assert len(calls) == 1 + 2 + 2


def test_a_curvature_of_other_outputs_is_refused():
    curvature = shipped(model := mlp(), two_tasks()[0])
    for use in (Protection(model, outputs="features").remember, Curvature(model, outputs="values").add):
        with pytest.raises(ValueError, match="measured on the logits"):
            use(curvature)
