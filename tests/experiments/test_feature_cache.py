"""A frozen backbone's features are computed once, and never come from a stale or damaged file."""

import pytest
import torch
from avalanche.core import SupervisedPlugin
from torch import nn

from avalanche_subspace.experiments.run.feature_cache import FOLDER_VARIABLE, _file_name
from avalanche_subspace.experiments.run.frozen_backbone import find_frozen_backbone
from avalanche_subspace.models.study import OneHead
from tests.experiments.helpers import result, run_here
from tests.helpers import split_blobs

SAMPLES = 1797
UNCACHED = 100  # The runner's trial passes.
computed = []


class Backbone(nn.Module):
    def __init__(self, seed, scale):
        super().__init__()
        self.scale = scale
        self.weight = nn.Parameter(torch.randn(64, 24, generator=torch.Generator().manual_seed(seed)), False)

    def train(self, mode=True):
        return super().train(False)

    def forward(self, x):
        computed.append(len(x))
        if limit and sum(computed) > limit[0]:
            raise KeyboardInterrupt
        return (self.scale * x.flatten(1) @ self.weight).tanh()


limit = []
weights_seed = [0]


def frozen_model(scale: float = 0.3):
    return OneHead(Backbone(weights_seed[0], scale), 24, None)


class Perturb(SupervisedPlugin):
    @torch.no_grad()
    def before_training_exp(self, strategy, **kwargs):
        strategy.model.features.weight.add_(0.3)


class PerturbData(SupervisedPlugin):
    def before_training_exp(self, strategy, **kwargs):
        strategy.model.features.weight.data.add_(0.3)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


def work(folder, method=None, **changes):
    """Return a run's accuracy matrix, and the samples that went through its backbone."""
    computed.clear()
    settings = {
        "model": f"{__name__}.frozen_model",
        "methods": {"a": method or {"plugins": ["GaussianHeadPlugin"]}},
    }
    return result(run_here(folder, **settings | changes).path)["accuracy_matrix"], sum(computed)


def test_methods_seeds_and_orders_share_one_pass_and_get_their_usual_results(tmp_path, cache):
    expected, uncached_work = work(tmp_path / "off", cache_features=False)
    assert not cache.exists() and uncached_work > 2 * SAMPLES
    matrix, first_work = work(tmp_path / "first")
    assert matrix == expected and SAMPLES <= first_work < SAMPLES + UNCACHED
    other = {
        "method": {"strategy": {"type": "RanPAC", "width": 50}},
        "seeds": [3],
        "orders": [5],
        "validation": 0.1,
    }
    matrix, later_work = work(tmp_path / "later", **other)
    assert later_work < UNCACHED and matrix == work(tmp_path / "later off", cache_features=False, **other)[0]


@pytest.mark.parametrize("change", ["weights", "setting", "code", "damage", "truncation"])
def test_a_stale_or_damaged_cache_is_never_used(change, tmp_path, cache, monkeypatch):
    work(tmp_path / "first")
    changes = {"model": {"type": f"{__name__}.frozen_model", "scale": 3.0}} if change == "setting" else {}
    if change == "weights":
        monkeypatch.setitem(globals(), "weights_seed", [1])
    if change == "code":  # No digest shows this, as none would show an upgrade of this package.
        forward = Backbone.forward
        monkeypatch.setattr(Backbone, "forward", lambda self, x: forward(self, x).relu())
    for file in cache.glob("*/*.pt") if change in ("damage", "truncation") else ():
        content = file.read_bytes()
        file.write_bytes(content[:5000] + (bytes(len(content) - 5000) if change == "damage" else b""))
    matrix, count = work(tmp_path / "second", **changes)
    assert count >= SAMPLES and matrix == work(tmp_path / "off", cache_features=False, **changes)[0]
    assert work(tmp_path / "third", **changes)[1] < UNCACHED


def test_stale_features_are_found_although_the_first_file_is_right(tmp_path, cache):
    matrix, _ = work(tmp_path / "first")
    files = sorted(cache.glob("*/*.pt"), key=lambda file: min(torch.load(file)["keys"]))
    for file in files[1:]:
        data = torch.load(file)
        torch.save(data | {"features": data["features"].roll(1, 0)}, file)
        file.rename(file.with_name(_file_name(file.read_bytes())))
    assert work(tmp_path / "second")[0] == matrix


def test_tf32_does_not_make_the_cache_look_outdated(tmp_path, monkeypatch):
    exact = Backbone.forward

    def with_tf32(self, x):
        return exact(self, x) * (1.01 if torch.backends.cudnn.allow_tf32 and len(x) == 1 else 1)

    monkeypatch.setattr(Backbone, "forward", with_tf32)
    work(tmp_path / "first")
    assert work(tmp_path / "second")[1] < UNCACHED


def test_a_file_that_another_run_deletes_is_computed_again(tmp_path, cache):
    matrix, _ = work(tmp_path / "first")
    file = next(cache.glob("*/*.pt"))
    file.unlink()
    (file.parent / "deleted.pt").symlink_to(file.parent / "nothing")  # It is listed, and cannot be read.
    assert work(tmp_path / "second")[0] == matrix


def test_an_interrupted_pass_goes_on(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(globals(), "limit", [1500])
        work(tmp_path)
    assert work(tmp_path)[1] < SAMPLES - 1300 + UNCACHED


def test_weights_that_change_during_the_run_are_not_looked_up(tmp_path):
    method = {"plugins": [f"{__name__}.Perturb", "GaussianHeadPlugin"]}
    assert work(tmp_path / "on", method)[0] == work(tmp_path / "off", method, cache_features=False)[0]


def test_an_edit_that_the_cache_cannot_see_in_time_is_an_error(tmp_path):
    with pytest.raises(Exception, match=r"edited through \.data"):
        work(tmp_path / "out", {"plugins": [f"{__name__}.PerturbData", "GaussianHeadPlugin"]})


def test_only_a_frozen_module_whose_samples_are_independent_is_a_backbone():
    def backbone_of(*layers):
        model = nn.Sequential(nn.Sequential(*layers).requires_grad_(False), nn.Linear(4, 6))
        return find_frozen_backbone(model, split_blobs().train_stream[0].dataset, torch.device("cpu"))

    assert backbone_of(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 4)) == "0"
    assert backbone_of(nn.Linear(6, 4), nn.BatchNorm1d(4, track_running_stats=False)) is None
    assert find_frozen_backbone(nn.Linear(6, 6), [], torch.device("cpu")) is None


def test_a_default_that_is_written_out_finds_the_same_features(tmp_path):
    work(tmp_path / "first")
    recorded = {"type": f"{__name__}.frozen_model", "scale": 0.3}
    assert work(tmp_path / "again", model=recorded)[1] < UNCACHED
