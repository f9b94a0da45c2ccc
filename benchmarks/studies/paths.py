"""EOPC's settings, the other path families and the paper's ablations, on saved PODNet pairs.

python -m benchmarks.studies.paths [tuning] [families] [simplex] [radius] [ridge] [--output DIR]

The network and protocol are those of cifar100_podnet_cpu, with seed 0. A tenth of the training data is
held out, and accuracy is measured on it. The first call trains the pairs, in runs/pairs.
"""

from typing import Any, get_args

from matplotlib.figure import Figure

from avalanche_subspace import EOPCPlugin
from avalanche_subspace.paths.settings import Family
from benchmarks.common import run_studies
from benchmarks.pairs import PLACES, compare, podnet_pairs

FIXED = {"switch_point": 0.6, "head_start": "trained"}
HEAD_STARTS = ("previous", "kaiming", "xavier", "uniform", "normal", "trained")


def tuning() -> dict[str, Any]:
    """The schedule, with the start and the stop left to the plugin. Then stops that are set by hand."""
    schedules = ((10, 0.01), (3, 0.01), (3, 0.03))
    variants = {f"{epochs} epochs, lr {lr}": {"epochs": epochs, "lr": lr} for epochs, lr in schedules}
    variants["line"] = {"family": "line"}
    for at in (0.45, 0.75):
        variants[f"switch_point {at}"] = FIXED | {"epochs": 3, "lr": 0.01, "switch_point": at}
    return compare(podnet_pairs(3), variants)


def families() -> dict[str, Any]:
    """With the same start, stop and schedule, and the published reward for the simplex's area."""
    shared = FIXED | {"area_weight": 0.1}
    return compare(podnet_pairs(3), {family: shared | {"family": family} for family in get_args(Family)})


def simplex() -> dict[str, Any]:
    """The weight of the reward for area, of which 0.1 is the published one."""
    variants = {f"area_weight {weight}": {"area_weight": weight} for weight in (0.1, 0.01, 0.001)}
    return compare(podnet_pairs(1), {name: FIXED | {"family": "simplex"} | v for name, v in variants.items()})


def radius() -> dict[str, Any]:
    """Flattening is noise during the fit. Ensembling is the average of noisy points after it."""
    single = FIXED | {"ensemble_points": 1, "ensemble_width": 0}
    variants = {"neither": single}
    for norm in (2, 4, 6):
        variants[f"flattening {norm}"] = single | {"radius": norm}
        variants[f"ensembling {norm}"] = FIXED | {"ensemble_radius": norm}
        variants[f"both {norm}"] = FIXED | {"radius": norm, "ensemble_radius": norm}
    return compare(podnet_pairs(2), variants)


def ridge() -> list[dict[str, Any]]:
    """Accuracy along the straight line for each start of the new head. PODNet's previous is imprinted."""
    rows: list[dict[str, Any]] = []
    for pair in podnet_pairs(2):
        rows.append({})
        for head in HEAD_STARTS:
            plugin = EOPCPlugin(family="line", head_start=head, switch_point=1, progress=False)
            with pair.after(plugin):
                rows[-1][head] = pair.along(plugin.path)
    return rows


def ridge_figure(rows: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(10, 3 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), 3, sharex=True, sharey=True, squeeze=False)
    for index, (panels, curves) in enumerate(zip(grid, rows, strict=True)):
        for axes, group in zip(panels, ("old", "new", "all"), strict=True):
            for head in HEAD_STARTS:
                axes.plot(PLACES, [100 * value for value in curves[head][group]], label=head)
            axes.set(title=f"experience {index} to {index + 1}, {group} classes", xlabel="λ")
            axes.label_outer()
        panels[0].set(ylabel="held-out accuracy (%)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    return figure


if __name__ == "__main__":
    studies = {f.__name__: f for f in (tuning, families, simplex, radius, ridge)}
    run_studies("paths", studies, __doc__, {"ridge": ridge_figure})
