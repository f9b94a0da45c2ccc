import pytest
import torch

from avalanche_subspace import EOPCPlugin
from avalanche_subspace.core.tensors import flatten
from benchmarks.pairs import pairs, settings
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
    [trained] = pairs(tiny.but(plugins=[{"type": "EOPCPlugin", **EOPC}]), 1)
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
