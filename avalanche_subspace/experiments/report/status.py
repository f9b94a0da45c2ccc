"""The ``status`` command, and the accuracy matrices of unfinished runs. Both only read."""

from dataclasses import dataclass, field
from datetime import timedelta
from statistics import fmean

from avalanche_subspace.experiments import storage
from avalanche_subspace.experiments.folder import OutputFolder, RunFolder
from avalanche_subspace.experiments.report import tables
from avalanche_subspace.experiments.report.results import require_runs


@dataclass
class Standing:
    """``done`` is the share of the training samples. A grid's point shows its figures on validation data."""

    place: str
    state: str
    stream: str = "test"
    matrix: list[list[float]] = field(default_factory=list)
    experiences: int = 0
    seconds: float = 0.0
    done: float = 0.0

    @property
    def group(self) -> tuple[str, ...]:
        """Runs of one method in one stage take about as long."""
        return tuple(self.place.split("/")[: 2 if self.place.startswith("_") else 1])


def standings(output: OutputFolder) -> list[Standing]:
    """The search's runs, and then the table's."""
    is_table = output.about().get("has_search", False)
    return [
        _standing(run, output.place_of(run).as_posix(), len(each.place_of(run).parts) > 2 and not is_selected)
        for each, is_selected in ((output.search, False), (output, is_table))
        for run in each.runs()
    ]


def _standing(run: RunFolder, place: str, is_trial: bool) -> Standing:
    if run.is_finished():
        result = storage.read_json(run.result)
        stream = "validation" if is_trial and result["validation"] else "test"
        matrix = (result if stream == "test" else result[stream])["accuracy_matrix"]
        return Standing(place, "finished", stream, matrix, len(matrix[0]), result["seconds"], 1.0)
    ended = "diverged" if run.has_diverged() else "failed" if run.error() else ""
    state = "running" if run.is_running() else ended or ("stopped" if run.has_started() else "waiting")
    if not run.checkpoint.exists():
        return Standing(place, state)
    import torch

    try:
        stored = storage.supported(
            torch.load(run.checkpoint, "cpu", weights_only=True, mmap=True), run.checkpoint
        )
    except Exception:  # Resuming names the cause, and the other runs are still worth showing.
        return Standing(place, f"{state}, with an unreadable checkpoint")
    progress, sizes = stored["progress"], stored["train_sizes"]
    stream = "validation" if is_trial and "validation" in progress["matrices"] else "test"
    matrix, done = progress["matrices"].get(stream, {}).get("main", []), sum(sizes[: progress["experiences"]])
    return Standing(place, state, stream, matrix, len(sizes), progress["seconds"], done / sum(sizes))


def _seconds_left(run: Standing, runs: list[Standing]) -> float | None:
    """From the run's own pace, or else that of its method, or else that of all."""
    for peers in ([run], [other for other in runs if other.group == run.group], runs):
        if lengths := [other.seconds / other.done for other in peers if other.done]:
            return max(fmean(lengths) - run.seconds, 0)
    return None


def status(output: OutputFolder) -> str:
    require_runs(output)
    runs, rows = standings(output), [["Run", "State", "Experiences", "Accuracy so far (%)", "Time left"]]
    left = {
        run.place: _seconds_left(run, runs) for run in runs if run.state in ("running", "stopped", "waiting")
    }
    for run in runs:
        trained = run.experiences if run.state == "finished" else len(run.matrix)
        accuracy = f"{100 * fmean(run.matrix[-1][:trained]):.1f} on {run.stream}" if run.matrix else "–"
        count = f"{trained}/{run.experiences}" if run.experiences else "–"
        rows.append(
            [run.place, run.state, count, accuracy, _duration(left[run.place]) if run.place in left else "–"]
        )
    states = [run.state for run in runs]
    summary = ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states)) + "."
    if left:
        known = [seconds for seconds in left.values() if seconds is not None]
        total = sum(known) / max(states.count("running"), 1) if known else None
        is_searching = any(place.startswith("_") for place in left)
        summary += f" Time left: {_duration(total)}{', and then the runs of the winners' * is_searching}."
    return f"{tables.markdown(rows)}\n\n{summary}"


def _duration(seconds: float | None) -> str:
    return "not known yet" if seconds is None else f"about {timedelta(seconds=round(seconds))}"


def unfinished_matrices(output: OutputFolder) -> list[str]:
    parts = []
    for run in standings(output):
        if run.state != "finished" and run.matrix:
            rows = [
                [str(index), *(f"{100 * a:.1f}" for a in row[: len(run.matrix)])]
                for index, row in enumerate(run.matrix)
            ]
            parts += [
                f"## Unfinished: {tables.escape_markdown(run.place)}",
                f"It has trained {len(run.matrix)} of {run.experiences} experiences, and is in no table "
                f"above. These are "
                f"its accuracies on {run.stream} data, in %.",
                tables.markdown([["After experience", *map(str, range(len(rows[0]) - 1))], *rows]),
            ]
    return parts
