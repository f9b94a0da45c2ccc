"""The report's figures."""

import io
import math
import textwrap
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from avalanche_subspace.analysis.attribution.picture import layers_picture
from avalanche_subspace.experiments import storage
from avalanche_subspace.experiments.records import Curve, Result, Scalars
from avalanche_subspace.experiments.report.results import Variant
from avalanche_subspace.metrics.formulas import seen_accuracies

MAX_LINES = 20
MAX_PANELS = 20
TITLE_WIDTH = 55
_STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "pdf.fonttype": 42,
}

_FORMATS: Any = {
    "png": {"dpi": 110, "bbox_inches": "tight"},
    "pdf": {"bbox_inches": "tight", "metadata": {"CreationDate": None}},
}

Drawn = tuple[str, str, Figure]


def draw_figures(variants: Sequence[Variant]) -> Iterator[tuple[str, str, bytes]]:
    """Each figure's file name, title and content. Methods beyond what one figure can tell apart get more."""
    pages = math.ceil(len(variants) / MAX_LINES)
    size = math.ceil(len(variants) / pages)
    with matplotlib.rc_context(_STYLE):
        for page in range(pages):
            shown = variants[page * size : (page + 1) * size]
            for name, title, figure in (*_accuracy_figures(shown), *_curve_figures(shown)):
                figure.suptitle(title := f"{title}, part {page + 1} of {pages}" if pages > 1 else title)
                for kind, options in _FORMATS.items():
                    figure.savefig(content := io.BytesIO(), format=kind, **options)
                    figure.set_layout_engine("none")  # Laying it out takes most of the time.
                    yield f"figures/{name}{f'-{page + 1}' * bool(page)}.{kind}", title, content.getvalue()


def _line_style(index: int) -> dict[str, str]:
    return {"color": f"C{index % 10}", "linestyle": "-" if index < 10 else "-."}


def _panels(count: int, columns: int, size: tuple[float, float], x: str, y: str) -> tuple[Figure, list[Any]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(max(size[0] * columns, 6.5), size[1] * rows + 1), layout="constrained")
    panels = list(figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).flat)
    for index, panel in enumerate(panels):
        panel.set_visible(index < count)
        lowest = index + columns >= count
        panel.set(xlabel=x if lowest else "", ylabel="" if index % columns else y)
        panel.tick_params(labelbottom=lowest)
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return figure, panels[:count]


def _legend(figure: Figure) -> Figure:
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    columns = max(int(12 * figure.get_figwidth()) // (max(map(len, entries)) + 7), 1)
    # Further rows of the legend must not take the panels' room.
    figure.set_figheight(figure.get_figheight() + 0.2 * ((len(entries) - 1) // columns))
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _plot_seeds(axes: Any, start: int, curves: np.ndarray, joint: bool, label: str, index: int) -> None:
    mean, style = 100 * curves.mean(axis=0), _line_style(index)
    if joint:
        axes.axhline(mean[0], color=style["color"], linestyle="--", linewidth=1, label=label)
        return
    steps = np.arange(start, start + len(mean))
    axes.plot(steps, mean, marker="o", markersize=3, label=label, **style)
    if len(curves) > 1:
        deviation = 100 * curves.std(axis=0, ddof=1)
        axes.fill_between(
            steps, mean - deviation, mean + deviation, color=style["color"], alpha=0.15, linewidth=0
        )


def _seen(result: Result, joint: bool) -> list[float]:
    matrix, sizes = result["accuracy_matrix"], result["test_sizes"]
    return [fmean(matrix[0], weights=sizes)] if joint else seen_accuracies(matrix, sizes)


def _accuracy_figures(variants: Sequence[Variant]) -> Iterator[Drawn]:
    # seeds × rows × experiences
    matrices = [np.array([result["accuracy_matrix"] for result in v.results.values()]) for v in variants]
    count = max(matrix.shape[2] for matrix in matrices)
    tasks = sorted(set(np.linspace(0, count - 1, min(count, MAX_PANELS)).round().astype(int)))
    overall, [axes] = _panels(1, 1, (6.5, 3), "after experience", "test accuracy (%)")
    each, panels = _panels(len(tasks), 5, (2.2, 1.8), "after experience", "test accuracy (%)")
    for index, (variant, matrix) in enumerate(zip(variants, matrices, strict=True)):
        joint = not variant.by_draw("average_incremental_accuracy")
        seen = np.array([_seen(result, joint) for result in variant.results.values()])
        _plot_seeds(axes, 0, seen, joint, variant.label, index)
        for task, panel in zip(tasks, panels, strict=True):
            panel.set_title(f"experience {task}")
            if task < matrix.shape[2]:
                _plot_seeds(panel, task, matrix[:, 0 if joint else task :, task], joint, variant.label, index)
    yield "accuracy", "Accuracy on all test samples of the experiences so far", _legend(overall)
    yield "experience_accuracy", "Accuracy on each experience", _legend(each)


def _curve_figures(variants: Sequence[Variant]) -> Iterator[Drawn]:
    """From each method's first seed: curves over steps do not average well."""
    logs = {}
    for index, variant in enumerate(variants):
        path = variant.first.scalars
        if path.exists() and variant.by_draw("average_incremental_accuracy"):
            logs[index, variant.label] = storage.read_json(path)

    for name, title, prefix in (
        ("training_loss", "Training loss", "Loss_Epoch"),
        ("old_loss", "Rise of the old loss in each experience", "Forgetting/rise"),
        ("largest_eigenvalue", "Largest Hessian eigenvalue", "Hessian_eigenvalues_top/001"),
    ):
        if having := {key: log for key, log in logs.items() if _curves(log, prefix)}:
            figure, [axes] = _panels(
                1,
                1,
                (8, 3),
                "step",
                title.lower().replace("hessian ", "").removesuffix(" in each experience"),
            )
            _mark_boundaries(axes, next(iter(having.values())))
            for (index, label), log in having.items():
                for curve in _curves(log, prefix).values():
                    axes.plot(
                        curve["steps"], curve["values"], label=label, linewidth=1.2, **_line_style(index)
                    )
            yield name, f"{title} (first seed)", _legend(figure)

    yield from _free_share(logs)
    for (index, label), log in logs.items():
        by_layer: dict[int, dict[str, float]] = {}
        for tag, curve in _curves(log, "Forgetting_by_layer/").items():
            for experience, part in zip(curve["steps"], curve["values"], strict=True):
                by_layer.setdefault(experience, {})[tag.partition("/")[2]] = part
        if by_layer:
            yield f"forgetting_{index}", f"Where {label} forgot (first seed)", layers_picture(by_layer)
    if spectra := {label: log for (_, label), log in logs.items() if _curves(log, "Hessian_eigenvalues_top")}:
        yield (
            "eigenvalues",
            "The top k Hessian eigenvalues and the next k (first seed)",
            _eigenvalues(spectra),
        )
    if any(_curves(log, "Hessian_overlap") for log in spectra.values()):
        yield (
            "overlap",
            "Overlap with the basis at each experience's first step (first seed)",
            _overlaps(spectra),
        )


def _free_share(logs: dict[tuple[int, str], Scalars]) -> Iterator[Drawn]:
    tags = ("Protection/free_share", "GPM/free_share")
    if curves := [(*key, curve) for key, log in logs.items() for curve in _curves(log, tags).values()]:
        figure, [axes] = _panels(1, 1, (6.5, 3), "after experience", "free share")
        for index, label, curve in curves:
            axes.plot(curve["steps"], curve["values"], label=label, **_line_style(index))
        axes.set_ylim(0, 1)
        yield "free_share", "Share of the weight space that is still free (first seed)", _legend(figure)


def _curves(log: Scalars, prefix: str | tuple[str, ...]) -> dict[str, Curve]:
    return {tag: curve for tag, curve in log["curves"].items() if tag.startswith(prefix)}


def _mark_boundaries(axes: Any, log: Scalars) -> None:
    for step in log["boundaries"][:-1]:
        axes.axvline(step, color="0.85", linewidth=0.8, zorder=0)


def _eigenvalues(logs: dict[str, Scalars]) -> Figure:
    figure, panels = _panels(
        len(logs), 1 if len(logs) < 4 else 2, (8 if len(logs) < 4 else 5.5, 1.9), "step", "eigenvalue"
    )
    for axes, (label, log) in zip(panels, logs.items(), strict=True):
        _mark_boundaries(axes, log)
        for part, color in (("top", "C0"), ("next", "C1")):
            for curve in _curves(log, f"Hessian_eigenvalues_{part}").values():
                axes.plot(curve["steps"], curve["values"], color=color, linewidth=0.7, label=f"{part} k")
        axes.set(title=textwrap.fill(label, TITLE_WIDTH), yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    low, high = panels[0].get_ylim()
    if high < 100 * low:  # Powers of ten alone may leave a single label.
        panels[0].yaxis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=10))
    return _legend(figure)


def _overlaps(logs: dict[str, Scalars]) -> Figure:
    figure, panels = _panels(2 * len(logs), 2, (5.5, 1.8), "step", "overlap")
    pairs = ((label, log, part) for label, log in logs.items() for part in ("top", "next"))
    for axes, (label, log, part) in zip(panels, pairs, strict=True):
        _mark_boundaries(axes, log)
        for index, curve in enumerate(list(_curves(log, f"Hessian_overlap_{part}").values())[:MAX_LINES]):
            axes.plot(
                curve["steps"],
                curve["values"],
                linewidth=1,
                label=f"experience {index}",
                **_line_style(index),
            )
        axes.set(title=textwrap.fill(f"{label}: {part} k", TITLE_WIDTH), ylim=(0, 1.03))
    return _legend(figure)
