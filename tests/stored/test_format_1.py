"""What commit efd40bb left on disk. Never generate these files again: they stand for users' own."""

import shutil
from pathlib import Path

import pytest
import torch
from avalanche.checkpointing import maybe_load_checkpoint

from avalanche_subspace import load_model, load_results
from avalanche_subspace.experiments.cli import main
from tests.experiments import tiny_images
from tests.helpers import all_samples
from tests.stored import scenes

STORED = Path(__file__).parent / "format_1"


def read(path):
    return torch.load(path, weights_only=True)


def assert_same(reached, expected):
    """Another processor rounds differently."""
    torch.testing.assert_close(reached, expected, atol=2e-4, rtol=1e-3)


@pytest.mark.usefixtures("released_algorithms")
def test_stopped_runs_go_on_to_the_weights_that_their_release_reached(tmp_path):
    output = shutil.copytree(STORED / "stopped", tmp_path / "out")
    assert main(["run", str(STORED / "stopped.yaml"), "--output", str(output)]) == 0
    for method, expected in read(STORED / "stopped-ends-as.pt").items():
        assert_same(read(output / method / "seed-0" / "weights.pt"), expected)


def test_a_shared_first_experience_is_not_trained_again(tmp_path):
    output = shutil.copytree(STORED / "shared", tmp_path / "out")
    [stored] = (STORED / "shared").glob(".first-experiences/*/checkpoint.pt")
    assert main(["run", str(STORED / "shared.yaml"), "--output", str(output)]) == 0
    assert [file.read_bytes() for file in output.glob(".first-experiences/*/checkpoint.pt")] == [
        stored.read_bytes()
    ]


@pytest.mark.parametrize("method", ["own", "growing", "heads", "podnet", "icarl", "bic"])
def test_a_finished_model_gives_its_outputs(method):
    x = torch.cat([all_samples(experience.dataset)[0] for experience in tiny_images.stream().test_stream])
    model = load_model(STORED / "finished" / method / "seed-0")
    if method == "bic":  # That release left out the bias layer.
        y = torch.cat([all_samples(experience.dataset)[1] for experience in tiny_images.stream().test_stream])
        scored = load_results(STORED / "finished").set_index("method")["final_accuracy"]["bic"]
        assert (model(x).argmax(dim=1) == y).double().mean() == pytest.approx(scored)
        assert not torch.equal(model(x), model.model(x))
        model = model.model
    assert_same(model(x, 0) if method == "heads" else model(x), read(STORED / "finished-outputs.pt")[method])


def test_finished_runs_are_reported(tmp_path):
    output = shutil.copytree(STORED / "finished", tmp_path / "out")
    assert main(["report", str(output)]) == 0
    assert len(load_results(output)) == 6


@pytest.mark.parametrize("method", scenes.PLAIN)
@pytest.mark.usefixtures("released_algorithms")
def test_a_state_dict_protects_as_it_did(method):
    stored, model = read(STORED / "state-dicts.pt")[method], scenes.plain_model(method)
    model.load_state_dict(stored["model"])
    (guard := scenes.PLAIN[method](model)).load_state_dict(stored["state"])
    scenes.train_second_task(model, guard)
    assert_same(model.state_dict(), stored["ends_as"])


def test_trainer_goes_on_from_its_checkpoint(tmp_path):
    pytest.importorskip("transformers")
    trainer = scenes.trainer(tmp_path)
    trainer.train(
        resume_from_checkpoint=str(
            shutil.copytree(STORED / "trainer-checkpoint-2", tmp_path / "checkpoint-2")
        )
    )
    reached, expected = trainer.model.state_dict(), read(STORED / "trainer-ends-as.pt")
    for state in (
        reached,
        expected,
    ):  # The keys' bias has no effect, so Adam moves it by rounding errors alone.
        state["transformer.h.0.attn.c_attn.bias"][8:16] = 0
    assert_same(reached, expected)


def test_avalanches_checkpoint_opens_with_every_plugin_and_trains_on():
    strategy, done = maybe_load_checkpoint(scenes.strategy(), str(STORED / "avalanche-checkpoint.pkl"))
    assert done == 2 and strategy.plugins[0].basis is not None
    metrics = strategy.train(tiny_images.stream().train_stream[2])
    assert metrics["CurvaturePath/position"] == pytest.approx(1 / 3)
