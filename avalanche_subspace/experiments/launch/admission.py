"""Whether a sweep may join the runs that an output folder already holds."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from avalanche_subspace.core import migration
from avalanche_subspace.core.state import PlainState, without_unused
from avalanche_subspace.experiments.config.components import find
from avalanche_subspace.experiments.config.keypaths import differences, get_value, set_value
from avalanche_subspace.experiments.config.plan import Run, point_folder
from avalanche_subspace.experiments.config.schema import (
    IDLE_ARGUMENTS,
    MACHINE_KEYS,
    Settings,
    Spec,
    load_config,
)
from avalanche_subspace.experiments.config.settings import checked_settings, with_defaults
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.folder import OutputFolder, RunFolder
from avalanche_subspace.experiments.records import changed_files


def refuse_other_settings(output: OutputFolder, runs: list[Run], inspected: Sequence[Run] = ()) -> None:
    """New seeds, methods and grid values may join a folder. Changed settings, data or code may not.

    The ``inspected`` runs are those whose inputs are known.
    """
    output.check_report_is_ours()
    if not output.about():
        for folder in (output.run(run.folder) for run in runs):
            if not folder.has_started() and folder.path.exists() and any(folder.path.iterdir()):
                raise UsageError(
                    f"{folder.path} is not ours, and would be overwritten. Choose another --output."
                )
    planned = {run.folder.parent: run for run in runs}
    of_method = {run.method: run for run in runs}
    for folder in filter(RunFolder.has_started, output.runs()):
        place = output.place_of(folder).parent
        run = planned.get(place) or of_method.get(place.parts[0], runs[0])
        changes = list(_changed_settings(folder, place, run, place in planned))
        if not changes and folder.inputs.exists():
            changes = _changed_inputs(folder, place, inspected)
        if changes:
            raise UsageError(
                f"{output.path} holds runs with other settings. In {folder.path}, {'; '.join(changes)}. "
                "Choose another --output, or delete those runs."
            )


def with_recorded_defaults(output: OutputFolder, runs: list[Run]) -> list[Run]:
    """A method that began under a default which has changed since goes on with it, in new seeds too."""
    began: dict[str, list[Spec]] = {}
    benchmark: Spec = {}
    for folder in filter(RunFolder.has_started, output.runs()):
        if (method := output.place_of(folder).parts[0]) not in began:
            config = load_config(folder.config)
            began[method], benchmark = next(iter(config.methods.values())).plugins, config.benchmark
    result = []
    for run in runs:
        specs = [dict(spec) for spec in (run.settings.benchmark, *run.settings.plugins)]
        for spec, recorded in zip(specs, [benchmark, *began.get(run.method, ())], strict=False):
            for key, value in _earlier_defaults(
                recorded if recorded.get("type") == spec.get("type") else {}
            ).items():
                if recorded.get(key, value) == value:
                    spec.setdefault(key, value)
        result.append(replace(run, settings=run.settings.but(benchmark=specs[0], plugins=specs[1:])))
    return result


def _earlier_defaults(spec: Spec) -> Spec:
    home, _, name = str(spec.get("type")).replace(":", ".").rpartition(".")
    return (
        migration.earlier_defaults(name, spec) if home.partition(".")[0] in ("", "avalanche_subspace") else {}
    )


def _completed(old: Settings, new: Settings, method: str) -> Settings:
    """With its defaults. What a recorded run names is not imported unless the user's config names it too."""
    if not _named(old.model_dump()) <= _named(new.model_dump()):
        return old
    plugins = []
    for spec in old.plugins:
        kind, arguments = find(spec["type"], "plugin"), _earlier_defaults(spec) | spec
        del arguments["type"]
        if isinstance(kind, type) and issubclass(kind, PlainState):
            with suppress(ValueError, TypeError):
                arguments = without_unused(kind, arguments)
        plugins.append({"type": spec["type"]} | arguments)
    benchmark = _earlier_defaults(old.benchmark) | old.benchmark
    return with_defaults(checked_settings(old.but(benchmark=benchmark, plugins=plugins), method))


def _named(value: Any) -> set[str]:
    """The import paths in some settings."""
    if isinstance(value, dict | list):
        return set().union(*map(_named, value.values() if isinstance(value, dict) else value))
    return {value} if isinstance(value, str) and re.fullmatch(r"[^\W\d]\w*([.:]\w+)+", value) else set()


def _changed_settings(folder: RunFolder, place: Path, run: Run, is_planned: bool) -> Iterator[str]:
    config = load_config(folder.config)
    [method] = config.methods
    assert run.in_force
    old, new = config.settings(method).model_dump(), run.in_force.model_dump()
    keys = set(new) - MACHINE_KEYS if method == run.method else {"benchmark", "validation", "shortened"}
    # What an earlier method names may be gone by now.
    old = new | {key: old[key] for key in keys}
    with suppress(UsageError):
        old = _completed(Settings(**old), run.in_force, method).model_dump()
    if bool(config.orders) != (run.order is not None):
        yield f"{method} ran {'with' if config.orders else 'without'} orders"
    elif config.orders:
        new["benchmark"]["seed"] = old["benchmark"]["seed"]
    for key in () if is_planned else run.point:
        for alias in (
            key,
            key.replace("training.", "strategy.", 1),
            key.replace("strategy.", "training.", 1),
        ):
            with suppress(KeyError, UsageError):
                set_value(new, alias, get_value(old, alias))
    for key in sorted(keys):
        for where, before, now in differences(old[key], new[key], key):
            has_fingerprint = key == "benchmark" and folder.inputs.exists()
            if where.rpartition(".")[2] not in IDLE_ARGUMENTS and not _has_moved(
                before, now, has_fingerprint
            ):
                yield f"{where} was {before} and is now {now}"
    if method == run.method and bool(point_folder(run.point)) != (len(place.parts) > 1):
        yield f"{method} ran {'without' if run.point else 'with'} a grid"


def _has_moved(before: Any, now: Any, has_fingerprint: bool) -> bool:
    """Whether two values are places of one file. With a fingerprint, its content is compared instead."""
    if not all(isinstance(value, str) and Path(value).is_absolute() for value in (before, now)):
        return False
    return has_fingerprint or (Path(before).name == Path(now).name and not Path(before).exists())


def _changed_inputs(folder: RunFolder, place: Path, inspected: Sequence[Run]) -> list[str]:
    old, changes = folder.recorded_inputs(), []
    for run in inspected:
        varies_data = any(key.startswith("benchmark") for key in run.point)
        is_comparable = run.folder.parent == place or not (varies_data or "benchmark" in place.name)
        is_comparable &= run.folder.name.partition("-order-")[2] == folder.path.name.partition("-order-")[2]
        if is_comparable and run.inputs.get("data", old["data"]) != old["data"]:
            changes.append("the data has changed since that run began")
        changes += [
            f"the code of {name} has changed since that run began (to go on anyway, delete its inputs.json)"
            for name in changed_files(old["files"], run.inputs.get("files", {}))
        ]
    return list(dict.fromkeys(changes))
