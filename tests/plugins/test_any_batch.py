"""Batches, outputs and streams beyond (x, y, task), each beside its plain twin."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.benchmarks.scenarios.task_aware import with_task_labels
from avalanche.benchmarks.utils import DataAttribute, make_avalanche_dataset
from avalanche.training import Replay
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from avalanche_subspace import SubspaceProtectionPlugin
from avalanche_subspace.models import MultiHeadMLP
from tests.helpers import (
    SIZE,
    Hooks,
    all_samples,
    network,
    seed_everything,
    split_blobs,
    strategy_for,
    weights,
)
from tests.plugins.makers import PLUGINS

each_plugin = pytest.mark.parametrize("name", PLUGINS)


def stream(wrap=lambda x: x, target=lambda y: y, classes=6):
    sets = []
    for experience in split_blobs().train_stream[:2]:
        x, y = all_samples(experience.dataset)
        y %= classes
        extra = [
            DataAttribute(y.tolist(), "targets"),
            DataAttribute([0] * len(y), "targets_task_labels", use_in_getitem=True),
        ]
        sets.append(
            make_avalanche_dataset(
                [(wrap(a), target(b)) for a, b in zip(x, y, strict=True)], data_attributes=extra
            )
        )
    return list(with_task_labels(benchmark_from_datasets(train=sets).train_stream))


def trained(name, kind=Replay, experiences=None, model=network, **options):
    experiences = experiences or stream()
    seed_everything()
    strategy = strategy_for(
        model(), [PLUGINS[name]()], kind, **{"mem_size": 24, "evaluator": EvaluationPlugin()} | options
    )
    strategy.train(experiences)
    return weights(strategy.model)


class Keyed(Replay):
    """Its inputs are dictionaries, and its outputs have ``.logits``."""

    def _unpack_minibatch(self):
        pass

    def forward(self):
        return SimpleNamespace(logits=self.model(self.mb_x["a"] + self.mb_x["b"]))

    def criterion(self):
        return F.cross_entropy(self.mb_output.logits, self.mb_y)


@each_plugin
def test_dictionaries_in_and_an_object_out(name):
    keyed = trained(name, Keyed, stream(lambda x: {"a": x / 2, "b": x / 2}))
    torch.testing.assert_close(keyed, trained(name), atol=1e-4, rtol=0)


@each_plugin
def test_a_forward_pass_under_autocast(name):
    class Mixed(Replay):
        def forward(self):
            with torch.autocast("cpu", torch.bfloat16):
                return self.model(self.mb_x).float()

    torch.testing.assert_close(trained(name, Mixed), trained(name), atol=0.05, rtol=0)


@each_plugin
def test_a_lazy_layer(name):
    assert (
        trained(name, model=lambda: nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.Linear(8, 6)))
        .isfinite()
        .all()
    )


def test_eopc_takes_one_logit_and_refuses_several_labels_before_any_step():
    options = {"criterion": nn.BCEWithLogitsLoss(), "evaluator": EvaluationPlugin()}
    strategy = strategy_for(nn.Linear(SIZE, 1), [plugin := PLUGINS["EOPC"]()], Replay, **options)
    strategy.train(stream(target=lambda y: y.float()[None], classes=2))
    assert plugin.path is not None
    strategy = strategy_for(
        nn.Linear(SIZE, 6), [PLUGINS["EOPC"](), Hooks(after_update=pytest.fail)], Replay, **options
    )
    with pytest.raises(ValueError, match="one class id for each sample"):
        strategy.train(stream(target=lambda y: F.one_hot(y, 6).float()))


@pytest.mark.parametrize("name", ["protection", "GPM", "path", "EOPC"])
def test_a_plugin_that_has_served_another_model_is_refused(name):
    plugin = PLUGINS[name]()
    strategy_for(network(), [plugin], Replay).train(stream())
    with pytest.raises(ValueError, match="new plugin for each model"):
        strategy_for(network(), [plugin], Replay).train(stream())


def test_choosing_nothing_is_an_error_and_a_chosen_head_leaves_the_norms_alone():
    frozen = MultiHeadMLP(input_size=SIZE, width=8)
    frozen.features.requires_grad_(False)
    with pytest.raises(ValueError, match="no weight to work on"):
        strategy_for(frozen, [SubspaceProtectionPlugin()]).train(split_blobs(tasks=True).train_stream)
    model, (first, second) = network("fixed", nn.BatchNorm1d(8)), stream()
    strategy = strategy_for(model, [SubspaceProtectionPlugin(parameters="3")])
    strategy.train(first)
    mean, bias = model[1].running_mean.clone(), model[3].bias.requires_grad_(False).clone()
    strategy.train(second)
    assert not torch.equal(mean, model[1].running_mean) and torch.equal(bias, model[3].bias)


def test_a_pretrained_model_is_protected_from_the_first_experience_on():
    changes = []
    for remembered in (False, True):
        seed_everything()
        model, plugin, x = network(), SubspaceProtectionPlugin(strength=100), torch.randn(50, SIZE)
        before = model(x)
        if remembered:
            plugin.remember(model, [x])
        strategy_for(model, [plugin]).train(stream()[0])
        changes.append((model(x) - before).norm())
    assert changes[1] < 0.1 * changes[0]


def test_what_an_online_stream_logs_grows_with_its_length():
    counts = []
    for size in (20, 2):
        strategy = strategy_for(network(), [PLUGINS["spectrum"]()], evaluator=EvaluationPlugin())
        for piece in split_online_stream(split_blobs().train_stream, size):
            strategy.train(piece)
        counts.append(sum(len(steps) for steps, _ in strategy.evaluator.get_all_metrics().values()))
    assert 0 < counts[1] <= 10 * counts[0]
