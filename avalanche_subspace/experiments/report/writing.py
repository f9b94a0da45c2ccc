"""The ``report`` command: report.md, table.csv, table.tex and the figures."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from avalanche_subspace.experiments.errors import UsageError, unknown
from avalanche_subspace.experiments.folder import OutputFolder
from avalanche_subspace.experiments.report import tables
from avalanche_subspace.experiments.report.figures import draw_figures
from avalanche_subspace.experiments.report.results import (
    Variant,
    load_variants,
    mean_and_deviation,
    paired_difference,
    rankings,
    unfinished_runs,
)
from avalanche_subspace.experiments.report.setup import origin, setup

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
    about, variants = output.about(), load_variants(output)
    output.check_report_is_ours()
    if baseline is not None and baseline not in (finished := {variant.method for variant in variants}):
        raise UsageError(f"--baseline: {unknown('finished method', baseline, finished)}")
    named = [baseline] if baseline else about.get("baseline", [])
    baselines = _baseline_of(about.get("methods", []), variants, named)
    rank_by = about.get("rank_by", "average_accuracy")
    ranked = rankings(variants, rank_by)
    shown = [v for v in variants if v.method not in ranked or v is ranked[v.method][0]]
    pairs = [(v, other) for v in shown if (other := _partner(v, shown, baselines))]

    rows = _main_rows(shown)
    parts = [f"# {tables.escape_markdown(about.get('name', output.path.resolve().name))}"]
    parts += [tables.escape_markdown(about.get("description", "")), tables.markdown(rows), _LEGEND]
    parts.append(about.get("notes", "").strip())
    parts += setup(shown)
    if missing := unfinished_runs(output):
        lines = [f"- {tables.escape_markdown(f'{run}: {state}')}" for run, state in missing.items()]
        parts += ["## Runs left out", "\n".join(lines)]
    for name in dict.fromkeys(other.method for _, other in pairs):
        table = _paired_table([pair for pair in pairs if pair[1].method == name])
        parts += [f"## Paired differences from {tables.escape_markdown(name)}", table]
    if pairs:
        parts.append("In points, on the seeds that both have; in brackets, the 95 % Student interval.")
    for method, points in ranked.items():
        parts += [f"## Grid of {tables.escape_markdown(method)}, on validation data", _ranking_table(points)]
        parts.append(f"Ranked by `{rank_by}`. The main table has the test figures of the first row only.")
    files = {}
    if shown:
        parts.append("## Figures")
        for name, title, content in draw_figures(shown):
            files[name] = content
            parts.append(f"![{title}]({name})")
        parts += [part for variant in shown for part in _path_pictures(output, variant)]
        parts += origin(variants)

    records = [_record(variant, _partner(variant, shown, baselines)) for variant in shown]
    texts = {
        "report.md": "\n\n".join(filter(None, parts)) + "\n",
        "table.tex": tables.latex(rows),
        "table.csv": tables.comma_separated(records),
    }
    output.write_report(files | {name: text.encode() for name, text in texts.items()})
    return tables.markdown(rows)


_LEGEND = (
    "Mean ± standard deviation over seeds, on the test set. Accuracy is the mean over experiences at the "
    "end, and the next column the accuracy on all their samples then; "
    "incremental accuracy is the mean, over time, of the accuracy on all samples seen; forgetting is "
    "the mean drop from an experience's best accuracy. Time covers training, evaluation and any "
    "spectrum logging."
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
    """The baseline's only row, or the one at the same grid point."""
    rows = [other for other in shown if other.method == baselines.get(variant.method)]
    return (
        rows[0] if len(rows) == 1 else next((other for other in rows if other.point == variant.point), None)
    )


def _spread(values: dict[int, float], scale: float = 100, digits: int = 2) -> str:
    numbers = [n for n in mean_and_deviation(list(values.values())) if n is not None]
    return " ± ".join(f"{scale * number:.{digits}f}" for number in numbers) or "–"


def _main_rows(variants: Sequence[Variant]) -> list[list[str]]:
    first, *others = FIGURES.items()
    columns = dict([first, ("final_accuracy", "On all samples (%)"), *others])
    if any(variant.by_seed("forward_transfer") for variant in variants):
        columns["forward_transfer"] = "Forward transfer (%)"
    rows = [["Method", "Seeds", *columns.values(), "Time (s)"]]
    for variant in variants:
        seeds, seconds = str(len(variant.results)), _spread(variant.by_seed("seconds"), 1, 1)
        rows.append([variant.label, seeds, *(_spread(variant.by_seed(key)) for key in columns), seconds])
        for name in next(iter(variant.results.values()))["other_classifiers"]:
            cells = (_spread(variant.by_seed("other_classifiers", name, key)) for key in columns)
            rows.append([f"{variant.label}, {name.replace('_', ' ')}", seeds, *cells, "–"])
    return rows


def _paired_table(pairs: Sequence[tuple[Variant, Variant]]) -> str:
    rows = [["Method", "Pairs", *(title.removesuffix(" (%)") for title in FIGURES.values())]]
    for variant, other in pairs:
        rows.append([variant.label, str(len(variant.results.keys() & other.results.keys()))])
        for key in FIGURES:
            mean, reach = paired_difference(variant.by_seed(key), other.by_seed(key))
            cell = "–" if mean is None else f"{100 * mean:+.2f}"
            if mean is not None and reach is not None:
                cell += f" [{100 * (mean - reach):+.2f}, {100 * (mean + reach):+.2f}]"
            rows[-1].append(cell)
    return tables.markdown(rows)


def _ranking_table(points: Sequence[Variant]) -> str:
    rows = [
        [
            point.point,
            str(len(point.results)),
            *(_spread(point.by_seed("validation", key)) for key in FIGURES),
        ]
        for point in points
    ]
    return tables.markdown([["Setting", "Seeds", *FIGURES.values()], *rows])


def _record(variant: Variant, partner: Variant | None) -> dict[str, object]:
    record: dict[str, object] = {
        "method": variant.method,
        "grid": variant.point,
        "seeds": len(variant.results),
    }
    for key in (*FIGURES, "seconds"):
        record[key], record[f"{key}_std"] = mean_and_deviation(list(variant.by_seed(key).values()))
    for key in FIGURES if partner else ():
        assert partner is not None
        difference = paired_difference(variant.by_seed(key), partner.by_seed(key))
        record[f"{key}_difference"], record[f"{key}_difference_ci95"] = difference
    for key in ("final_accuracy", "forward_transfer"):
        record[key], record[f"{key}_std"] = mean_and_deviation(list(variant.by_seed(key).values()))
    return record
