"""The finished runs of an output folder, grouped, ranked and paired."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from avalanche_subspace.experiments import storage
from avalanche_subspace.experiments.plan import point_label


@dataclass
class Variant:
    """A method at one grid point: its results and folders, by seed."""

    method: str
    point: str
    results: dict[int, dict[str, Any]] = field(default_factory=dict)
    folders: dict[int, Path] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.method} ({self.point})" if self.point else self.method

    def by_seed(self, *keys: str) -> dict[int, float]:
        """The figure under these nested keys, for the seeds that have it."""
        values: dict[int, Any] = dict(sorted(self.results.items()))
        for key in keys:
            values = {seed: value[key] for seed, value in values.items() if value.get(key) is not None}
        return values


def load_variants(output: Path, method_order: Sequence[str]) -> list[Variant]:
    variants: dict[tuple[str, str], Variant] = {}
    for folder in storage.run_folders(output):
        if (folder / storage.RESULT).exists():
            result = storage.read_json(folder / storage.RESULT)
            key = (result["method"], point_label(result["grid"]))
            variant = variants.setdefault(key, Variant(*key))
            variant.results[result["seed"]], variant.folders[result["seed"]] = result, folder
    order = {method: index for index, method in enumerate(method_order)}
    return sorted(variants.values(), key=lambda variant: order.get(variant.method, len(order)))


def unfinished_runs(output: Path) -> dict[str, str]:
    """Each one's folder, and its error if it failed."""
    return {
        folder.relative_to(output).as_posix(): (
            f"failed: {storage.read_json(folder / storage.FAILURE)['error']}"
            if (folder / storage.FAILURE).exists()
            else "not finished"
        )
        for folder in storage.run_folders(output)
        if not (folder / storage.RESULT).exists()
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
