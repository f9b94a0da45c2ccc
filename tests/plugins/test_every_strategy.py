"""Every strategy of Avalanche with every plugin: it acts, or is refused as docs/forgetting.md says."""

import inspect
from functools import cache
from pathlib import Path

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.models import PNN, BaseModel, FeatureExtractorModel, MlpVAE, SCRModel
from avalanche.models.packnet import PackNetModel
from avalanche.training import supervised
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.templates.base import BaseTemplate
from torch import nn

from avalanche_subspace.hosts.avalanche.faults import repairs_for
from avalanche_subspace.models import MLP
from tests.helpers import SIZE, Hooks, blobs, network, seed_everything, split_blobs, strategy_for
from tests.plugins.makers import PLUGINS

STRATEGIES = {n: c for n, c in vars(supervised).items() if inspect.isclass(c) and issubclass(c, BaseTemplate)}
ARGUMENTS = {
    "AGEM": {"patterns_per_exp": 4, "sample_size": 4},
    "BiC": {"mem_size": 40, "stage_2_epochs": 1, "val_percentage": 0.2},
    "CWRStar": {"cwr_layer_name": "classifier"},
    "CoPE": {"mem_size": 8, "n_classes": 4, "p_size": 4, "train_epochs": 2},
    "EWC": {"ewc_lambda": 1},
    "GEM": {"patterns_per_exp": 4},
    "GSS_greedy": {"mem_size": 48, "input_size": [SIZE]},
    "ICaRL": {"memory_size": 8, "buffer_transform": None, "fixed_memory": True},
    "FeatureReplay": {"last_layer_name": "train_classifier", "mem_size": 8, "batch_size_mem": 4},
    "LFL": {"lambda_e": 1},
    "LwF": {"alpha": 1, "temperature": 2},
    "MER": {"mem_size": 8, "n_inner_steps": 1},
    "MIR": {"mem_size": 8, "subsample": 4, "batch_size_mem": 2},
    "PackNet": {"post_prune_epochs": 1, "prune_proportion": 0.5, "train_epochs": 2},
    "SynapticIntelligence": {"si_lambda": 0.1},
    "ER_AML": {"mem_size": 32, "batch_size_mem": 8},
    "SCR": {"mem_size": 8, "batch_size_mem": 4},
    "MAS": {"verbose": False},
}


class Net(MLP, BaseModel):
    def get_features(self, x):
        return self.features(x)


class Autoencoder(nn.Sequential):
    feature_module = staticmethod(torch.clone)

    def __init__(self):
        super().__init__(nn.Linear(SIZE, 3), nn.Tanh(), nn.Linear(3, SIZE))


def build(name, plugins):
    kind, model = STRATEGIES[name], Net(input_size=SIZE, width=8, depth=1, classes=4)
    options = {"train_mb_size": 8, "plugins": plugins, "evaluator": EvaluationPlugin()} | ARGUMENTS.get(
        name, {}
    )
    if name in UNBUILT:
        # These download a backbone of their own, and are refused by their class alone.
        strategy = kind.__new__(kind)
        strategy.plugins = plugins
        return strategy
    if name in ("ICaRL", "ER_AML"):
        options |= {"feature_extractor": model.features} | (
            {"classifier": model.classifier} if name == "ICaRL" else {}
        )
    model = {
        "AETraining": Autoencoder,
        "VAETraining": lambda: MlpVAE((1, 1, SIZE), nhid=2, n_classes=4),
        "FeatureReplay": lambda: FeatureExtractorModel(model.features, model.classifier),
        "PNNStrategy": lambda: PNN(1, SIZE, 4, "linear"),
        "PackNet": lambda: PackNetModel(nn.Sequential(nn.Linear(SIZE, 8), nn.ReLU(), nn.Linear(8, 4))),
        "SCR": lambda: SCRModel(model.features, nn.Linear(8, 4)),
    }.get(name, lambda: model)()
    accepted = inspect.signature(kind.__init__).parameters
    options |= {"optimizer": torch.optim.SGD(model.parameters(), lr=0.01)} | (
        {"model": model} if "model" in accepted else {}
    )
    if "criterion" in accepted and name not in ("VAETraining",):
        options["criterion"] = nn.MSELoss() if name == "AETraining" else nn.CrossEntropyLoss()
    if name == "AETraining":
        options["device"] = "cpu"
    if name == "GenerativeReplay":
        options["generator_strategy"] = build("VAETraining", [])
    return kind(**options)


UNBUILT = ("StreamingLDA", "ExpertGateStrategy", "AR1", "LearningToPrompt")


def train(name, plugins):
    seed_everything()
    # GSS fails if it has stored fewer samples than a batch with replay holds.
    strategy, data = build(name, plugins), blobs(4, 24 if name == "GSS_greedy" else 8)
    if name in UNBUILT:
        plugins[0].before_training(strategy)
    if name in ("VAETraining", "GenerativeReplay"):
        data.tensors = data.tensors[0].sigmoid().view(-1, 1, 1, SIZE), data.tensors[1]
    stream = nc_benchmark(
        data, data, 2, task_labels=name in ("PNNStrategy", "PackNet"), shuffle=False
    ).train_stream
    with repairs_for(strategy):
        strategy.train(stream)
    return torch.cat([parameter.detach().flatten() for parameter in strategy.model.parameters()])


@cache
def alone(name):
    return train(name, [])


def outcome(name, make):
    plugin, steps = make(), []
    try:
        weights = train(name, [plugin, Hooks(before_backward=steps.append)])
    except ValueError as error:
        assert not steps, "it was refused too late"
        assert name in str(error) and type(plugin).__name__ in str(error), error
        return "no"
    if type(plugin).__name__ == "HessianSpectrumPlugin":
        assert plugin.basis is not None and torch.equal(weights, alone(name))
    elif type(plugin).__name__ == "ForgettingPlugin":
        assert plugin.account is not None and torch.equal(weights, alone(name))
    elif type(plugin).__name__ == "GaussianHeadPlugin":
        assert plugin._state["scores"].any()
    else:
        assert weights.isfinite().all() and not torch.equal(weights, alone(name))
    return "yes"


def documented():
    lines = (Path(__file__).parents[2] / "docs" / "forgetting.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.count("|") == 12]
    return {
        name: dict(zip(rows[0][1:-1], row[1:-1], strict=True))
        for row in rows[2:]
        for name in row[0].split(", ")
    }


@pytest.mark.parametrize("plugin", PLUGINS)
@pytest.mark.parametrize("name", STRATEGIES)
def test_each_pair_acts_or_is_refused_by_name(name, plugin):
    assert outcome(name, PLUGINS[plugin]) == documented()[name][plugin]


@pytest.mark.parametrize("plugin", ["protection", "GPM", "projection"])
def test_a_strategy_of_the_users_that_calls_no_hook_raises(plugin):
    class Silent(supervised.Naive):
        def training_epoch(self, **kwargs):
            pass

    with pytest.raises(RuntimeError, match="Silent trained an experience without"):
        strategy_for(network(), [PLUGINS[plugin]()], Silent).train(split_blobs().train_stream)
