"""Avalanche's own checkpoints, in a user's own script."""

import pickle
import pickletools

import pytest
import torch
from avalanche.checkpointing import maybe_load_checkpoint, save_checkpoint
from avalanche.training import AGEM, MIR, ICaRL, Replay
from avalanche.training.plugins import EvaluationPlugin

from avalanche_subspace import EOPCPlugin, HessianSpectrumPlugin, SubspaceProjectionPlugin
from avalanche_subspace.metrics import AverageIncrementalAccuracy, MaxForgetting
from avalanche_subspace.models import MLP
from tests.helpers import SIZE, network, seed_everything, split_blobs, strategy_for, weights


def make(kind, model=None, **options):
    plugins = [SubspaceProjectionPlugin("bulk", k=2), HessianSpectrumPlugin(k=2, density=True)]
    plugins += [EOPCPlugin(switch_point=0.75, epochs=2, radius=0.1, progress=False)] * (kind is not AGEM)
    evaluator = EvaluationPlugin(MaxForgetting(), AverageIncrementalAccuracy())
    model = model or network()
    return strategy_for(
        model, plugins, kind, torch.optim.Adam(model.parameters(), 0.01), evaluator=evaluator, **options
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Replay, {}),
        (ICaRL, {}),
        (AGEM, {"patterns_per_exp": 10, "sample_size": 10}),
        (MIR, {"mem_size": 40, "subsample": 10, "batch_size_mem": 4}),
    ],
)
def test_a_resumed_script_ends_as_an_unbroken_one(kind, options, tmp_path):
    benchmark, outcomes = split_blobs(), []
    for interrupted in (False, True):
        seed_everything()
        strategy = make(kind, **options)
        for index, experience in enumerate(benchmark.train_stream):
            if interrupted and index == 2:
                save_checkpoint(strategy, tmp_path / "checkpoint")
                seed_everything(5)
                strategy, done = maybe_load_checkpoint(make(kind, **options), tmp_path / "checkpoint")
                assert done == 2
            strategy.train(experience)
            metrics = strategy.eval(benchmark.test_stream)
        del metrics["Hessian/spectral_density"]
        outcomes.append((weights(strategy.model).tolist(), metrics))
    assert outcomes[0] == outcomes[1]


def test_the_names_that_a_checkpoint_holds():
    """They are part of the stored format, so each must stay importable."""
    strategy = make(Replay, MLP(input_size=SIZE, width=8))
    strategy.train(split_blobs().train_stream)
    stored = pickle.dumps([strategy.model, strategy.plugins[:3], strategy.evaluator.metrics], protocol=2)
    names = {
        name for op, name, _ in pickletools.genops(stored) if op.name == "GLOBAL" and "_subspace" in name
    }
    assert names == {
        "avalanche_subspace.plugins.projection SubspaceProjectionPlugin",
        "avalanche_subspace.plugins.spectrum HessianSpectrumPlugin",
        "avalanche_subspace.plugins.eopc EOPCPlugin",
        "avalanche_subspace.curvature.hessian.tracker Tracker",
        "avalanche_subspace.models.study MLP",
        "avalanche_subspace.metrics.plugins MaxForgetting",
        "avalanche_subspace.metrics.plugins AverageIncrementalAccuracy",
    }


class Labelled(SubspaceProjectionPlugin):
    def __init__(self, label):
        super().__init__("bulk", k=4)
        self.label = label


def test_a_subclass_keeps_its_own_attributes():
    copied = pickle.loads(pickle.dumps(Labelled("mine")))
    assert (type(copied), copied.label, copied.k) == (Labelled, "mine", 4)


def test_a_state_from_a_later_release_is_refused():
    plugin = EOPCPlugin()
    with pytest.raises(ValueError, match="Upgrade"):
        plugin.__setstate__(plugin.__getstate__() | {"version": 2})
