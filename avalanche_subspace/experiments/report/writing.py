"""The ``report`` command: report.md, table.csv, table.tex and the figures."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from matplotlib.ticker import EngFormatter

from avalanche_subspace.experiments.config.plan import parts_of
from avalanche_subspace.experiments.errors import UsageError, unknown
from avalanche_subspace.experiments.folder import OutputFolder
from avalanche_subspace.experiments.report import grids, tables
from avalanche_subspace.experiments.report.figures import draw_figures
from avalanche_subspace.experiments.report.results import (
    Draw,
    Variant,
    load_variants,
    mean_and_deviation,
    paired_difference,
    require_runs,
    unfinished_runs,
)
from avalanche_subspace.experiments.report.setup import origin, search_protocol, setup
from avalanche_subspace.experiments.report.status import unfinished_matrices

FIGURES = {
    "average_accuracy": "Accuracy (%)",
    "average_incremental_accuracy": "Incremental accuracy (%)",
    "average_max_forgetting": "Forgetting (%)",
}


def show_report(folder: Path, baseline: str | None = None) -> None:
    print(f"\n{write_report(OutputFolder(folder), baseline)}\n")
    print(f"Report: {folder / 'report.md'}")
    print(f"Curves: tensorboard --logdir {shlex.quote(str(folder))}")
    print("        then open http://localhost:6006/?smoothing=0 and see the group Comparison")


def write_report(output: OutputFolder, baseline: str | None = None) -> str:
    """Returns the main table."""
    require_runs(output)
    about, variants = output.about(), load_variants(output)
    output.check_report_is_ours()
    if baseline is not None and baseline not in (finished := {variant.method for variant in variants}):
        raise UsageError(f"--baseline: {unknown('finished method', baseline, finished)}")
    named = [baseline] if baseline else about.get("baseline", [])
    baselines = _baseline_of(about.get("methods", []), variants, named)
    ranked = grids.grids_in(output.search if about.get("has_search") else output)
    winners = [(grid.method, grid.winner.values) for grid in ranked if grid.winner]
    tuned = {grid.method for grid in ranked}
    shown = [v for v in variants if v.method not in tuned or (v.method, v.values) in winners]
    pairs = [(v, other) for v in shown if (other := _partner(v, shown, baselines))]

    rows = _main_rows(shown)
    parts = [f"# {tables.escape_markdown(about.get('name', output.path.resolve().name))}"]
    parts += [tables.escape_markdown(about.get("description", "")), tables.markdown(rows), _LEGEND]
    if len({frozenset(variant.results) for variant in shown}) > 1:
        parts.append(
            "**The rows do not all have the same runs,** so compare them by their paired differences."
        )
    parts.append(about.get("notes", "").strip())
    parts += setup(shown)
    if missing := unfinished_runs(output):
        lines = [f"- {tables.escape_markdown(f'{run}: {state}')}" for run, state in missing.items()]
        parts += ["## Runs left out", "\n".join(lines)]
    for name in dict.fromkeys(other.method for _, other in pairs):
        table = _paired_table([pair for pair in pairs if pair[1].method == name])
        parts += [f"## Paired differences from {tables.escape_markdown(name)}", table]
    if pairs:
        parts.append(_PAIRING)
    parts += grids.sections(ranked, FIGURES)
    parts += search_protocol(load_variants(output.search))
    parts += unfinished_matrices(output)
    files = {}
    if shown:
        parts.append("## Figures")
        for name, title, content in draw_figures(shown):
            files[name] = content
            parts += [f"![{title}]({name})"] * name.endswith(".png")
        parts += [part for variant in shown for part in _path_pictures(output, variant)]
        parts += origin(variants)

    records = [_record(variant, _partner(variant, shown, baselines)) for variant in shown]
    texts = {
        "report.md": "\n\n".join(filter(None, parts)) + "\n",
        "table.tex": tables.latex(
            rows, {title: min if "Forgetting" in title else max for title in rows[0] if "%" in title}
        ),
        "table.csv": tables.comma_separated(records),
    }
    output.write_report(files | {name: text.encode() for name, text in texts.items()})
    return tables.markdown(rows)


_LEGEND = (
    "Mean ± standard deviation over seeds and class orders, on the test set. Accuracy is the mean over "
    "experiences at the "
    "end, and the next column the accuracy on all their samples then; "
    "incremental accuracy is the mean, over time, of the accuracy on all samples seen; forgetting is "
    "the mean drop from an experience's best accuracy; learning accuracy is that of each experience just "
    "after its training. Stored is what a method keeps at the end besides the model. Time covers training, "
    "evaluation and any spectrum logging."
)
_PAIRING = (
    "In points, on the seeds and orders that both have; in brackets, the 95 % Student interval. With several "
    "orders, the interval is over the orders' means."
)


def _path_pictures(output: OutputFolder, variant: Variant) -> list[str]:
    files = sorted(variant.first.path.glob("eopc-*.png"))
    title = f"## Paths of {tables.escape_markdown(variant.label)}, by experience (first seed, on the memory)"
    links = [f"![{file.stem}]({quote(file.relative_to(output.path).as_posix())})" for file in files]
    return [title, *links] if files else []


def _baseline_of(order: list[str], variants: Sequence[Variant], baselines: list[str]) -> dict[str, str]:
    """For each other method, the last baseline listed before it, or else the first of them."""
    result, current = {}, next(iter(baselines), None)
    for method in dict.fromkeys([*order, *(variant.method for variant in variants)]):
        if method in baselines:
            current = method
        elif current is not None:
            result[method] = current
    return result


def _partner(variant: Variant, shown: Sequence[Variant], baselines: dict[str, str]) -> Variant | None:
    """The baseline's only row on the same data, or the one at the same grid point."""
    data = parts_of(variant.values)[2]
    rows = [v for v in shown if v.method == baselines.get(variant.method) and parts_of(v.values)[2] == data]
    return (
        rows[0] if len(rows) == 1 else next((other for other in rows if other.point == variant.point), None)
    )


def _spread(values: dict[Draw, float], scale: float = 100, digits: int = 2) -> str:
    return tables.spread(values.values(), scale, digits)


def _main_rows(variants: Sequence[Variant]) -> list[list[str]]:
    first, *others = FIGURES.items()
    columns = dict(
        [first, ("final_accuracy", "On all samples (%)"), *others, ("learning_accuracy", "Learning (%)")]
    )
    if any(variant.by_draw("forward_transfer") for variant in variants):
        columns["forward_transfer"] = "Forward transfer (%)"
    rows = [["Method", "Runs", *columns.values(), "Stored", "Time (s)"]]
    for variant in variants:
        seeds, seconds = str(len(variant.results)), _spread(variant.by_draw("seconds"), 1, 1)
        rows.append(
            [
                variant.label,
                seeds,
                *(_spread(variant.by_draw(key)) for key in columns),
                _stored(variant),
                seconds,
            ]
        )
        for name in next(iter(variant.results.values()))["other_classifiers"]:
            cells = (_spread(variant.by_draw("other_classifiers", name, key)) for key in columns)
            rows.append([f"{variant.label}, {name.replace('_', ' ')}", seeds, *cells, "–", "–"])
    return rows


def _stored(variant: Variant) -> str:
    mean, _ = mean_and_deviation(list(variant.by_draw("stored_bytes").values()))
    return "–" if mean is None else EngFormatter("B", places=1 if mean >= 1000 else 0)(round(mean))


def _paired_table(pairs: Sequence[tuple[Variant, Variant]]) -> str:
    rows = [["Method", "Pairs", *(title.removesuffix(" (%)") for title in FIGURES.values())]]
    for variant, other in pairs:
        rows.append([variant.label, str(len(variant.results.keys() & other.results.keys()))])
        for key in FIGURES:
            mean, reach = paired_difference(variant.by_draw(key), other.by_draw(key))
            cell = "–" if mean is None else f"{100 * mean:+.2f}"
            if mean is not None and reach is not None:
                cell += f" [{100 * (mean - reach):+.2f}, {100 * (mean + reach):+.2f}]"
            rows[-1].append(cell)
    return tables.markdown(rows)


def _record(variant: Variant, partner: Variant | None) -> dict[str, object]:
    record: dict[str, object] = {
        "method": variant.method,
        "grid": variant.point,
        "seeds": len(variant.results),
    }
    for key in (*FIGURES, "seconds"):
        record[key], record[f"{key}_std"] = mean_and_deviation(list(variant.by_draw(key).values()))
    for key in FIGURES if partner else ():
        assert partner is not None
        difference = paired_difference(variant.by_draw(key), partner.by_draw(key))
        record[f"{key}_difference"], record[f"{key}_difference_ci95"] = difference
    for key in ("final_accuracy", "forward_transfer", "learning_accuracy", "stored_bytes"):
        record[key], record[f"{key}_std"] = mean_and_deviation(list(variant.by_draw(key).values()))
    return record
