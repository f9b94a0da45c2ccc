"""The finished runs of an output folder, grouped, ranked and paired."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from avalanche_subspace.experiments import storage
from avalanche_subspace.experiments.config.keypaths import differences
from avalanche_subspace.experiments.config.plan import point_label
from avalanche_subspace.experiments.config.schema import IDLE_ARGUMENTS
from avalanche_subspace.experiments.config.yaml_files import read_yaml
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.folder import OutputFolder, RunFolder
from avalanche_subspace.experiments.records import Result

_OF_A_COMPARISON = ("benchmark", "validation")
_OF_A_METHOD = (*_OF_A_COMPARISON, "model", "optimizer", "scheduler", "criterion", "training", "methods")


@dataclass
class Variant:
    """A method at one grid point: its results and folders, by seed."""

    method: str
    point: str
    results: dict[int, Result] = field(default_factory=dict)
    folders: dict[int, RunFolder] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.method} ({self.point})" if self.point else self.method

    @property
    def first(self) -> RunFolder:
        return self.folders[min(self.folders)]

    def by_seed(self, *keys: str) -> dict[int, float]:
        """The figure under these nested keys, for the seeds that have it."""
        values: dict[int, Any] = dict(sorted(self.results.items()))
        for key in keys:
            values = {seed: value[key] for seed, value in values.items() if value.get(key) is not None}
        return values


def load_variants(output: OutputFolder) -> list[Variant]:
    """In the config's order."""
    if not output.runs():
        inner = ", ".join(map(str, output.inner_comparisons()))
        advice = "Give the folder that was the --output of a run."
        found = f" These comparisons are inside it, and are not merged: {inner}." if inner else ""
        raise UsageError(f"{output.path} holds no runs. {advice}{found}")
    variants: dict[tuple[str, str], Variant] = {}
    for folder in filter(RunFolder.is_finished, output.runs()):
        result = storage.read_json(folder.result)
        for figures in (result, *result["other_classifiers"].values()):
            figures["final_accuracy"] = fmean(figures["accuracy_matrix"][-1], figures["test_sizes"])
        key = (result["method"], point_label(result["grid"]))
        variant = variants.setdefault(key, Variant(*key))
        if twin := variant.folders.get(result["seed"]):
            raise UsageError(f"{twin.path} and {folder.path} are the same method and seed. Move one out.")
        variant.results[result["seed"]], variant.folders[result["seed"]] = result, folder
    _refuse_strangers(list(variants.values()))
    order = {method: index for index, method in enumerate(output.about().get("methods", []))}
    return sorted(variants.values(), key=lambda variant: order.get(variant.method, len(order)))


def _refuse_strangers(variants: Sequence[Variant]) -> None:
    """Runs that were copied in from another comparison."""
    varied = {key for variant in variants for result in variant.results.values() for key in result["grid"]}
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
            f"failed: {storage.read_json(folder.failure)['error']}"
            if folder.failure.exists()
            else "its result is damaged, and the run command writes it again"
            if folder.result.exists()
            else "not finished"
        )
        for folder in output.runs()
        if not folder.is_finished()
    }


def rankings(variants: Sequence[Variant], figure: str) -> dict[str, list[Variant]]:
    """For each method with a grid and a validation split, its points from best to worst.

    A point that lacks a seed, perhaps because it diverged there, comes after the complete ones.
    """

    def merit(variant: Variant) -> tuple[int, float]:
        scores = variant.by_seed("validation", figure) or variant.by_seed("validation", "average_accuracy")
        return len(scores), fmean(scores.values())

    ranked: dict[str, list[Variant]] = {}
    for variant in variants:
        if variant.point and variant.by_seed("validation"):
            ranked.setdefault(variant.method, []).append(variant)
    return {method: sorted(points, key=merit, reverse=True) for method, points in ranked.items()}


def mean_and_deviation(values: Sequence[float]) -> tuple[float | None, float | None]:
    return fmean(values) if values else None, stdev(values) if len(values) > 1 else None


def paired_difference(ours: dict[int, float], theirs: dict[int, float]) -> tuple[float | None, float | None]:
    """The mean difference on the seeds that both have, and the half-width of its 95 % Student interval."""
    differences = [value - theirs[seed] for seed, value in ours.items() if seed in theirs]
    mean, deviation = mean_and_deviation(differences)
    count = len(differences)
    return mean, None if deviation is None else float(stdtrit(count - 1, 0.975)) * deviation / count**0.5
