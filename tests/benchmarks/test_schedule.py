import pytest

from benchmarks.studies.schedule import CosineEpochs
from tests.helpers import Hooks, network, split_blobs, strategy_for


def test_each_experience_has_its_own_cosine():
    rates = []
    watch = Hooks(after_training_epoch=lambda s: rates.append(s.optimizer.param_groups[0]["lr"]))
    strategy_for(network(), [CosineEpochs(3, 2), watch], lr=0.4).train(split_blobs().train_stream)
    assert rates == pytest.approx([0.4, 0.3, 0.1, 0.4, 0.2, 0.4, 0.2])
