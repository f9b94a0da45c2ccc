"""Runs that commit 85236cf wrote still resume. Never regenerate these files: they stand for users' own."""

import shutil
from pathlib import Path

import pytest
import torch

from avalanche_subspace.experiments.cli import main
from avalanche_subspace.experiments.config.plan import expand
from avalanche_subspace.experiments.config.schema import load_config
from avalanche_subspace.experiments.folder import OutputFolder
from avalanche_subspace.experiments.launch.check import check_names
from avalanche_subspace.experiments.run.sharing import base_run, shared_folder
from tests.experiments.helpers import outcome

STORED = Path(__file__).parent / "stored_methods_1"


@pytest.mark.parametrize("method", ["kronecker", "hessian", "gpm", "podnet", "aanet", "dytox"])
@pytest.mark.usefixtures("released_algorithms")
def test_a_checkpoint_goes_on_to_the_weights_that_its_own_release_reached(tmp_path, method):
    folder = tmp_path / method / "seed-0"
    shutil.copytree(STORED / method, tmp_path / method)
    shutil.copy(STORED / "comparison.json", tmp_path)
    stored = torch.load(folder / "checkpoint.pt", weights_only=True)["progress"]["matrices"]["test"]["main"]
    assert main(["run", str(folder / "config.yaml"), "--output", str(tmp_path)]) == 0
    assert (len(stored), outcome(folder)[1][:2]) == (2, stored)
    reached, expected = (
        torch.load(path, weights_only=True)
        for path in (folder / "weights.pt", STORED / f"{method}-ends-as.pt")
    )
    # Another processor rounds differently.
    torch.testing.assert_close(reached, expected, atol=2e-4, rtol=1e-3)


def test_a_shared_first_experience_is_found_under_the_name_that_its_release_gave_it(tmp_path):
    stored = OutputFolder(tmp_path).first_experience("ecc1ff3c4a2b")
    stored.path.mkdir(parents=True)
    stored.checkpoint.touch()
    config = load_config(Path(__file__).parents[2] / "configs" / "cifar100_podnet_full.yaml")
    for run in check_names(expand(config)):
        assert shared_folder(OutputFolder(tmp_path), base_run(run), "cpu").checkpoint.exists()
