"""The parts of the full-length study of EOPC that its config, full_length.yaml, does not do.

python -m benchmarks.studies.full_length first FILE [--seed N]
    trains the first experience, and stores its weights.
python -m benchmarks.studies.full_length settings FILE... --output FILE [--variants NAME...]
    applies other settings of EOPC to steps that a run has kept, and appends a line of JSON for each.

The protocol trains on all the training images, so accuracy is on two halves of each class's test images.
Settings are chosen on the first half, and reported on the second.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from avalanche.logging import BaseLogger
from avalanche.models.dynamic_modules import avalanche_model_adaptation

from avalanche_subspace import EOPCPlugin
from avalanche_subspace._isolation import frozen
from avalanche_subspace.experiments.config.schema import Settings
from avalanche_subspace.experiments.run.assembly import build_strategy, choose_device
from avalanche_subspace.experiments.run.provenance import provenance
from avalanche_subspace.experiments.run.streams import Streams, build_streams
from avalanche_subspace.paths.ends import Ends
from benchmarks import pairs

CONFIG = str(Path(__file__).with_suffix(".yaml"))
PLACES = (0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.9)
_CODE, _QUIET = {"recipe": "code"}, {"radius": 0, "ensemble_radius": 0}
_SHORT = {"epochs": 3, "points": 2, "sampling": "random", "lr": 0.01}
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "code": _CODE,
    "code, no noise": _CODE | _QUIET,
    "code, trained head": _CODE | {"head_start": "trained"},
    "code, short fit": _CODE | _SHORT,
    "line, trained head": {"family": "line", "head_start": "trained", "switch_point": 0.6},
    "line, random head": {"family": "line", "head_start": "kaiming", "switch_point": 0.75},
}


def first(method: Settings, streams: Streams, seed: int, file: Path) -> None:
    torch.manual_seed(seed)
    strategy = build_strategy(method, choose_device("auto", 0), BaseLogger())
    strategy.train(streams.train[0])
    torch.save({name: tensor.cpu() for name, tensor in strategy.model.state_dict().items()}, file)


def kept_pair(method: Settings, streams: Streams, file: Path) -> pairs.Pair:
    """The strategy as it was in that step, just before its plugins acted."""
    device = choose_device("auto", 0)
    kept, strategy = torch.load(file, map_location=device), build_strategy(method, device, BaseLogger())
    for experience, picks in zip(streams.train, kept["exemplars"], strict=False):
        avalanche_model_adaptation(strategy.model, experience)
        strategy._exemplars.append((experience.dataset, picks))
    strategy.model.load_state_dict(kept["trained"])
    held_out = Streams(streams.train, streams.test, streams.test)
    return pairs.Pair(strategy, kept["start"], held_out, len(kept["exemplars"]) - 1)


@torch.no_grad()
def by_halves(pair: pairs.Pair) -> dict[str, float]:
    """The old and the new classes are those of the second half."""
    x, y = pair.held_out
    with frozen(model := pair.strategy.model):
        scores = torch.cat([model(part.to(pair.strategy.device)) for part in x.split(1000)])
    hits, members = scores.argmax(dim=1).cpu() == y, y[:, None] == y.unique()
    second, old = members.cumsum(dim=0)[members] % 2 == 0, torch.isin(y, torch.tensor(pair.old_classes))
    groups = {"first_half": ~second, "second_half": second, "old": second & old, "new": second & ~old}
    return {name: round(hits[group].float().mean().item(), 5) for name, group in groups.items()}


def outcome(pair: pairs.Pair, options: dict[str, Any]) -> dict[str, Any]:
    """What EOPC leaves, and what other stops on its path would."""
    row: dict[str, Any] = {"without": by_halves(pair), "along": {}}
    plugin, started = EOPCPlugin(progress=False, **options), time.perf_counter()
    with pair.after(plugin):
        row |= {"seconds": time.perf_counter() - started, "with": by_halves(pair)}
    ends = Ends(pair.strategy.model, pair.earlier)
    for at in PLACES:
        ends.load(plugin.path.point(at), at)
        row["along"][at] = by_halves(pair)
    ends.load_end()
    return row | {"stop": pair.strategy.evaluator.last_metric_results[pairs.STOP]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["first", "settings"])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), help="names, or arguments as JSON")
    parser.add_argument("--output", type=Path, default=Path("settings.jsonl"))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides of the config")
    arguments = parser.parse_args()
    method = pairs.settings(CONFIG, "podnet", "training.first_weights=null", *arguments.set)
    method.strategy.pop("keep")
    streams = build_streams(method.benchmark, 0)
    torch.set_num_threads(1)
    if arguments.command == "first":
        first(method, streams, arguments.seed, *arguments.files)
        return
    for file in arguments.files:
        pair = kept_pair(method, streams, file)
        for name in arguments.variants:
            torch.manual_seed(arguments.seed)
            options = VARIANTS[name] if name in VARIANTS else json.loads(name)
            row = {"run": file.parent.name, "step": pair.index, "variant": name, "options": options}
            origin = provenance(pair.strategy.device)
            row |= outcome(pair, options) | {"commit": origin["commit"], "hardware": origin["hardware"]}
            with arguments.output.open("a") as output:
                print(json.dumps(row), file=output)


if __name__ == "__main__":
    main()
