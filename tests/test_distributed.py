import pytest
import torch
from avalanche.distributed import DistributedHelper

from avalanche_subspace import SubspaceProtectionPlugin
from tests.helpers import network, split_blobs, strategy_for, torchrun
from tests.in_two_processes import final_weights


@pytest.mark.slow
def test_two_processes_compute_what_one_does(tmp_path):
    torchrun(2, "-m", "tests.in_two_processes", tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert torch.equal(first, second)
    torch.testing.assert_close(first, final_weights())


def test_avalanches_distributed_mode_is_refused(monkeypatch):
    strategy = strategy_for(network(), [SubspaceProtectionPlugin()])
    monkeypatch.setattr(type(DistributedHelper), "is_distributed", True)
    monkeypatch.setattr(type(DistributedHelper), "world_size", 2)
    with pytest.raises(ValueError, match="distributed mode"):
        strategy.train(split_blobs().train_stream)
