"""Runs in two gloo processes, against the same runs in one."""

import json

import pytest
import torch

from avalanche_subspace.experiments.cli import main
from avalanche_subspace.experiments.launch.sweep import sweep
from avalanche_subspace.experiments.request import Request
from tests.datasets.test_half_first import write_imagenet
from tests.experiments.helpers import REPLAY, USER, curves, result, run, write_config
from tests.helpers import torchrun

IDENTICAL = f"{USER}.AssertSynchronised"
TRACKER = {"type": "avalanche_subspace.curvature.Tracker", "mixed_precision": False}
PROJECTION = {
    "type": "SubspaceProjectionPlugin",
    "subspace": "bulk",
    "k": 2,
    "samples": 50,
    "solver": TRACKER,
}
SPECTRUM = {"type": "HessianSpectrumPlugin", "k": 2, "every": 20, "samples": 50, "tolerance": 1e-4}
EOPC = {"type": "EOPCPlugin", "epochs": 1, "radius": 0.1, "switch_point": 0.75, "head_start": "trained"}
PROTECTION, PATH = (
    {"type": name, "samples": 150} for name in ("SubspaceProtectionPlugin", "CurvaturePathPlugin")
)
FIXED_HEAD = {"classes": 10}

STOCK = {
    "naive": {},
    "replay": {"strategy": REPLAY, "training": {"eval_every": 1}},
    "cumulative": {"strategy": "Cumulative"},
    "joint": {"strategy": "JointTraining"},
    "ewc": {"strategy": {"type": "EWC", "ewc_lambda": 1}},
    "si": {"strategy": {"type": "SynapticIntelligence", "si_lambda": 0.1, "eps": 0.1}},
    "mas": {"strategy": "MAS"},
    "lwf": {"strategy": {"type": "LwF", "alpha": 1, "temperature": 2}},
    "agem": {"strategy": {"type": "AGEM", "patterns_per_exp": 20, "sample_size": 8}, "model": FIXED_HEAD},
    "gdumb": {"strategy": {"type": "GDumb", "mem_size": 40}},
    "der": {"strategy": {"type": "DER", "mem_size": 40}, "model": FIXED_HEAD},
    "er_ace": {"strategy": {"type": "ER_ACE", "mem_size": 40}},
    "icarl": {"strategy": {"type": "ICaRL", "memory_size": 40}, "model": FIXED_HEAD},
    "scr": {"strategy": {"type": "SCR", "mem_size": 40}, "model": FIXED_HEAD},
    "summed": {"criterion": {"type": "CrossEntropyLoss", "reduction": "sum"}, "optimizer": {"lr": 0.003}},
    "updates": {"accumulate": 3, "clip_gradient_norm": 0.5},
    "protection": {"plugins": [PROTECTION]},
    "compact": {"plugins": [PROTECTION | {"rank": 4}], "model": {"width": 510}},
    "gpm": {"plugins": ["GPMPlugin"]},
    "path": {"plugins": [PATH]},
    "hessian": {"plugins": [PROJECTION, SPECTRUM]},
    "eopc": {"strategy": REPLAY, "plugins": [EOPC]},
    "eopc_curvature": {"strategy": REPLAY, "plugins": [{"type": "EOPCPlugin", "family": "curvature"}]},
}
IDLE_HEADS = {"optimizer": {"momentum": 0.9, "weight_decay": 0.01}}
TASKS = {
    "idle_heads": IDLE_HEADS | {"plugins": [PROTECTION]},
    "penalised_heads": IDLE_HEADS | {"strategy": {"type": "EWC", "ewc_lambda": 1}},
    "eopc": {"strategy": REPLAY, "plugins": [EOPC]},
    "trunks": {"strategy": REPLAY, "model": {"type": f"{USER}.Trunks"}},
}
OURS = {"train_epochs": 2, "finetune_epochs": 1, "exemplars_per_class": 2, "mixed_precision": False}
RESNET = {"type": "PODResNet", "blocks": 2, "width": 2, "proxies": 2}
TRANSFORMER = {
    "type": "DyToxTransformer",
    "image_size": 8,
    "width": 8,
    "depth": 1,
    "heads": 4,
    "drop_path": 0,
}
IMAGES = {
    "batch_norm": {"model": {"type": f"{USER}.normalised"}, "plugins": [PATH]},
    "podnet": {"strategy": {"type": "PODNet"} | OURS, "model": RESNET, "plugins": [EOPC]},
    "aanet": {"strategy": {"type": "AANet", "aggregation_lr": 0.1} | OURS, "model": RESNET},
    "dytox": {"strategy": {"type": "DyTox", "warmup_epochs": 1} | OURS, "model": TRANSFORMER},
}
COMPARISONS = {
    # The batches are odd, and some have one sample.
    "stock": {"methods": STOCK, "training": {"train_mb_size": 71, "eval_mb_size": 11}},
    "tasks": {
        "methods": TASKS,
        "benchmark": {"type": "SplitDigits", "n_experiences": 2, "return_task_id": True},
        "model": {"type": "MultiHeadMLP", "input_size": 64, "width": 8},
    },
    "images": {
        "methods": IMAGES,
        "benchmark": {"type": "tests.experiments.tiny_images.stream"},
        "optimizer": {"type": "SGD", "lr": 0.01},
        "training": {"train_mb_size": 15},
        "share_first_experience": True,
    },
}


def weights(folder):
    return torch.load(folder / "weights.pt", weights_only=True)


def assert_same_run(folder, reference):
    torch.testing.assert_close(
        weights(folder), weights(reference), atol=2e-5, rtol=1e-4, msg=lambda m: f"{folder}: {m}"
    )
    assert result(folder)["accuracy_matrix"] == result(reference)["accuracy_matrix"], folder
    ours = curves(folder)
    theirs = curves(reference)
    assert ours.keys() == theirs.keys()
    for tag in ours.keys() - {"Comparison/seconds", "Hessian/residual"}:
        torch.testing.assert_close(ours[tag], theirs[tag], atol=1e-3, rtol=1e-3, msg=f"{folder}: {tag}")


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPARISONS)
def test_two_processes_under_torchrun_compute_what_one_does(tmp_path, name):
    changes = COMPARISONS[name]
    methods = {
        key: m | {"plugins": [*m.get("plugins", []), IDENTICAL]} for key, m in changes["methods"].items()
    }
    config = write_config(tmp_path, **changes | {"methods": methods})
    torchrun(2, "-m", "avalanche_subspace", "run", config, "--output", tmp_path / "two")
    assert main(["run", str(config), "--output", str(tmp_path / "one")]) == 0
    for method in methods:
        assert_same_run(tmp_path / "two" / method / "seed-0", tmp_path / "one" / method / "seed-0")
    assert "in each of 2 processes" in (tmp_path / "two/report.md").read_text()


@pytest.mark.slow
def test_a_failure_in_one_process_ends_all_and_any_number_goes_on(tmp_path):
    trigger = tmp_path / "trigger"
    folder = tmp_path / "out/ours/seed-0"
    plugins = [PROTECTION, {"type": f"{USER}.LastRankFault", "trigger": str(trigger)}]
    changes = {"methods": {"ours": {"strategy": REPLAY, "plugins": plugins}}}
    assert run(tmp_path / "whole", **changes) == 0
    for order, error in (
        ("lost", "process 1: KeyError: 'lost'"),
        ("kill", "the process ended with status -9"),
    ):
        trigger.write_text(order)
        assert run(tmp_path, "--processes", "2", **changes) == 1
        assert json.loads((folder / "failure.json").read_text())["error"].startswith(error)
        assert torch.load(folder / "checkpoint.pt", weights_only=True)["progress"]["experiences"] == 1
    assert run(tmp_path, "--processes", "3", **changes) == 0
    assert_same_run(folder, tmp_path / "whole/out/ours/seed-0")


@pytest.mark.slow
def test_a_slurm_job_shares_its_batches_with_dropout_and_loader_workers(tmp_path):
    pytest.importorskip("submitit")
    benchmark = {"type": "HalfFirstImageNet", "root": str(write_imagenet(tmp_path)), "classes": 4, "steps": 1}
    method = {
        "strategy": {"type": "DyTox", "warmup_epochs": 1, "num_workers": 1, "train_mb_size": 3} | OURS,
        "plugins": [IDENTICAL, {"type": f"{USER}.BatchSizeLog", "file": str(tmp_path / "rows")}],
    }
    config = write_config(
        tmp_path,
        benchmark=benchmark | {"image_size": 8},
        model=TRANSFORMER | {"drop_path": 0.3, "depth": 2},
        training={},
        methods={"ours": method},
    )
    assert sweep(Request(config, tmp_path / "out", processes=2, cluster="local")) == []
    assert result(tmp_path / "out/ours/seed-0")["test_sizes"] == [4, 4]
    assert all(int((tmp_path / f"rows{rank}").read_text()) < 3 for rank in (0, 1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"methods": {"m": {"strategy": {"type": "MIR", "mem_size": 9, "subsample": 9}}}},
            "MIRPlugin cannot run",
        ),
        ({"methods": {"m": {"strategy": "MER"}}}, "MER cannot run in several processes"),
        ({"compile": True}, "compile: a compiled model"),
    ],
)
def test_what_cannot_be_split_is_refused_before_training(tmp_path, capsys, changes, message):
    assert run(tmp_path, "--processes", "2", **changes) == 2
    assert message in capsys.readouterr().err
