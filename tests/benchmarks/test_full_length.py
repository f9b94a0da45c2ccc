from functools import partial

import pytest
import torch

from avalanche_subspace import EOPCPlugin, GaussianHeadPlugin
from avalanche_subspace.core.tensors import flatten
from avalanche_subspace.experiments.run.streams import Streams
from avalanche_subspace.strategies import AANet, DyTox, PODNet
from benchmarks.studies import full_length
from benchmarks.studies.graphed import GraphedAANet, GraphedDyTox, GraphedPODNet
from benchmarks.studies.keeping import keeping, picks
from tests.helpers import seed_everything
from tests.strategies import helpers
from tests.strategies.helpers import make, pictures

EOPC = {"epochs": 2, "switch_point": 0.6, "head_start": "kaiming"}


def trained(kind, experiences=2, **options):
    stream = pictures().train_stream
    seed_everything()
    strategy = make(kind, **options)
    strategy.train(stream[:experiences])
    return strategy


@pytest.mark.parametrize(
    ("graphed", "plain"), [(GraphedPODNet, PODNet), (GraphedAANet, AANet), (GraphedDyTox, DyTox)]
)
def test_recorded_passes_train_as_the_strategy_does(graphed, plain, device, monkeypatch):
    # Recording draws random numbers, so stochastic depth would drop other samples.
    monkeypatch.setattr(helpers, "small_transformer", partial(helpers.small_transformer, drop_path=0))
    with torch.backends.cudnn.flags(enabled=False):  # It picks kernels that round differently.
        ours, theirs = (trained(kind, device=device, train_mb_size=10).model for kind in (graphed, plain))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-3, rtol=1e-3)


def test_first_weights_take_the_place_of_the_first_experience(tmp_path):
    first = trained(PODNet, 1)
    torch.save(first.model.state_dict(), tmp_path / "first.pt")
    loaded = trained(GraphedPODNet, 1, first_weights=tmp_path / "first.pt")
    torch.testing.assert_close(loaded.model.state_dict(), first.model.state_dict(), atol=0, rtol=0)
    assert picks(loaded) == picks(first)


def test_eopc_on_a_kept_step_leaves_what_the_run_went_on_with(tmp_path, monkeypatch):
    with keeping(tmp_path):
        run = trained(PODNet, plugins=[EOPCPlugin(progress=False, **EOPC)])
    unwatched = trained(PODNet, plugins=[EOPCPlugin(progress=False, **EOPC)])
    torch.testing.assert_close(run.model.state_dict(), unwatched.model.state_dict(), atol=0, rtol=0)
    monkeypatch.setattr(full_length, "choose_device", lambda *_: torch.device("cpu"))
    monkeypatch.setattr(full_length, "build_strategy", lambda *_: make(PODNet))
    benchmark = pictures()
    seed_everything()
    streams = Streams(list(benchmark.train_stream), [], list(benchmark.test_stream))
    pair = full_length.kept_pair({}, streams, tmp_path / "step-1.pt")
    assert not torch.equal(flatten(pair.strategy.model.parameters()), flatten(run.model.parameters()))
    with pair.after(EOPCPlugin(progress=False, **EOPC)):
        assert torch.equal(flatten(pair.strategy.model.parameters()), flatten(run.model.parameters()))
        halves, whole = full_length.by_halves(pair), pair.accuracy()["all"]
    assert (halves["first_half"] + halves["second_half"]) / 2 == pytest.approx(whole, abs=1e-4)


def test_the_gaussian_head_on_kept_weights_is_the_one_that_the_run_would_have_had(tmp_path):
    with keeping(tmp_path):
        trained(PODNet, 3, plugins=[EOPCPlugin(progress=False, **EOPC)])
    live = trained(PODNet, 3, plugins=[EOPCPlugin(progress=False, **EOPC), GaussianHeadPlugin()])
    kept = trained(full_length.KeptPODNet, 3, folder=tmp_path, plugins=[GaussianHeadPlugin()])
    torch.testing.assert_close(kept.model.state_dict(), live.model.state_dict())
    assert picks(kept) == picks(live)
