"""``load_model`` gives the model that was scored, and runs nothing from the folder."""

import pickle
import shutil
import sys

import numpy as np
import pytest
import torch
import yaml
from avalanche.core import SupervisedPlugin
from avalanche.models import avalanche_forward
from torch import nn

from avalanche_subspace import load_model, strategies
from avalanche_subspace.experiments.config.plan import expand
from avalanche_subspace.experiments.config.schema import load_config
from avalanche_subspace.experiments.launch.check import check_names
from avalanche_subspace.experiments.run.checkpoint import as_tensor
from avalanche_subspace.experiments.run.streams import build_streams
from tests.experiments.helpers import result, run_here
from tests.helpers import all_samples
from tests.plugins.test_every_strategy import ARGUMENTS, STRATEGIES

# These strategies download a backbone, train no classifier, or need an argument that a config cannot hold.
UNNAMEABLE = {
    "AR1",
    "ExpertGateStrategy",
    "LearningToPrompt",
    "AETraining",
    "VAETraining",
    "GenerativeReplay",
}
IMAGES = {"type": "tests.experiments.tiny_images.stream"}
TASKS = {"type": "SplitDigits", "n_experiences": 2, "return_task_id": True}
SHORT = {"finetune_epochs": 1, "exemplars_per_class": 2}
POD = {"benchmark": IMAGES, "model": {"type": "PODResNet", "blocks": 2, "width": 2, "proxies": 2}}
OWN = {
    "PODNet": POD | {"strategy": SHORT | {"evaluation": "nearest_mean"}},
    "AANet": POD | {"strategy": SHORT},
    "DyTox": POD
    | {
        "strategy": SHORT | {"warmup_epochs": 0},
        "model": {"type": "DyToxTransformer", "image_size": 8, "width": 8, "depth": 1, "heads": 4},
    },
    "PNNStrategy": {
        "benchmark": TASKS,
        "model": {"type": "PNN", "in_features": 64, "hidden_features_per_column": 8},
    },
    "PackNet": {"benchmark": TASKS, "model": {"type": f"{__name__}.packed"}},
    "FeatureReplay": {"model": {"type": f"{__name__}.with_features"}},
    "LFL": {"model": {"type": "SimpleMLP", "input_size": 64, "hidden_size": 8}},
    "CoPE": {
        "strategy": {"n_classes": 10, "p_size": 10, "mem_size": 20, "train_epochs": 1},
        "benchmark": {"type": "SplitDigits", "n_experiences": 2, "fixed_class_order": list(range(10))},
    },
    "GSS_greedy": {"strategy": {"input_size": [1, 8, 8], "mem_size": 100}},
    "ER_AML": {"strategy": {"mem_size": 400}},
    "ICaRL": {"strategy": {"memory_size": 20}},
    "BiC": {"strategy": {"mem_size": 100, "stage_2_epochs": 5}},
}


def packed():
    from avalanche.models.packnet import PackNetModel

    return PackNetModel(nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 5)))


def with_features():
    from avalanche.models import FeatureExtractorModel

    return FeatureExtractorModel(nn.Sequential(nn.Flatten(), nn.Linear(64, 8)), nn.Linear(8, 10))


class Odd(nn.Module):
    """A model with attributes that are not tensors: a NumPy array and a lambda."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 10)
        self.order = np.random.permutation(64)
        self.run = lambda x: self.layer(x[:, self.order])

    def forward(self, x):
        return self.layer(x.flatten(1)[:, self.order]) if callable(self.run) else None


class Reversing(SupervisedPlugin):
    def after_eval_forward(self, strategy, **_):
        strategy.mb_output = -strategy.mb_output


def assert_gives_the_reported_accuracy(folder, config):
    [only] = check_names(expand(load_config(config)))
    model = load_model(folder.path)
    accuracies = []
    for experience in build_streams(only.settings.benchmark, 0).test:
        x, y = all_samples(experience.dataset)
        logits = avalanche_forward(model, x, torch.full_like(y, experience.task_label))
        accuracies.append((logits.argmax(dim=1) == y).double().mean().item())
    assert accuracies == pytest.approx(result(folder.path)["accuracy_matrix"][-1])


@pytest.mark.parametrize("name", sorted({*STRATEGIES, *strategies.__all__} - UNNAMEABLE))
def test_every_strategy(tmp_path, name):
    changes = dict(OWN.get(name, {}))
    strategy = {"type": name} | ARGUMENTS.get(name, {}) | changes.pop("strategy", {})
    folder = run_here(tmp_path, methods={"a": {"strategy": strategy}}, **changes)
    assert_gives_the_reported_accuracy(folder, tmp_path / "config.yml")


def test_a_model_with_a_function_and_an_array(tmp_path):
    assert_gives_the_reported_accuracy(
        run_here(tmp_path, model={"type": f"{__name__}.Odd"}), tmp_path / "config.yml"
    )


def test_predictions_that_a_plugin_has_changed_are_not_passed_off(tmp_path):
    folder = run_here(tmp_path, methods={"a": {"plugins": [f"{__name__}.Reversing"]}})
    with pytest.raises(ValueError, match="more than its model's tensors"):
        load_model(folder.path)


def test_nothing_in_the_folder_runs(tmp_path, monkeypatch):
    folder = run_here(tmp_path)
    marker = tmp_path / "marker"

    class Payload:
        def __reduce__(self):
            return shutil.copy, (__file__, str(marker))

    for file in (folder.model, folder.checkpoint):
        torch.save(torch.load(file) | {"pickle": as_tensor(pickle.dumps(Payload()))}, file)
    assert_gives_the_reported_accuracy(folder, tmp_path / "config.yml")
    (tmp_path / "out" / "comparison.json").write_text('{"format_version": 1}')
    (tmp_path / "out" / "theirs.py").write_text(f"open({str(marker)!r}, 'w').close()")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    for model, words in (
        ({"type": "out.theirs.Net"}, "never run"),
        ({"type": "shutil.copy", "src": __file__, "dst": str(marker)}, "would call shutil.copy"),
    ):
        folder.config.write_text(yaml.safe_dump(yaml.safe_load(folder.config.read_text()) | {"model": model}))
        with pytest.raises(ValueError, match=words):
            load_model(folder.path)
    assert not marker.exists()
