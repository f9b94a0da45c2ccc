"""From a config to its runs: methods × grid points × orders × seeds."""

import copy
import hashlib
import itertools
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from avalanche_subspace.core.state import Arguments
from avalanche_subspace.experiments.config.keypaths import set_value
from avalanche_subspace.experiments.config.schema import Config, Settings, validated
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.folder import OutputFolder
from avalanche_subspace.experiments.records import Inputs, Point

MAX_RUNS = 2000
ORDER_KEYS = {"benchmark.seed", "benchmark.fixed_class_order", "benchmark.shuffle"}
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
    order: int | None = None

    @property
    def folder(self) -> Path:
        """Relative to the output folder."""
        order = "" if self.order is None else f"-order-{self.order}"
        return Path(self.method, point_folder(self.point), f"seed-{self.seed}{order}")

    def as_config(self) -> Arguments:
        """A config that holds this run alone."""
        shared = {"benchmark": None} | (self.in_force or self.settings).but(
            threads=self.settings.threads
        ).model_dump()
        method = {"strategy": shared.pop("strategy"), "plugins": shared.pop("plugins")}
        orders = {} if self.order is None else {"orders": [self.order]}
        return shared | {"methods": {self.method: method}, "seeds": [self.seed]} | orders


@dataclass(frozen=True)
class Options:
    """What all the runs of a sweep share, and what does not change their results."""

    output: OutputFolder
    share_first_experience: bool = False
    progress_bars: bool = False
    jobs: int = 1
    processes: int = 1


@dataclass(frozen=True)
class Plan:
    """Runs that are left, submitit's ``executor`` if there is one, and what has failed in planning."""

    runs: list[Run]
    options: Options
    executor: Any = None
    is_search: bool = False
    failures: list[str] = field(default_factory=list)


def digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:12]


def point_label(point: Point) -> str:
    return ",".join(f"{key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in point.items())


def point_folder(point: Point) -> str:
    name = quote(point_label(point), safe="=,+")
    return name if len(name) <= _MAX_FOLDER_NAME else f"{name[: _MAX_FOLDER_NAME - 13]}-{digest(point)}"


def expand(config: Config) -> list[Run]:
    """Seed by seed, so that a sweep cut short has compared every method."""
    orders: list[int | None] = [*config.orders] or [None]
    count = (
        len(config.seeds)
        * len(orders)
        * sum(_size(config.grid) * _size(m.grid) for m in config.methods.values())
    )
    if count > MAX_RUNS:
        raise UsageError(f"The methods, grid and seeds make {count:,} runs, and the limit is {MAX_RUNS:,}")
    variants = []
    for name, method in config.methods.items():
        for shared, own in itertools.product(_points(config.grid), _points(method.grid)):
            if twice := shared.keys() & own.keys():
                raise UsageError(f"methods.{name}.grid: {twice.pop()} is in the shared grid too")
            if (config.orders or config.search) and (keys := sorted(ORDER_KEYS & (shared | own).keys())):
                raise UsageError(
                    f"In the grid of method {name}, {keys[0]} is a class order. List those in orders."
                )
            settings = config.settings(name).model_dump()
            try:
                for key, value in (shared | own).items():
                    set_value(settings, key, copy.deepcopy(value))
                    _refuse_masked(key, settings)
                variants.append((name, validated(Settings, settings), shared | own))
            except UsageError as error:
                raise UsageError(f"In the grid of method {name}, {error}") from error
    return [
        Run(name, seed, _in_order(settings, order), point, order=order)
        for seed, order in itertools.product(config.seeds, orders)
        for name, settings, point in variants
    ]


def _in_order(settings: Settings, order: int | None) -> Settings:
    if order is not None and settings.benchmark.get("fixed_class_order") is not None:
        raise UsageError("orders has no effect beside benchmark.fixed_class_order. Give one of the two.")
    return settings if order is None else settings.but(benchmark=settings.benchmark | {"seed": order})


def parts_of(point: Point) -> tuple[Point, Point, Point]:
    """What may be ranked, what chooses the class order, and what else changes the data."""
    parts: tuple[Point, Point, Point] = {}, {}, {}
    for key, value in point.items():
        is_data = key.partition(".")[0] in ("benchmark", "validation", "shortened")
        parts[1 if key in ORDER_KEYS else 2 if is_data else 0][key] = value
    return parts


def point_in(folder_name: str) -> Point:
    """The way back from ``point_folder``."""
    point = {}
    for key, _, text in (
        part.partition("=") for part in re.split(r",(?=[\w.]+=)", unquote(folder_name)) if part
    ):
        point[key] = text
        with suppress(ValueError):
            point[key] = json.loads(text)
    return point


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
