"""Logs a run's hyperparameters and summary curves to TensorBoard, and writes its result files."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from avalanche_subspace.experiments import storage
from avalanche_subspace.experiments.config.plan import Run, point_label
from avalanche_subspace.experiments.folder import RunFolder
from avalanche_subspace.experiments.records import Figures, Provenance, Result
from avalanche_subspace.experiments.run.checkpoint import Progress
from avalanche_subspace.experiments.run.evaluation import MAIN
from avalanche_subspace.experiments.run.events import EventLog
from avalanche_subspace.experiments.run.streams import Streams
from avalanche_subspace.metrics.formulas import forward_transfer, max_forgetting, seen_accuracies

_MAIN_METRICS = ("average_accuracy", "average_incremental_accuracy", "average_max_forgetting")
# TensorBoard tags with these prefixes are copied to scalars.json, from which the report draws its figures.
_SAVED_TAGS = (
    "Hessian",
    "EOPC",
    "Protection",
    "Consolidation",
    "Forgetting",
    "GaussianHead",
    "GPM",
    "CurvaturePath",
    "Loss_Epoch",
    "Finetune",
    "Validation",
    "Schedule",
)


def log_hyperparameters(log: EventLog, run: Run) -> None:
    """Log the run's row in TensorBoard's HParams table."""
    # Every run logs the same columns, because TensorBoard takes them from the first run that it reads.
    settings = run.settings
    training = settings.arguments
    values = {
        "method": run.method,
        "seed": run.seed,
        "grid": point_label(run.point),
        "strategy": settings.strategy["type"],
        "plugins": ", ".join(plugin["type"] for plugin in settings.plugins),
        "model": settings.model["type"],
        "optimizer": settings.optimizer["type"],
        "lr": settings.optimizer.get("lr", "default"),
        "train_epochs": training.get("train_epochs", 1),
        "train_mb_size": training.get("train_mb_size", 1),
    }
    log.log_hyperparameters(values, [f"Comparison/{name}" for name in (*_MAIN_METRICS, "seconds")])


def log_comparison(loggers: Sequence[Any], progress: Progress, streams: Streams) -> None:
    """Log the main metrics with the experience as the step, so that the curves of all methods line up."""
    step = progress.experiences - 1
    values: dict[str, object] = {"Comparison/seconds": progress.seconds}
    for stream, group in (("test", "Comparison"), ("validation", "Comparison_on_validation")):
        if stream in progress.matrices:
            figures = _figures(progress, streams, stream)
            figures["average_accuracy"] = fmean(figures["accuracy_matrix"][-1][: step + 1])
            values |= {f"{group}/{name}": figures.get(name) for name in _MAIN_METRICS}
    row = progress.matrices["test"][MAIN][-1]
    for index, accuracy in enumerate(row[: step + 1]):
        values[f"Experience_accuracy/Exp{index:03}"] = accuracy
    for tag, value in values.items():
        for logger in loggers:
            logger.log_single_metric(tag, value, step)


def write_results(
    folder: RunFolder,
    run: Run,
    progress: Progress,
    streams: Streams,
    log: EventLog,
    origin: Provenance,
    stored_bytes: int,
) -> None:
    """Write ``scalars.json``, EOPC's pictures and ``result.json``."""
    curves = {"boundaries": progress.boundaries, "curves": log.scalars(_SAVED_TAGS)}
    storage.write_json(folder.scalars, curves, indent=None)
    for (name, experience), image in log.images("EOPC/").items():
        with storage.atomic_write(folder.path / f"eopc-{experience:03}-{name}.png") as file:
            file.write(image)
    others = [name for name in progress.matrices["test"] if name != MAIN]
    result: Result = {
        "method": run.method,
        "seed": run.seed,
        "order": run.order,
        "stored_bytes": stored_bytes,
        "grid": run.point,
        "seconds": progress.seconds,
        **origin,
        "scenario": streams.scenario(),
        "forward_transfer": forward_transfer(progress.matrices["test"][MAIN], progress.untrained or []),
        **_figures(progress, streams, "test"),
        "other_classifiers": {name: _figures(progress, streams, "test", name) for name in others},
        "validation": _figures(progress, streams, "validation") if streams.validation else None,
    }
    # This file comes last, because it marks the run as finished.
    storage.write_json(folder.result, result)


def _figures(progress: Progress, streams: Streams, stream: str, classifier: str = MAIN) -> Figures:
    matrix = progress.matrices[stream][classifier]
    return figures_of(matrix, streams.sizes(stream), joint=len(matrix) < progress.experiences)


def figures_of(matrix: list[list[float]], sizes: list[int], *, joint: bool = False) -> Figures:
    """Compute the metrics of an accuracy matrix, whose experiences have ``sizes`` test samples."""
    return {
        "accuracy_matrix": matrix,
        "average_accuracy": fmean(matrix[-1]),
        "average_incremental_accuracy": None if joint else fmean(seen_accuracies(matrix, sizes)),
        "average_max_forgetting": 0.0 if joint else max_forgetting(matrix),
        "test_sizes": sizes,
    }
