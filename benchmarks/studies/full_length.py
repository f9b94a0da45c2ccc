"""Studies of the models of a full-length run, whose steps keeping.py has saved in FOLDER.

python -m benchmarks.studies.full_length accuracy FOLDER --output FILE
    writes the accuracy on each experience before EOPC, after it, and with the Gaussian head on those weights.
python -m benchmarks.studies.full_length settings FOLDER --output FILE [--steps N...] [--variants NAME...]
    applies other settings of EOPC to each step, and appends a line of JSON for each.

The protocol trains on all the training images, so accuracy is on two halves of each class's test images.
Settings are chosen on the first half, and reported on the second.
"""

import argparse
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from avalanche.logging import BaseLogger
from avalanche.models.dynamic_modules import avalanche_model_adaptation
from torch import Tensor

from avalanche_subspace import EOPCPlugin
from avalanche_subspace.core.endpoints import Endpoints
from avalanche_subspace.core.isolation import evaluation_mode
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.experiments.config.schema import Settings
from avalanche_subspace.experiments.run.assembly import build_strategy, choose_device
from avalanche_subspace.experiments.run.provenance import provenance
from avalanche_subspace.experiments.run.streams import Streams, build_streams
from avalanche_subspace.hosts.avalanche.batches import whole_batch_loading
from avalanche_subspace.hosts.avalanche.footprint import stored_bytes
from avalanche_subspace.strategies import PODNet
from benchmarks import pairs

AS_RUN = "as run"
SHORT_FIT = {"epochs": 3, "head_start": "kaiming", "switch_point": 0.75}
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "line": {"family": "line"},
    "short fit": SHORT_FIT,
    "with noise": SHORT_FIT | {"radius": 6.0, "ensemble_radius": 6.0},
    "trained head": SHORT_FIT | {"head_start": "trained"},
    "no fit": SHORT_FIT | {"epochs": 0},
}


class KeptPODNet(PODNet):
    """A PODNet that does not train, but loads each step's final weights and exemplars from a saved run."""

    def __init__(self, *, folder: Path, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"train_epochs": 1, "first_epochs": 1, "finetune_epochs": 0})
        self.folder = folder

    def training_epoch(self, **kwargs: Any) -> None:
        self._kept = torch.load(self.folder / f"step-{self.clock.train_exp_counter}.pt")
        self.model.load_state_dict(self.model.state_dict() | self._kept["final"])

    def _herd(self) -> None:
        self._load_exemplars("exemplars")

    def _end_experience(self, **kwargs: Any) -> None:
        super()._end_experience(**kwargs)
        self._load_exemplars("final_exemplars")
        del self._kept

    def _load_exemplars(self, key: str) -> None:
        self._exemplars = [
            (data, picks) for (data, _), picks in zip(self._exemplars, self._kept[key], strict=True)
        ]


def kept_steps(folder: Path) -> range:
    return range(len(list(folder.glob("step-*.pt"))))


@torch.no_grad()
def is_correct(strategy: Any, x: Tensor, y: Tensor) -> Tensor:
    with evaluation_mode(strategy.model):
        logits = torch.cat([strategy.model(part.to(strategy.device)) for part in x.split(250)])
    return logits.argmax(dim=1).cpu() == y


def accuracies(strategy: Any, experiences: Sequence[Any]) -> dict[str, Any]:
    each = [is_correct(strategy, *pairs.samples([experience])).double() for experience in experiences]
    return {"seen": torch.cat(each).mean().item(), "experiences": [part.mean().item() for part in each]}


def accuracy_rows(method: Settings, streams: Streams, folder: Path) -> Iterator[dict[str, Any]]:
    """Yield each step's accuracies before EOPC, after it, and with the Gaussian head."""
    kind = {"type": f"{__package__}.full_length.KeptPODNet", "folder": folder}
    device = choose_device("auto", 0)
    head = [{"type": "GaussianHeadPlugin"}]
    gaussian = build_strategy(method.but(strategy=method.strategy | kind, plugins=head), device, BaseLogger())
    for step in kept_steps(folder):
        file = folder / f"step-{step}.pt"
        seen = streams.test[: step + 1]
        row: dict[str, Any] = {"step": step}
        plain = kept_pair(method, streams, file).strategy
        row["before_eopc"] = accuracies(plain, seen)
        plain.model.load_state_dict(torch.load(file)["final"])
        gaussian.train(streams.train[step])
        for name, strategy in (("after_eopc", plain), ("gaussian_head", gaussian)):
            row[name] = accuracies(strategy, seen)
        yield row | {"bytes_with_gaussian_head": stored_bytes(gaussian, streams.train[0].dataset)}


def kept_pair(method: Settings, streams: Streams, file: Path) -> pairs.Pair:
    """Rebuild the strategy as it was in the step saved in ``file``, just before its plugins acted."""
    device = choose_device("auto", 0)
    kept = torch.load(file, map_location=device)
    strategy = build_strategy(method, device, BaseLogger())
    for experience, picks in zip(streams.train, kept["exemplars"], strict=False):
        avalanche_model_adaptation(strategy.model, experience)
        strategy._exemplars.append((experience.dataset, picks))
    strategy.model.load_state_dict(kept["trained"])
    held_out = Streams(streams.train, streams.test, streams.test)
    return pairs.Pair(strategy, kept.get("start", {}), held_out, len(kept["exemplars"]) - 1)


def by_halves(pair: pairs.Pair) -> dict[str, float]:
    """The accuracy on each half of the test images, and on the second half's old and new classes."""
    x, y = pair.held_out
    correct = is_correct(pair.strategy, x, y)
    membership = y[:, None] == y.unique()
    number_in_class = membership.cumsum(dim=0)[membership]
    second = number_in_class % 2 == 0
    old = torch.isin(y, torch.tensor(pair.old_classes))
    groups = {"first_half": ~second, "second_half": second, "old": second & old, "new": second & ~old}
    return {name: round(correct[group].float().mean().item(), 5) for name, group in groups.items()}


def outcome(pair: pairs.Pair, options: dict[str, Any], positions: Sequence[float]) -> dict[str, Any]:
    """The accuracy of the weights that EOPC chooses, and of those at other ``positions`` on its path."""
    row: dict[str, Any] = {"along": {}}
    plugin = EOPCPlugin(progress=False, **options)
    started = time.perf_counter()
    with pair.after(plugin):
        row |= {"seconds": time.perf_counter() - started, "with": by_halves(pair)}
    endpoints = Endpoints(Weights(pair.strategy.model), start=pair.earlier)
    for position in positions:
        endpoints.load_point(plugin.path.point(position), position)
        row["along"][position] = by_halves(pair)
    endpoints.load_end()
    return row | {"stop": pair.strategy.evaluator.last_metric_results[pairs.SWITCH_POINT_TAG]}


def settings_rows(
    method: Settings, streams: Streams, arguments: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    """Yield the result of each variant of EOPC on each step."""
    for step in arguments.steps or kept_steps(arguments.folder)[1:]:
        file = arguments.folder / f"step-{step}.pt"
        pair = kept_pair(method, streams, file)
        row = {"step": step, "without": by_halves(pair)}
        for name in arguments.variants:
            if name == AS_RUN:
                kept = torch.load(file)
                pair.strategy.model.load_state_dict(kept["final"])
                yield row | {"variant": name, "with": by_halves(pair)}
                pair.strategy.model.load_state_dict(kept["trained"])
                continue
            torch.manual_seed(arguments.seed)
            options = VARIANTS[name] if name in VARIANTS else json.loads(name)
            yield row | {"variant": name, "options": options} | outcome(pair, options, arguments.places)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["accuracy", "settings"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", nargs="+", type=int)
    parser.add_argument(
        "--variants", nargs="+", default=[AS_RUN, *VARIANTS], help="names, or arguments as JSON"
    )
    parser.add_argument(
        "--places", nargs="+", type=float, default=[], help="other positions on the path to score"
    )
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides of the config")
    arguments = parser.parse_args()
    if not kept_steps(arguments.folder):
        parser.error(f"{arguments.folder} holds no kept step")
    method = pairs.settings("cifar100_podnet_full", "podnet", *arguments.set)
    streams = build_streams(method.benchmark, 0)
    torch.set_num_threads(1)
    origin = provenance(choose_device("auto", 0))
    if arguments.command == "accuracy":
        mode = "w"
        rows = accuracy_rows(method, streams, arguments.folder)
    else:
        mode = "a"
        rows = settings_rows(method, streams, arguments)
    with arguments.output.open(mode) as output, whole_batch_loading():
        for row in rows:
            line = json.dumps(row | {"commit": origin["commit"], "hardware": origin["hardware"]})
            print(line, file=output, flush=True)


if __name__ == "__main__":
    main()
