"""What a config can add to training: clipping, accumulation, schedules, stopping, loggers and baselines."""

import csv
import multiprocessing
import os
import re

import numpy as np
import pytest
import torch

from avalanche_subspace.datasets import SplitDigits
from avalanche_subspace.experiments.run import progress_printer
from avalanche_subspace.models import MLP
from avalanche_subspace.strategies.loading import Batches
from tests.experiments.helpers import curves, outcome, result, run, run_here
from tests.helpers import all_samples, seed_everything
from tests.plain import flat


def weights(folder):
    return torch.cat([tensor.flatten() for tensor in torch.load(folder.weights, weights_only=True).values()])


def untrained():
    seed_everything(0)
    return MLP(input_size=64, width=8)


def test_accumulation_gives_the_weights_of_the_larger_batch(tmp_path):
    shared = {
        "optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
        "clip_gradient_norm": 0.3,
    }
    whole = run_here(tmp_path / "a", training={"train_mb_size": 96}, **shared)
    torch.testing.assert_close(weights(run_here(tmp_path / "b", accumulate=3, **shared)), weights(whole))


def test_clipping_bounds_the_step(tmp_path):
    one_step = {"benchmark": {"type": "SplitDigits", "n_experiences": 1}, "training": {"train_mb_size": 2000}}
    folder = run_here(tmp_path, clip_gradient_norm=0.01, **one_step)
    assert (weights(folder) - flat(untrained())).norm() == pytest.approx(0.1 * 0.01, rel=1e-3)


@pytest.mark.parametrize("validation", [0, 0.2])
def test_a_plateau_lowers_the_rate_and_each_experience_starts_over(tmp_path, validation):
    scheduler = {"type": "ReduceLROnPlateau", "patience": 0, "threshold": 0.99, "factor": 0.5}
    folder = run_here(
        tmp_path,
        scheduler=scheduler,
        validation=validation,
        training={"train_mb_size": 999, "train_epochs": 3},
    )
    assert [rate for _, rate in curves(folder.path)["Schedule/lr"]] == pytest.approx([0.1, 0.05, 0.025] * 3)


def test_early_stopping_ends_with_the_best_epoch_on_validation_data(tmp_path):
    shared = {"validation": 0.2, "benchmark": {"type": "SplitDigits", "n_experiences": 1}}
    training = {"train_mb_size": 200, "train_epochs": 9}
    stopped = run_here(
        tmp_path / "a", early_stopping={"patience": 2, "margin": 9}, training=training, **shared
    )
    assert len(curves(stopped.path)["Validation/loss"]) == 3
    assert torch.equal(
        weights(stopped), weights(run_here(tmp_path / "b", training={"train_mb_size": 200}, **shared))
    )
    # A stop in the last epoch must not skip the next experience.
    last = run_here(
        tmp_path / "c",
        early_stopping={"patience": 1, "margin": 9},
        validation=0.2,
        training=training | {"train_epochs": 2},
    )
    assert len(curves(last.path)["Validation/loss"]) == 6


def test_forward_transfer_is_measured_against_the_untrained_model(tmp_path):
    measured = run_here(tmp_path / "a", forward_transfer=True)
    plain = run_here(tmp_path / "b")
    model = untrained()
    matrix = result(measured.path)["accuracy_matrix"]
    samples = [all_samples(e.dataset) for e in SplitDigits(3, first_experience_classes=6, seed=0).test_stream]
    gains = [
        matrix[i - 1][i] - (model(samples[i][0]).argmax(dim=1) == samples[i][1]).double().mean()
        for i in (1, 2)
    ]
    assert result(measured.path)["forward_transfer"] == pytest.approx(sum(gains).item() / 2)
    assert outcome(measured.path) == outcome(plain.path)


def test_csv_and_text_loggers(tmp_path):
    folder = run_here(tmp_path, loggers=["CSVLogger", "TextLogger"])
    with (folder.logs / "0" / "eval_results.csv").open() as file:
        logged = [float(row["eval_accuracy"]) for row in csv.DictReader(file)]
    assert logged == pytest.approx(
        [a for row in result(folder.path)["accuracy_matrix"] for a in row], abs=1e-4
    )
    assert "Top1_Acc_Stream" in (folder.logs / "0" / "log.txt").read_text()


@pytest.mark.slow
def test_weights_and_biases_offline(tmp_path):
    logger = {"type": "WandBLogger", "project_name": "mine", "params": {"mode": "offline"}}
    assert run(tmp_path, loggers=[logger]) == 0
    [file] = (tmp_path / "out").glob("naive/seed-0/logs/0/wandb/offline-run-*/*.wandb")
    accuracy = result(tmp_path / "out/naive/seed-0")["average_accuracy"]
    assert (
        b"Comparison/average_accuracy" in file.read_bytes()
        and str(accuracy)[:8].encode() in file.read_bytes()
    )


@pytest.mark.parametrize(
    "strategy",
    [
        {"type": "AGEM", "patterns_per_exp": 10},
        {"type": "GEM", "patterns_per_exp": 10},
        {"type": "BiC", "mem_size": 100, "stage_2_epochs": 2},
        {"type": "SCR", "mem_size": 40, "batch_size_mem": 10, "temperature": 0.2},
    ],
    ids=lambda strategy: strategy["type"],
)
def test_avalanches_baselines_run_from_a_config_on_our_cnn(tmp_path, strategy):
    model = {"type": "CNN", "channels": 1, "image_size": 8, "width": 8}
    assert run(tmp_path, "training.train_epochs=6", model=model, methods={"a": {"strategy": strategy}}) == 0
    assert result(tmp_path / "out/a/seed-0")["accuracy_matrix"][0][0] > 0.25


def test_a_long_run_says_how_far_it_is(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress_printer, "INTERVAL_SECONDS", 0)
    run_here(tmp_path, training={"train_mb_size": 200, "train_epochs": 2})
    shares = [
        int(s)
        for s in re.findall(
            r"epoch \d/2, (\d+)% of the run, about \d+:\d\d:\d\d left", capsys.readouterr().err
        )
    ]
    assert shares == sorted(shares) and shares[-1] == 100 and len(shares) > 10


@pytest.mark.slow
def test_workers_that_are_not_forked_serve_one_pass_after_another(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    workers = set()
    for experience in SplitDigits(2).train_stream:
        dataset = experience.dataset.replace_current_transform_group((lambda x: x * 0 + os.getpid(), None))
        x, y, _ = map(torch.cat, zip(*Batches(dataset, 200, torch.device("cpu"), workers=1), strict=True))
        assert y.tolist() == list(dataset.targets)
        workers.update(x.unique().tolist())
    assert len(workers) == 1 and os.getpid() not in workers


@pytest.mark.filterwarnings("error::avalanche_subspace.datasets.splits.DataWarning")
def test_a_run_does_not_repeat_the_notes_on_its_data(tmp_path):
    for day, labels in enumerate(([0, 1, 2], [1, 2])):
        np.savez(
            tmp_path / f"day{day}.npz",
            x=np.random.default_rng(day).random((10 * len(labels), 64)),
            y=labels * 10,
        )
    assert run_here(tmp_path, benchmark={"type": "DomainNpz", "root": str(tmp_path)}).is_finished()
