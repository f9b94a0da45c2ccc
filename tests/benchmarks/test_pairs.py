import pytest
import torch
from avalanche.logging import BaseLogger

from avalanche_subspace import EOPCPlugin
from avalanche_subspace._flat import flatten
from avalanche_subspace.experiments.run import checkpoint
from avalanche_subspace.experiments.run.assembly import build_strategy
from avalanche_subspace.experiments.run.streams import build_streams
from benchmarks.pairs import CPU, interrupted_pair, pairs, settings
from tests.datasets.test_half_first import write_imagenet

EOPC = {"epochs": 2, "switch_point": 0.6, "head_start": "kaiming", "progress": False}


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.pairs.VALIDATION", 0.3)
    root = write_imagenet(tmp_path / "data")
    return settings(
        "cifar100_podnet_cpu",
        "podnet",
        f"benchmark={{type: HalfFirstImageNet, root: {root}, classes: 4, steps: 2, image_size: 8}}",
        "model.width=2",
        "training={train_epochs: 1, finetune_epochs: 1, train_mb_size: 4, exemplars_per_class: 2}",
    )


def weights(pair):
    return flatten(pair.strategy.model.parameters())


def test_eopc_on_a_pair_leaves_what_it_leaves_in_training(tiny):
    [pair] = pairs(tiny, 1)
    [trained] = pairs(tiny | {"plugins": [{"type": "EOPCPlugin", **EOPC}]}, 1)
    own = weights(pair)
    with pair.after(EOPCPlugin(**EOPC)):
        assert torch.equal(weights(pair), weights(trained))
        assert not torch.equal(weights(pair), own)
    assert torch.equal(weights(pair), own)


def test_neither_saving_nor_studying_a_pair_changes_the_next(tiny, tmp_path):
    *_, plain = pairs(tiny, 2)
    list(pairs(tiny, 1, tmp_path / "pairs"))
    for pair in pairs(tiny, 2, tmp_path / "pairs"):
        pair.outcome(epochs=1, switch_point=0.5, head_start="kaiming")
    assert torch.equal(weights(pair), weights(plain))
    assert all(torch.equal(pair.earlier[name], tensor) for name, tensor in plain.earlier.items())


def test_eopc_on_an_interrupted_pair_leaves_what_the_run_ends_with(tiny, tmp_path):
    method = tiny | {"plugins": [{"type": "EOPCPlugin", **EOPC}]}
    streams, logger = build_streams(method["benchmark"], 0), BaseLogger()
    strategy = build_strategy(method, CPU, logger)
    strategy.train(streams.train[0])
    checkpoint.save(tmp_path / "between.pt", strategy, checkpoint.Progress(1), streams, logger)
    assert not strategy.train_for(streams.train[1], 1)
    checkpoint.save(tmp_path / "within.pt", strategy, checkpoint.Progress(1, 1), streams, logger)
    strategy.train(streams.train[1])
    ended = flatten(strategy.model.parameters())

    pair = interrupted_pair(method, tmp_path / "within.pt")
    assert not torch.equal(weights(pair), ended)
    with pair.after(EOPCPlugin(**EOPC)):
        assert torch.equal(weights(pair), ended)
    assert len(pair.held_out[1]) == sum(len(experience.dataset) for experience in streams.test[:2])
    with pytest.raises(ValueError, match="within an experience"):
        interrupted_pair(method, tmp_path / "between.pt")
