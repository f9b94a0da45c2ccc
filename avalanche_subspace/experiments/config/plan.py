"""From a config to its runs: methods × grid points × seeds."""

import copy
import hashlib
import itertools
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from avalanche_subspace._state import Arguments
from avalanche_subspace.experiments.config.keypaths import set_value
from avalanche_subspace.experiments.config.schema import Config, Settings, validated
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.folder import OutputFolder
from avalanche_subspace.experiments.records import Inputs, Point

MAX_RUNS = 2000
_MAX_FOLDER_NAME = 120


@dataclass(frozen=True)
class Run:
    """``in_force`` is ``settings`` with every default. ``inputs`` has fingerprints of the data and code."""

    method: str
    seed: int
    settings: Settings
    point: Point = field(default_factory=dict)
    in_force: Settings | None = None
    inputs: Inputs = field(default_factory=Inputs)

    @property
    def folder(self) -> Path:
        """Relative to the output folder."""
        return Path(self.method, point_folder(self.point), f"seed-{self.seed}")

    def as_config(self) -> Arguments:
        """A config that holds this run alone."""
        shared = {"benchmark": None} | (self.in_force or self.settings).but(
            threads=self.settings.threads
        ).model_dump()
        method = {"strategy": shared.pop("strategy"), "plugins": shared.pop("plugins")}
        return shared | {"methods": {self.method: method}, "seeds": [self.seed]}


@dataclass(frozen=True)
class Options:
    """What all the runs of a sweep share, and what does not change their results."""

    output: OutputFolder
    share_first_experience: bool = False
    progress_bars: bool = False
    jobs: int = 1
    processes: int = 1


def digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:12]


def point_label(point: Point) -> str:
    return ",".join(f"{key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in point.items())


def point_folder(point: Point) -> str:
    name = quote(point_label(point), safe="=,+")
    return name if len(name) <= _MAX_FOLDER_NAME else f"{name[: _MAX_FOLDER_NAME - 13]}-{digest(point)}"


def expand(config: Config) -> list[Run]:
    """Seed by seed, so that a sweep cut short has compared every method."""
    count = len(config.seeds) * sum(_size(config.grid) * _size(m.grid) for m in config.methods.values())
    if count > MAX_RUNS:
        raise UsageError(f"The methods, grid and seeds make {count:,} runs, and the limit is {MAX_RUNS:,}")
    variants = []
    for name, method in config.methods.items():
        for shared, own in itertools.product(_points(config.grid), _points(method.grid)):
            if twice := shared.keys() & own.keys():
                raise UsageError(f"methods.{name}.grid: {twice.pop()} is in the shared grid too")
            settings = config.settings(name).model_dump()
            try:
                for key, value in (shared | own).items():
                    set_value(settings, key, copy.deepcopy(value))
                    _refuse_masked(key, settings)
                variants.append((name, validated(Settings, settings), shared | own))
            except UsageError as error:
                raise UsageError(f"In the grid of method {name}, {error}") from error
    return [Run(name, seed, settings, point) for seed in config.seeds for name, settings, point in variants]


def _refuse_masked(key: str, settings: Arguments) -> None:
    section, _, name = key.partition(".")
    if section == "training" and isinstance(settings["strategy"], dict) and name in settings["strategy"]:
        raise UsageError(f"{key} has no effect, because the method's strategy sets {name} itself")


def _size(grids: list[dict[str, list[Any]]]) -> int:
    return sum(math.prod(map(len, grid.values())) for grid in grids) or 1


def _points(grids: list[dict[str, list[Any]]]) -> list[Point]:
    return [
        dict(zip(grid, values, strict=True))
        for grid in grids or [{}]
        for values in itertools.product(*grid.values())
    ]
