import json
import sys

import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from avalanche_subspace.experiments.cli import main
from avalanche_subspace.experiments.config.plan import Options, expand
from avalanche_subspace.experiments.config.schema import load_config
from avalanche_subspace.experiments.config.yaml_files import dump_yaml
from avalanche_subspace.experiments.folder import OutputFolder
from avalanche_subspace.experiments.launch.check import check_names
from avalanche_subspace.experiments.run.execute import execute

COMMAND = [sys.executable, "-m", "avalanche_subspace"]
USER = "tests.experiments.user_code"
BASE = {
    "benchmark": {"type": "SplitDigits", "n_experiences": 3, "first_experience_classes": 6},
    "model": {"type": "MLP", "input_size": 64, "width": 8},
    "optimizer": {"type": "SGD", "lr": 0.1},
    "training": {"train_mb_size": 32},
    "threads": 1,
    "device": "cpu",
    "methods": {"naive": {"strategy": "Naive"}},
}
REPLAY = {"type": "Replay", "mem_size": 40}
OURS = [
    {"type": "SubspaceProjectionPlugin", "subspace": "bulk", "k": 2},
    {"type": "HessianSpectrumPlugin", "k": 2, "every": 20},
    {"type": "EOPCPlugin", "epochs": 2, "radius": 0.1, "switch_point": 0.75},
]


def write_config(folder, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yml").write_text(yaml.safe_dump(BASE | changes, sort_keys=False))
    return folder / "config.yml"


def run(folder, *arguments, **changes):
    """Run the base config with these changes into ``folder/out``, and return the exit status."""
    return main(["run", str(write_config(folder, **changes)), "--output", str(folder / "out"), *arguments])


def run_here(folder, **changes):
    """Train the config's only run in this process, without a report, and return its folder."""
    [only] = check_names(expand(load_config(write_config(folder, **changes))))
    output = OutputFolder(folder / "out")
    output.run(only.folder).path.mkdir(parents=True, exist_ok=True)
    output.run(only.folder).config.write_text(dump_yaml(only.as_config()))
    execute(only, Options(output, changes.get("share_first_experience", False)))
    return output.run(only.folder)


def result(run_folder):
    return json.loads((run_folder / "result.json").read_text())


def curves(run_folder):
    events = EventAccumulator(
        str(run_folder), size_guidance={"scalars": 0}, purge_orphaned_data=False
    ).Reload()
    return {
        tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def outcome(run_folder):
    """Return the weights, accuracy matrix and curves, which equivalent runs must have in common."""
    weights = torch.load(run_folder / "weights.pt", weights_only=True)
    logged = {tag: points for tag, points in curves(run_folder).items() if tag != "Comparison/seconds"}
    return {name: w.tolist() for name, w in weights.items()}, result(run_folder)["accuracy_matrix"], logged
