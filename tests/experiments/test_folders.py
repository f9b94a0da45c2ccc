"""The runner spares the user's files, keeps comparisons apart, and resumes only unchanged runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from avalanche_subspace import compare, load_model, load_results
from avalanche_subspace.datasets import SplitNpz
from avalanche_subspace.experiments.cli import main
from tests.experiments.helpers import BASE, outcome, run
from tests.experiments.test_report import store
from tests.helpers import all_samples

RUN = Path("out/naive/seed-0")
NAMES = ["ant", "bee", "cat", "dog"]


def write_data(folder, shift=0):
    folder.mkdir(exist_ok=True)
    y = np.arange(80) % 4
    np.savez(
        folder / "d.npz", x=np.eye(4)[y] + np.random.RandomState(0).rand(80, 4) + shift, y=np.array(NAMES)[y]
    )
    benchmark = {"type": "SplitNpz", "path": str(folder / "d.npz"), "n_experiences": 2}
    return {"benchmark": benchmark, "model": {"type": "MLP", "input_size": 4, "width": 8, "classes": None}}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    assert run(folder, **write_data(folder)) == 0
    return folder


@pytest.fixture
def moved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "elsewhere")


def test_a_moved_project_with_damaged_files_ends_as_it_did(original, moved):
    (moved / RUN / "result.json").write_text('{"format_ver')
    (moved / RUN / "events.out.tfevents.0").unlink()
    assert run(moved, "optimizer.momentum=0", "training.eval_mb_size=7", **write_data(moved)) == 0
    assert outcome(moved / RUN) == outcome(original / RUN)


def test_changed_data_of_the_same_size_is_refused(moved, capsys):
    assert run(moved, "--seeds", "1", **write_data(moved, shift=1)) == 2
    assert "the data has changed" in capsys.readouterr().err


def test_changed_code_is_refused_and_a_new_comment_is_not(tmp_path, capsys):
    code = "from torch import nn\nfrom parts_of_net import WIDTH\n"
    code += "def net():\n return nn.Sequential(nn.Flatten(), nn.Linear(64, WIDTH))\n"
    for width, addition, status in (("10", "", 0), ("10", "\n# Later.", 0), ("1_1", "", 2)):
        (tmp_path / "parts_of_net.py").write_text(f"WIDTH = {width}")
        (tmp_path / "my_net.py").write_text(code + addition)
        assert run(tmp_path, model="my_net.net") == status
    assert "the code of parts_of_net has changed" in capsys.readouterr().err


def test_an_edited_report_is_not_overwritten(moved, capsys):
    with (moved / "out" / "report.md").open("a") as file:
        file.write("My own notes")
    assert main(["report", str(moved / "out")]) == 2
    assert "has been edited" in capsys.readouterr().err
    assert (moved / "out" / "report.md").read_text().endswith("My own notes")


@pytest.mark.parametrize("name", ["report.md", "table.csv", "figures/accuracy.png"])
def test_a_users_file_is_not_overwritten(tmp_path, name):
    store(tmp_path, "a", 0, 0.5)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert main(["report", str(tmp_path)]) == 2
    assert (tmp_path / name).read_text() == "mine" and not (tmp_path / "table.tex").exists()


def test_two_comparisons_are_not_merged(moved, capsys):
    shutil.copytree(moved / "out", moved / "second")
    assert main(["report", str(moved)]) == 2
    assert f"{moved / 'out'}, {moved / 'second'}" in capsys.readouterr().err
    copied = shutil.copytree(moved / RUN, moved / "out/naive/seed-1")
    (copied / "config.yaml").write_text((copied / "config.yaml").read_text().replace("lr: 0.1", "lr: 0.7"))
    (copied / "result.json").write_text(
        json.dumps(json.loads((copied / "result.json").read_text()) | {"seed": 1})
    )
    assert main(["report", str(moved / "out")]) == 2
    assert "optimizer.lr is 0.1 in one and 0.7" in capsys.readouterr().err


def test_the_report_and_the_config_say_what_ran(original):
    report = (original / "out" / "report.md").read_text()
    assert all(
        words in report
        for words in ("Benchmark: SplitNpz(", "Scenario: class-incremental", "Method naive: Naive")
    )
    assert yaml.safe_load((original / RUN / "config.yaml").read_text())["model"]["depth"] == 2


def test_every_method_is_in_a_figure(tmp_path):
    for index in range(21):
        store(tmp_path, f"m{index}", 0, 0.5)
    assert main(["report", str(tmp_path)]) == 0
    assert "part 2 of 2](figures/accuracy-2.png)" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("lost", [[], ["model.pt"], ["model.pt", "checkpoint.pt"]], ids=str)
def test_the_loaded_model_gives_the_reported_accuracy(moved, lost):
    for name in lost:
        (moved / RUN / name).unlink()
    model = load_model(moved / RUN)
    [row] = load_results(moved / "out").to_dict("records")
    x, y = map(
        torch.cat,
        zip(*(all_samples(e.dataset) for e in SplitNpz(moved / "d.npz", 2, seed=0).test_stream), strict=True),
    )
    assert (model.class_names, model.training) == (NAMES, False)
    assert (model(x).argmax(dim=1) == y).double().mean() == pytest.approx(row["final_accuracy"])


@pytest.mark.slow
def test_compare_from_python(tmp_path):
    from avalanche_subspace.models import MultiHeadMLP

    config = (
        BASE | write_data(tmp_path) | {"model": {"type": MultiHeadMLP, "input_size": 4}, "validation": 0.2}
    )
    overrides = {
        "benchmark.return_task_id": True,
        "benchmark.fixed_class_order": [3, 0, 1, 2],
        "grid": {"optimizer.lr": np.array([0.1, 0.2])},
    }
    table = compare(config, tmp_path / "out", overrides=overrides, seeds=[4])
    assert table[["seed", "optimizer.lr"]].to_numpy().tolist() == [[4, 0.1], [4, 0.2]]
    assert table["validation_average_accuracy"].notna().all()
    assert load_model(table["folder"][0]).class_names == [["dog", "ant"], ["bee", "cat"]]
    with pytest.raises(ValueError, match="Did you mean 'lr'"):
        compare(config, tmp_path / "other", overrides={"optimizer.lrr": 1})
