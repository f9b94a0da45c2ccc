"""The finished runs of an output folder, grouped, ranked and paired."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from avalanche_subspace.experiments import storage
from avalanche_subspace.experiments.config.keypaths import differences
from avalanche_subspace.experiments.config.plan import ORDER_KEYS, parts_of, point_label
from avalanche_subspace.experiments.config.schema import IDLE_ARGUMENTS
from avalanche_subspace.experiments.config.yaml_files import read_yaml
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.folder import OutputFolder, RunFolder
from avalanche_subspace.experiments.records import Point, Result
from avalanche_subspace.metrics.formulas import learning_accuracy

_OF_A_COMPARISON = ("benchmark", "validation", "shortened")
_OF_A_METHOD = (*_OF_A_COMPARISON, "model", "optimizer", "scheduler", "criterion", "training", "methods")


# What pairs two runs: the class order, which is empty if there is only one, and the seed.
Draw = tuple[str, int]


@dataclass
class Variant:
    """A method at one grid point, with the class orders pooled: its results and folders, by draw."""

    method: str
    values: Point
    results: dict[Draw, Result] = field(default_factory=dict)
    folders: dict[Draw, RunFolder] = field(default_factory=dict)

    @property
    def point(self) -> str:
        return point_label(self.values)

    @property
    def label(self) -> str:
        return f"{self.method} ({self.point})" if self.point else self.method

    @property
    def first(self) -> RunFolder:
        return self.folders[min(self.folders)]

    def by_draw(self, *keys: str) -> dict[Draw, float]:
        """The figure under these nested keys, for the runs that have it."""
        values: dict[Draw, Any] = dict(sorted(self.results.items()))
        for key in keys:
            values = {draw: value[key] for draw, value in values.items() if value.get(key) is not None}
        return values


def without_order(point: Point) -> Point:
    return {key: value for key, value in point.items() if key not in ORDER_KEYS}


def require_runs(output: OutputFolder) -> None:
    if not output.runs() and not output.search.runs():
        inner = ", ".join(map(str, output.inner_comparisons()))
        advice = "Give the folder that was the --output of a run."
        found = f" These comparisons are inside it, and are not merged: {inner}." if inner else ""
        raise UsageError(f"{output.path} holds no runs. {advice}{found}")


def load_variants(output: OutputFolder) -> list[Variant]:
    """In the config's order."""
    variants: dict[tuple[str, str], Variant] = {}
    for folder in filter(RunFolder.is_finished, output.runs()):
        result = storage.read_json(folder.result)
        for figures in (result, *result["other_classifiers"].values()):
            figures["final_accuracy"] = fmean(figures["accuracy_matrix"][-1], figures["test_sizes"])
            figures["learning_accuracy"] = learning_accuracy(figures["accuracy_matrix"])
        variant = Variant(result["method"], without_order(result["grid"]))
        variant = variants.setdefault((variant.method, variant.point), variant)
        order = parts_of(result["grid"])[1] | (
            {} if result["order"] is None else {"benchmark.seed": result["order"]}
        )
        if twin := variant.folders.get(draw := (point_label(order), result["seed"])):
            raise UsageError(f"{twin.path} and {folder.path} are the same method and seed. Move one out.")
        variant.results[draw], variant.folders[draw] = result, folder
    _refuse_strangers(list(variants.values()))
    places = {method: index for index, method in enumerate(output.about().get("methods", []))}
    return sorted(variants.values(), key=lambda variant: places.get(variant.method, len(places)))


def _refuse_strangers(variants: Sequence[Variant]) -> None:
    """Runs that were copied in from another comparison."""
    varied = {key for variant in variants for result in variant.results.values() for key in result["grid"]}
    varied |= {
        "benchmark.seed" for variant in variants for r in variant.results.values() if r["order"] is not None
    }
    for variant in variants:
        pairs = [(variant.first, folder, _OF_A_METHOD) for folder in variant.folders.values()]
        for first, second, keys in [(variants[0].first, variant.first, _OF_A_COMPARISON), *pairs]:
            configs = [read_yaml(folder.config) or {} for folder in (first, second)]
            ours, theirs = ({key: config.get(key) for key in keys} for config in configs)
            for where, one, other in differences(ours, theirs):
                if not any(f"{where}.".startswith(f"{key}.") for key in varied) and _matters(
                    where, one, other
                ):
                    raise UsageError(
                        f"{first.path} and {second.path} belong to different comparisons: {where} is {one} "
                        f"in one and {other} in the other. Move one out."
                    )


def _matters(key: str, *values: Any) -> bool:
    """Files may have moved between two runs, and a later run may record more settings."""
    are_places = all(isinstance(value, str) and Path(value).is_absolute() for value in values)
    is_unknown = any(value in ("unset", None) for value in values)
    return not (are_places or is_unknown or key.rpartition(".")[2] in IDLE_ARGUMENTS)


def unfinished_runs(output: OutputFolder) -> dict[str, str]:
    """Each one's place, and its error if it failed."""
    return {
        output.place_of(folder).as_posix(): (
            f"failed: {folder.error()}"
            if folder.failure.exists()
            else "its result is damaged, and the run command writes it again"
            if folder.result.exists()
            else "not finished"
        )
        for folder in output.runs()
        if not folder.is_finished()
    }


def mean_and_deviation(values: Sequence[float]) -> tuple[float | None, float | None]:
    return fmean(values) if values else None, stdev(values) if len(values) > 1 else None


def paired_difference(
    ours: dict[Draw, float], theirs: dict[Draw, float]
) -> tuple[float | None, float | None]:
    """The mean difference on the draws that both have, and the half-width of its 95 % Student interval.

    The seeds of one order are not independent, so with several orders each counts once, by its mean.
    """
    by_order: dict[str, list[float]] = {}
    for draw in sorted(ours.keys() & theirs.keys()):
        by_order.setdefault(draw[0], []).append(ours[draw] - theirs[draw])
    differences = (
        list(map(fmean, by_order.values())) if len(by_order) > 1 else next(iter(by_order.values()), [])
    )
    mean, deviation = mean_and_deviation(differences)
    count = len(differences)
    return mean, None if deviation is None else float(stdtrit(count - 1, 0.975)) * deviation / count**0.5
