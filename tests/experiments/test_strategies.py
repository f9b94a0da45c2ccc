import pickletools

import pytest
import torch

from avalanche_subspace.experiments.cli import main
from avalanche_subspace.experiments.config.plan import Options, Run
from avalanche_subspace.experiments.config.schema import load_config
from avalanche_subspace.experiments.config.settings import checked_settings
from avalanche_subspace.experiments.folder import OutputFolder
from avalanche_subspace.experiments.run import execute as runs
from tests.datasets.test_half_first import write_imagenet
from tests.experiments.helpers import USER, curves, outcome, result, run, run_here, write_config

PLUGINS = [
    {"type": "SubspaceProjectionPlugin", "subspace": "bulk", "k": 1, "samples": 4},
    {"type": "HessianSpectrumPlugin", "k": 1, "every": 3, "samples": 4, "tolerance": 0.5},
    {"type": "EOPCPlugin", "epochs": 1, "switch_point": 0.75, "head_start": "trained"},
]


def settings(root, strategy, plugins):
    resnet = {"type": "PODResNet", "blocks": 2, "width": 2, "proxies": 2}
    transformer = {"type": "DyToxTransformer", "image_size": 8, "width": 8, "depth": 1, "heads": 4}
    return {
        "benchmark": {
            "type": "HalfFirstImageNet",
            "root": str(root),
            "classes": 4,
            "steps": 1,
            "image_size": 8,
        },
        "model": transformer if strategy["type"] == "DyTox" else resnet,
        "optimizer": {"type": "SGD", "lr": 0.01, "momentum": 0.9},
        "training": {"train_epochs": 3, "finetune_epochs": 2, "train_mb_size": 6, "exemplars_per_class": 2},
        "methods": {"ours": {"strategy": strategy, "plugins": plugins}},
    }


@pytest.mark.parametrize("strategy", [{"type": "PODNet"}, {"type": "DyTox", "warmup_epochs": 1}], ids=str)
@pytest.mark.slow
def test_a_run_killed_within_an_experience_goes_on_from_its_last_saved_epoch(tmp_path, strategy):
    root = write_imagenet(tmp_path / "data")
    trigger = tmp_path / "trigger"
    folder = "out/ours/seed-0"
    fault = {"type": f"{USER}.Fault", "trigger": str(trigger), "epoch": 1}
    changes = settings(root, strategy, [*PLUGINS, fault])
    assert run(tmp_path / "whole", **changes) == 0
    trigger.write_text("kill")
    assert run(tmp_path / "broken", **changes) == 1
    progress = torch.load(tmp_path / "broken" / folder / "checkpoint.pt", weights_only=True)["progress"]
    assert (progress["experiences"], progress["epochs"]) == (1, 1)
    assert run(tmp_path / "broken", **changes) == 0
    assert outcome(tmp_path / "broken" / folder) == outcome(tmp_path / "whole" / folder)


def test_podnet_aanet_and_every_number_of_steps_share_one_first_experience(tmp_path):
    changes = settings(write_imagenet(tmp_path), {"type": "AANet", "aggregation_lr": 0.1}, PLUGINS[2:])
    changes["training"] |= {"train_epochs": 1, "finetune_epochs": 0}
    alone = tmp_path / "alone"
    assert run(alone, **changes) == 0
    changes["methods"] = {"podnet": {"strategy": "PODNet", "grid": {"benchmark.steps": 2}}} | changes[
        "methods"
    ]
    assert run(tmp_path, share_first_experience=True, **changes) == 0
    assert len(list((tmp_path / "out" / ".first-experiences").iterdir())) == 1
    assert outcome(tmp_path / "out/ours/seed-0") == outcome(alone / "out/ours/seed-0")


def test_checkpoints_name_only_stable_classes(tmp_path):
    changes = settings(write_imagenet(tmp_path), {"type": "AANet"}, PLUGINS[2:])
    config = load_config(write_config(tmp_path, **changes))
    (tmp_path / "ours/seed-0").mkdir(parents=True)
    runs.execute(
        Run("ours", 0, checked_settings(config.settings("ours"), "ours")), Options(OutputFolder(tmp_path))
    )
    content = (
        torch.load(tmp_path / "ours/seed-0/checkpoint.pt", weights_only=True)["pickle"].numpy().tobytes()
    )
    texts = (text for _, text, _ in pickletools.genops(content) if isinstance(text, str))
    modules = {text.removeprefix("avalanche_subspace.") for text in texts if "avalanche_subspace" in text}
    # These names are part of the stored format, so each must stay importable.
    assert modules == {"strategies.aanet", "models.podnet", "plugins.eopc"}


@pytest.mark.parametrize(
    ("name", "method"), [("imagenet100_podnet", "aanet_eopc"), ("imagenet1k_podnet", "podnet_eopc")]
)
def test_the_imagenet_configs_on_a_tiny_folder(tmp_path, name, method):
    tiny = [
        *(f"benchmark.{s}" for s in (f"root={write_imagenet(tmp_path)}", "classes=4", "image_size=16")),
        *(f"training.{s}" for s in ("train_epochs=1", "finetune_epochs=1", "num_workers=0")),
        f"methods.{method}.plugins.0.epochs=1",
        "model.width=4",
        "threads=1",
        "grid={benchmark.steps: 2}",
    ]
    assert main(["run", name, *tiny, "--output", str(tmp_path / "out"), "--methods", method]) == 0
    figures = result(tmp_path / "out" / method / "benchmark.steps=2" / "seed-0")
    assert figures["test_sizes"] == [4, 2, 2]
    assert len(figures["other_classifiers"]["nearest_mean"]["accuracy_matrix"]) == 3


def test_a_scheduler_starts_over_in_each_experience(tmp_path):
    scheduler = {"type": "MultiStepLR", "milestones": [1], "gamma": 0}
    assert run(tmp_path, scheduler=scheduler, training={"train_mb_size": 2000, "train_epochs": 3}) == 0
    [losses] = [
        points for tag, points in curves(tmp_path / "out/naive/seed-0").items() if "Loss_Epoch" in tag
    ]
    for first, second, third in torch.tensor(losses)[:, 1].view(3, 3).tolist():
        assert first > second + 1e-3
        assert third == pytest.approx(second, rel=1e-5)


def test_a_scheduler_is_refused_where_the_strategy_has_its_own(tmp_path, capsys):
    changes = settings(write_imagenet(tmp_path), {"type": "PODNet"}, [])
    assert run(tmp_path, scheduler={"type": "StepLR", "step_size": 1}, **changes) == 2
    assert "PODNet has a schedule of its own" in capsys.readouterr().err


def test_a_run_keeps_and_records_the_precision_that_it_began_in(tmp_path, monkeypatch):
    answers = iter([None])
    monkeypatch.setattr(
        "avalanche_subspace.strategies.base.fast_dtype", lambda _: next(answers, torch.bfloat16)
    )
    folder = run_here(tmp_path, **settings(write_imagenet(tmp_path), {"type": "PODNet"}, []))
    assert result(folder.path)["hardware"]["precision"] == "float32"
