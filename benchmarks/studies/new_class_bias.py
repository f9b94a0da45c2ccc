"""Whether a run's models are biased towards their newest classes, and what a straight line gains on them.

python -m benchmarks.studies.new_class_bias CONFIG METHOD FOLDER --output FILE [--positions X...]

FOLDER holds the steps that keeping.py has saved of a run of PODNet or DyTox. Each row of the result has one
step's accuracy on the test images of the old and of the new classes, and these gains over the trained model:

- ``offset_gain``: that of subtracting a constant from the new classes' logits. The best one is chosen on the
  test images themselves, so no other constant gains more.
- ``PART_at_X``: for each of the ``--positions``, that of giving a part of the model the weights
  X · trained + (1 − X) · previous. The ``head`` is what the strategy finetunes, and the ``backbone`` is the
  rest. The new classes' weights stay as they were trained.
"""

import argparse
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from avalanche_subspace.core.isolation import evaluation_mode
from avalanche_subspace.experiments.run.streams import build_streams
from benchmarks import pairs
from benchmarks.studies.full_length import kept_pair

OFFSETS = 201


@torch.no_grad()
def logits_of(pair: pairs.Pair) -> Tensor:
    model, device = pair.strategy.model, pair.strategy.device
    with evaluation_mode(model):
        return torch.cat([model(part.to(device)).cpu() for part in pair.held_out[0].split(250)])


def accuracy(logits: Tensor, labels: Tensor) -> float:
    return 100 * (logits.argmax(dim=1) == labels).double().mean().item()


def bias(logits: Tensor, labels: Tensor, old_classes: list[int]) -> dict[str, float]:
    is_old_class = torch.isin(torch.arange(logits.shape[1]), torch.tensor(old_classes))
    is_old = is_old_class[labels]
    offsets = torch.linspace(-2, 2, OFFSETS) * logits.std()
    best = max(accuracy(logits - offset * ~is_old_class, labels) for offset in offsets)
    return {
        "accuracy": accuracy(logits, labels),
        "old": accuracy(logits[is_old], labels[is_old]),
        "new": accuracy(logits[~is_old], labels[~is_old]),
        "offset_gain": best - accuracy(logits, labels),
    }


def accuracy_on_line(pair: pairs.Pair, names: set[str], position: float) -> float:
    model = pair.strategy.model
    trained = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.load_state_dict(
        trained | {name: pair.earlier[name].lerp(trained[name], position) for name in names}
    )
    result = accuracy(logits_of(pair), pair.held_out[1])
    model.load_state_dict(trained)
    return result


def measure(pair: pairs.Pair, previous_names: set[str], positions: list[float]) -> dict[str, float]:
    row = bias(logits_of(pair), pair.held_out[1], pair.old_classes)
    model = pair.strategy.model
    finetuned = set(map(id, pair.strategy._finetuned_parameters()))
    movable = {name for name in previous_names if model.state_dict()[name].is_floating_point()}
    head = movable & {name for name, parameter in model.named_parameters() if id(parameter) in finetuned}
    for part, names in {"all": movable, "backbone": movable - head, "head": head}.items():
        for position in positions:
            row[f"{part}_at_{position}"] = accuracy_on_line(pair, names, position) - row["accuracy"]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("method")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--positions", nargs="+", type=float, default=[])
    arguments = parser.parse_args()
    method = pairs.settings(arguments.config, arguments.method)
    streams = build_streams(method.benchmark, 0)
    previous_names = set(torch.load(arguments.folder / "step-0.pt")["trained"])
    rows = {}
    for step in range(1, len(streams.train)):
        pair = kept_pair(method, streams, arguments.folder / f"step-{step}.pt")
        rows[step] = measure(pair, previous_names, arguments.positions)
        previous_names = set(pair.strategy.model.state_dict())
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("step")
    table.to_csv(arguments.output, float_format="%.2f")
    print(table.round(2).to_string(), table.mean().round(2).to_string(), sep="\n")


if __name__ == "__main__":
    main()
