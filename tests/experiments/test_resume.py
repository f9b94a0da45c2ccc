import os
import random
import shutil
import signal
import subprocess
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from filelock import FileLock

from avalanche_subspace.experiments.cli import main
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.run import checkpoint
from tests.experiments.helpers import COMMAND, OURS, REPLAY, USER, outcome, result, run, write_config
from tests.experiments.test_runs import BASELINES

RUN = Path("out", "ours", "seed-0")


def settings(folder, strategy=REPLAY, plugins=OURS):
    fault = {"type": f"{USER}.Fault", "trigger": str(folder / "trigger")}
    return {
        "benchmark": {"type": "SplitDigits", "n_experiences": 5},
        "model": f"{USER}.Net",
        "optimizer": {"type": "Adam", "lr": 0.01},
        "training": {"train_mb_size": 32, "train_epochs": 3},
        "methods": {"ours": {"strategy": strategy, "plugins": [*plugins, fault]}},
    }


@pytest.fixture(scope="module")
def unbroken_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert run(folder, **settings(folder)) == 0
    return folder / RUN


@pytest.fixture(scope="module")
def unbroken(unbroken_folder):
    return outcome(unbroken_folder)


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


@pytest.mark.parametrize("name", ["cumulative", "ewc", "si", "lwf", "agem", "er_ace", "der", "icarl"])
@pytest.mark.slow
def test_every_baseline_resumes_after_a_kill_in_its_second_experience(tmp_path, name):
    whole = tmp_path / "whole"
    broken = tmp_path / "broken"
    assert run(whole, **settings(whole, BASELINES[name], [])) == 0
    broken.mkdir()
    (broken / "trigger").write_text("kill")
    assert [run(broken, **settings(broken, BASELINES[name], [])) for _ in range(2)] == [1, 0]
    assert outcome(broken / RUN) == outcome(whole / RUN)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_kills_at_random_moments(tmp_path, unbroken, unbroken_folder, seed):
    moments = random.Random(seed)
    statuses = []
    length = result(unbroken_folder)["seconds"]

    def worker():
        for child in psutil.Process().children(recursive=True):
            try:
                if any(Path(file.path).parent == tmp_path / RUN for file in child.open_files()):
                    return child
            except psutil.Error:
                continue
        return None

    def kill_soon(delay):
        wait_for(lambda: ended.is_set() or worker())
        if not ended.wait(delay) and (victim := worker()):
            victim.kill()

    # The first comes early enough to hit whatever the machine's speed.
    for latest in (0.2, 0.6, 0.6, 0.6):
        ended = threading.Event()
        killer = threading.Thread(target=kill_soon, args=[length * moments.uniform(0, latest)])
        killer.start()
        statuses.append(run(tmp_path, **settings(tmp_path)))
        ended.set()
        killer.join()
    assert 1 in statuses
    assert run(tmp_path, **settings(tmp_path)) == 0
    assert outcome(tmp_path / RUN) == unbroken


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
@pytest.mark.slow
def test_the_command_itself_is_stopped(tmp_path, unbroken, number, status):
    config = write_config(tmp_path, **settings(tmp_path))
    command = [*COMMAND, "run", str(config), "--output", str(tmp_path / "out")]
    # A shell's background jobs inherit an ignored SIGINT, which a command in a terminal does not have.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=heed
    ) as process:
        wait_for((tmp_path / RUN / "checkpoint.pt").exists)
        time.sleep(random.Random(number).uniform(0, 0.1))
        # Ctrl-C reaches the whole group. A kill reaches the parent alone, and its workers must follow.
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == status
    assert not (tmp_path / RUN / "result.json").exists()
    assert run(tmp_path, **settings(tmp_path)) == 0
    assert outcome(tmp_path / RUN) == unbroken


@pytest.mark.parametrize("room", [4_000, 30_000], ids=["in the events", "in the checkpoint"])
@pytest.mark.slow
def test_a_full_disk(tmp_path, unbroken, room, capsys):
    (tmp_path / "trigger").write_text(str(room))
    assert run(tmp_path, **settings(tmp_path)) == 1
    assert "File too large" in capsys.readouterr().err
    assert torch.load(tmp_path / RUN / "checkpoint.pt", weights_only=True)["progress"]["experiences"] == 1
    assert run(tmp_path, **settings(tmp_path)) == 0
    assert outcome(tmp_path / RUN) == unbroken


def test_a_checkpoint_does_not_carry_the_data_and_notices_other_data(tmp_path, capsys):
    x = np.random.rand(8000, 64).astype(np.float32)
    y = np.arange(8000) % 6
    np.savez(tmp_path / "data.npz", x=x, y=y)
    benchmark = {"type": "SplitNpz", "path": str(tmp_path / "data.npz"), "n_experiences": 3}
    changes = {"benchmark": benchmark, "methods": {"ours": {"strategy": REPLAY, "plugins": OURS}}}
    assert run(tmp_path, **changes) == 0
    assert (tmp_path / RUN / "checkpoint.pt").stat().st_size < x.nbytes / 10
    (tmp_path / RUN / "result.json").unlink()
    np.savez(tmp_path / "data.npz", x=x[60:], y=y[60:])
    assert run(tmp_path, **changes) == 2
    assert "the data has changed" in capsys.readouterr().err


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_finished_runs_are_skipped_and_new_ones_may_join(tmp_path):
    assert run(tmp_path) == 0
    before = files(tmp_path / "out" / "naive" / "seed-0")
    assert run(tmp_path, seeds=[0, 1], threads=2, methods={"naive": {}, "more": {"strategy": REPLAY}}) == 0
    assert files(tmp_path / "out" / "naive" / "seed-0") == before
    assert len(list((tmp_path / "out").glob("*/*/result.json"))) == 4


def test_a_changed_config_is_refused(tmp_path, capsys):
    assert run(tmp_path) == 0
    before = files(tmp_path / "out")
    for arguments, change in (
        (["optimizer.lr=0.2"], "optimizer.lr was 0.1 and is now 0.2"),
        (["optimizer.lr=0.2", "--seeds", "5"], "optimizer.lr was 0.1"),
        (["optimizer.lr=0.2", "methods.other={}", "--methods", "other"], "optimizer.lr was 0.1"),
        (["methods={other: {}}", "benchmark.seed=4"], "benchmark.seed was 0"),
        (["grid={optimizer.lr: [0.1, 0.2]}"], "naive ran without a grid"),
    ):
        assert run(tmp_path, *arguments) == 2
        message = capsys.readouterr().err
        assert change in message
        assert "Choose another --output" in message
    assert files(tmp_path / "out") == before


def test_a_users_own_report_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "report.md").write_text("mine")
    assert run(tmp_path) == 2
    assert "would be overwritten" in capsys.readouterr().err
    assert files(tmp_path / "out") == {tmp_path / "out" / "report.md": b"mine"}


def test_a_refused_config_leaves_no_folder(tmp_path):
    assert run(tmp_path, "model.input_size=3") == 2
    assert not (tmp_path / "out").exists()


def test_a_second_command_in_the_same_folder_is_refused(tmp_path, capsys):
    with FileLock(tmp_path / "out" / ".lock"):
        assert run(tmp_path) == 2
    assert "Another run is writing" in capsys.readouterr().err
    assert not (tmp_path / "out" / "naive").exists()


def test_a_stored_run_of_format_1_opens_and_goes_on(tmp_path):
    """Never regenerate this fixture: it stands for what users have on disk."""
    shutil.copytree(Path(__file__).parent / "stored_run_1", tmp_path, dirs_exist_ok=True)
    finished = tmp_path / "ours" / "seed-0"
    stopped = tmp_path / "ours" / "seed-1"
    stored = torch.load(stopped / "checkpoint.pt", weights_only=True)["progress"]["matrices"]["test"]["main"]
    assert main(["report", str(tmp_path)]) == 0
    assert f"{100 * result(finished)['average_accuracy']:.2f}" in (tmp_path / "report.md").read_text()
    assert torch.load(finished / "weights.pt", weights_only=True)["classifier.weight"].shape == (10, 8)

    assert main(["run", str(stopped / "config.yaml"), "--output", str(tmp_path)]) == 0
    _, matrix, logged = outcome(stopped)
    assert (len(stored), matrix[:2]) == (2, stored)
    for tag in (
        "Comparison/average_max_forgetting",
        "EOPC/relative_weight_change",
        "MaxForgetting/eval_phase/test_stream",
    ):
        assert [step for step, _ in logged[tag]] == [1, 2]
    assert logged["Hessian_overlap_top/Exp000"][-1][0] == logged["Hessian_overlap_top/Exp002"][-1][0]


def test_a_sound_checkpoint_that_cannot_be_loaded_is_not_called_damaged(tmp_path, monkeypatch):
    def without_memory(*_, **__):
        raise MemoryError

    file = tmp_path / "checkpoint.pt"
    torch.save({}, file)
    monkeypatch.setattr(torch, "load", without_memory)
    with pytest.raises(UsageError, match="is whole, but cannot be loaded here: MemoryError"):
        checkpoint.read(file, torch.device("cpu"))
