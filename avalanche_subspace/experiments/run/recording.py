"""What a run writes about itself: the comparison's curves, its hyperparameters and its result."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from avalanche_subspace.experiments import storage
from avalanche_subspace.experiments.config.plan import Run, point_label
from avalanche_subspace.experiments.folder import RunFolder
from avalanche_subspace.experiments.records import Figures, Origin, Result
from avalanche_subspace.experiments.run.checkpoint import Progress
from avalanche_subspace.experiments.run.evaluation import MAIN
from avalanche_subspace.experiments.run.events import EventLog
from avalanche_subspace.experiments.run.streams import Streams
from avalanche_subspace.metrics.formulas import forward_transfer, max_forgetting, seen_accuracies

_HEADLINES = ("average_accuracy", "average_incremental_accuracy", "average_max_forgetting", "seconds")
_KEPT_CURVES = (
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
    # The same columns for every run: TensorBoard takes them from whichever it reads first.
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
    log.log_hyperparameters(values, [f"Comparison/{name}" for name in _HEADLINES])


def log_comparison(loggers: Sequence[Any], progress: Progress, streams: Streams) -> None:
    """Against the experience, so that methods overlay whatever their numbers of steps."""
    step = progress.experiences - 1
    values: dict[str, object] = {"Comparison/seconds": progress.seconds}
    for stream, group in (("test", "Comparison"), ("validation", "Comparison_on_validation")):
        if stream in progress.matrices:
            figures = _figures(progress, streams, stream)
            figures["average_accuracy"] = fmean(figures["accuracy_matrix"][-1][: step + 1])
            values |= {f"{group}/{name}": figures.get(name) for name in _HEADLINES[:3]}
    row = progress.matrices["test"][MAIN][-1]
    values |= {
        f"Experience_accuracy/Exp{index:03}": accuracy for index, accuracy in enumerate(row[: step + 1])
    }
    for tag, value in values.items():
        for logger in loggers:
            logger.log_single_metric(tag, value, step)


def write_results(
    folder: RunFolder,
    run: Run,
    progress: Progress,
    streams: Streams,
    log: EventLog,
    origin: Origin,
    stored_bytes: int,
) -> None:
    curves = {"boundaries": progress.boundaries, "curves": log.scalars(_KEPT_CURVES)}
    storage.write_json(folder.scalars, curves, indent=None)
    for (name, experience), image in log.images("EOPC/").items():
        with storage.atomic(folder.path / f"eopc-{experience:03}-{name}.png") as file:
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
    # Last, since it marks the run as finished.
    storage.write_json(folder.result, result)


def _figures(progress: Progress, streams: Streams, stream: str, classifier: str = MAIN) -> Figures:
    matrix = progress.matrices[stream][classifier]
    sizes = [len(experience.dataset) for experience in getattr(streams, stream)]
    return figures_of(matrix, sizes, joint=len(matrix) < progress.experiences)


def figures_of(matrix: list[list[float]], sizes: list[int], *, joint: bool = False) -> Figures:
    return {
        "accuracy_matrix": matrix,
        "average_accuracy": fmean(matrix[-1]),
        "average_incremental_accuracy": None if joint else fmean(seen_accuracies(matrix, sizes)),
        "average_max_forgetting": 0.0 if joint else max_forgetting(matrix),
        "test_sizes": sizes,
    }
