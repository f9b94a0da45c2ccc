import os

import pytest
import torch

from avalanche_subspace.core import frozen_statistics
from avalanche_subspace.experiments.launch import workers
from avalanche_subspace.heads import choosing, drift
from avalanche_subspace.methods import consolidation, gaussian_head, proximal, task_start


def pytest_addoption(parser):
    parser.addoption("--newest", action="store_true", help="give the wheel an empty environment of its own")


@pytest.fixture(autouse=True, scope="session")
def _cache_of_its_own(tmp_path_factory):
    os.environ["AVALANCHE_SUBSPACE_CACHE"] = str(tmp_path_factory.mktemp("features"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if request.param == "cuda" and request.node.callspec.params.get("head") == "cosine":
        pytest.skip("Avalanche's CosineIncrementalClassifier keeps its logits on the CPU")
    return torch.device(request.param)


def call_each_here(function, argument_lists, *, jobs, with_slot=True):
    for position, arguments in enumerate(argument_lists):
        yield position, workers.attempt(function, *arguments)


@pytest.fixture
def released_algorithms(monkeypatch):
    """Switch off the later corrections, so that stored state must lead exactly where it led its release."""
    monkeypatch.setattr(frozen_statistics, "_with_renormalised_gradient", lambda inputs, _: inputs)
    monkeypatch.setattr(drift, "PRIOR_WEIGHT", 0.0)
    monkeypatch.setattr(drift, "_mean_squared_error", lambda *_: 0.0)
    monkeypatch.setattr(choosing, "_RADIAL_SHARE", 0.0)
    monkeypatch.setattr(choosing, "_best_temperature", lambda _: 1.0)
    monkeypatch.setattr(gaussian_head.GaussianHead, "_random_features", lambda _: None)
    monkeypatch.setattr(gaussian_head, "MIN_GAIN", -10.0)
    monkeypatch.setattr(proximal, "MIN_FISHER_TRACE_WITHOUT_MERGE", proximal.MIN_FISHER_TRACE)
    monkeypatch.setattr(consolidation.Consolidation, "_as_window", lambda *_: None)
    monkeypatch.setattr(task_start.Losses, "keeps_progress", lambda *_: True)
    monkeypatch.setattr(workers, "call_each", call_each_here)  # A worker would not see these patches.
