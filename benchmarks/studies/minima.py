"""What lies between successive minima on Split MNIST. All of it takes about two minutes.

python -m benchmarks.studies.minima [ridge] [joint] [flatness] [--output DIR]

The network and protocol are those of split_mnist_eopc, with seed 0. A tenth of the training data is
held out, and everything is measured on it.
"""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

from avalanche_subspace import EOPCPlugin
from avalanche_subspace._flat import flatten
from avalanche_subspace.curvature import HessianSampler, Lanczos
from avalanche_subspace.paths.ends import Ends
from avalanche_subspace.paths.fitting import straight_line
from avalanche_subspace.paths.settings import HeadStart
from benchmarks.common import run_studies
from benchmarks.pairs import PLACES, Pair, pairs, samples, settings

mnist = partial(settings, "split_mnist_eopc", "replay")
HEAD_STARTS: tuple[HeadStart, ...] = ("previous", "kaiming")
STRATEGIES = {
    "Naive": "Naive",
    "LwF": "{type: LwF, alpha: 1, temperature: 2}",
    "EWC": "{type: EWC, ewc_lambda: 100}",
    "Replay": "{type: Replay, mem_size: 200}",
}


def _line(pair: Pair, head_start: HeadStart) -> dict[str, list[float]]:
    ends = Ends(pair.strategy.model, pair.earlier)
    new = torch.isin(
        torch.arange(10), torch.tensor(pair.streams.train[pair.index].classes_in_this_experience)
    )
    ends.start_new_rows({"classifier.weight": new, "classifier.bias": new}, head_start, 1)
    return pair.along(straight_line(ends))


def ridge() -> dict[str, Any]:
    """Accuracy along the straight line, without replay and with it, for two starts of the new head."""
    return {
        name: [
            {head: _line(pair, head) for head in HEAD_STARTS}
            for pair in pairs(mnist(f"methods.replay.strategy={strategy}"), 4)
        ]
        for name, strategy in STRATEGIES.items()
    }


def ridge_figure(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(10, 5.2), layout="constrained")
    grid = figure.subplots(len(HEAD_STARTS), len(results), sharex=True, sharey=True)
    for panels, head in zip(grid, HEAD_STARTS, strict=True):
        for axes, (name, rows) in zip(panels, results.items(), strict=True):
            for group, color in (("old", "C0"), ("new", "C1"), ("all", "black")):
                curves = 100 * torch.tensor([row[head][group] for row in rows])
                axes.plot(PLACES, curves.T, color=color, alpha=0.2, linewidth=1)
                axes.plot(PLACES, curves.mean(dim=0), color=color, label=f"{group} classes")
            axes.set(title=f"{name}, {head} head", xlabel="λ", ylabel="held-out accuracy (%)")
            axes.label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def _trained_jointly(pair: Pair) -> nn.Module:
    """From the earlier model, one epoch on all training samples of the classes seen."""
    model = copy.deepcopy(pair.strategy.model)
    model.load_state_dict(pair.earlier)
    optimizer = torch.optim.SGD(model.parameters(), lr=pair.strategy.optimizer.defaults["lr"])
    x, y = samples(pair.streams.train[: pair.index + 1])
    for rows in torch.randperm(len(y)).split(pair.strategy.train_mb_size):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return model


@torch.no_grad()
def _place(pair: Pair, model: nn.Module) -> dict[str, Any]:
    ends, plugin = Ends(pair.strategy.model, pair.earlier), EOPCPlugin(progress=False)
    weights = flatten(model.get_parameter(name) for name in ends.parameters)
    with pair.after(plugin):
        kept = flatten(ends.parameters.values())
    start, end = flatten(ends.start.values()), flatten(ends.end.values())
    length = torch.dist(start, end)
    along = (weights - start) @ (end - start) / length**2
    distances = torch.stack([torch.dist(weights, plugin.path.point(at / 100)) for at in range(101)])
    accuracies = []
    for at in PLACES:
        ends.load(kept.lerp(weights, at), 1)
        accuracies.append(pair.accuracy()["all"])
    ends.load_end()
    return {
        "place_along_the_line": along.item(),
        "distance_from_the_line": (torch.dist(weights, start.lerp(end, along)) / length).item(),
        "nearest_place_on_the_path": distances.argmin().item() / 100,
        "distance_from_the_path": (distances.min() / length).item(),
        "accuracy_from_the_kept_point_to_the_joint_model": accuracies,
    }


def joint() -> list[dict[str, Any]]:
    """Where a jointly trained model lies. Distances are in units of the distance between the two ends."""
    return [_place(pair, _trained_jointly(pair)) for pair in pairs(mnist(), 4)]


def _sharpness(pair: Pair) -> dict[str, float]:
    model, (x, y) = pair.strategy.model, pair.held_out
    sampler = HessianSampler(
        lambda batch: F.cross_entropy(model(batch[0]), batch[1]),
        dict(model.named_parameters()),
        lambda rows: (x[rows], y[rows]),
        len(y),
    )
    values = Lanczos().solve(sampler, 10).values
    return {
        "largest": values[0].item(),
        "sum_of_ten": values.sum().item(),
        "accuracy": pair.accuracy()["all"],
    }


def flatness() -> list[dict[str, Any]]:
    """The top of the Hessian's spectrum at Replay's own model, and at the points that EOPC keeps."""
    rows = []
    for pair in pairs(mnist(), 4):
        rows.append({"end": _sharpness(pair)})
        for family in ("fourier", "line"):
            with pair.after(EOPCPlugin(family=family, progress=False)):
                rows[-1][family] = _sharpness(pair)
    return rows


if __name__ == "__main__":
    run_studies("minima", {f.__name__: f for f in (ridge, joint, flatness)}, __doc__, {"ridge": ridge_figure})
