"""Checks that new runs have the same settings, data and code as those already in the output folder."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from avalanche_subspace.core import migration
from avalanche_subspace.core.state import Arguments, PlainState, without_unused
from avalanche_subspace.experiments.config.components import find
from avalanche_subspace.experiments.config.keypaths import differences, get_value, set_value
from avalanche_subspace.experiments.config.plan import Run, point_folder
from avalanche_subspace.experiments.config.schema import (
    DATA_KEYS,
    MACHINE_KEYS,
    RESULT_NEUTRAL_ARGUMENTS,
    Settings,
    Spec,
    load_config,
)
from avalanche_subspace.experiments.config.settings import checked_settings, with_defaults
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.folder import OutputFolder, RunFolder
from avalanche_subspace.experiments.records import changed_files


def check_compatible(output: OutputFolder, runs: list[Run], fingerprinted: Sequence[Run] = ()) -> None:
    """Refuse changed settings, data or code. New seeds, methods and grid values may join a folder.

    Data and code are compared only for the ``fingerprinted`` runs, whose ``inputs`` are known.
    """
    output.check_report_can_be_written()
    if not output.read_info():
        _refuse_users_folders(output, runs)
    by_variant = {run.folder.parent: run for run in runs}
    by_method = {run.method: run for run in runs}
    for folder in _started_runs(output):
        # Each stored run is compared with the closest new one: at its grid point, of its method, or any.
        variant_path = output.relative_path(folder).parent
        run = by_variant.get(variant_path) or by_method.get(variant_path.parts[0], runs[0])
        changes = list(_changed_settings(folder, variant_path, run))
        if not changes and folder.inputs.exists():
            changes = _changed_inputs(folder, variant_path, fingerprinted)
        if changes:
            raise UsageError(
                f"{output.path} holds runs with other settings. In {folder.path}, {'; '.join(changes)}. "
                "Choose another --output, or delete those runs."
            )


def with_recorded_defaults(output: OutputFolder, runs: list[Run]) -> list[Run]:
    """Give the runs the defaults that their method began with in this folder, so that all seeds agree."""
    recorded_benchmark: Spec = {}
    recorded_plugins: dict[str, list[Spec]] = {}
    for folder in _started_runs(output):
        method = output.relative_path(folder).parts[0]
        if method not in recorded_plugins:
            config = load_config(folder.config)
            recorded_benchmark = config.benchmark
            recorded_plugins[method] = next(iter(config.methods.values())).plugins

    result = []
    for run in runs:
        benchmark = migration.with_recorded_defaults(run.settings.benchmark, recorded_benchmark)
        plugins = list(run.settings.plugins)
        for index, recorded in enumerate(recorded_plugins.get(run.method, [])[: len(plugins)]):
            plugins[index] = migration.with_recorded_defaults(plugins[index], recorded)
        result.append(replace(run, settings=run.settings.but(benchmark=benchmark, plugins=plugins)))
    return result


def _started_runs(output: OutputFolder) -> list[RunFolder]:
    return [folder for folder in output.runs() if folder.has_started()]


def _refuse_users_folders(output: OutputFolder, runs: list[Run]) -> None:
    for run in runs:
        folder = output.run(run.folder)
        if not folder.has_started() and folder.path.exists() and any(folder.path.iterdir()):
            raise UsageError(
                f"{folder.path} was not written by the runner, and would be overwritten. "
                "Choose another --output."
            )


def _changed_settings(folder: RunFolder, variant_path: Path, run: Run) -> Iterator[str]:
    """Describe how the settings of the run stored in ``folder`` differ from those of the new ``run``."""
    assert run.resolved
    config = load_config(folder.config)
    [method] = config.methods
    stored = config.settings(method).model_dump()
    new = run.resolved.model_dump()
    # Of another method only the data is compared, since the classes that it names may no longer exist.
    keys = set(new) - MACHINE_KEYS if method == run.method else set(DATA_KEYS)
    old = new | {key: stored[key] for key in keys}
    with suppress(UsageError):
        old = _resolve_stored(Settings(**old), run.resolved, method).model_dump()

    if bool(config.orders) != (run.order is not None):
        yield f"{method} ran {'with' if config.orders else 'without'} orders"
    elif config.orders:
        new["benchmark"]["seed"] = old["benchmark"]["seed"]
    if run.folder.parent != variant_path:  # The runs are at different grid points.
        for key in run.point:
            _copy_value(old, new, key)

    for section in sorted(keys):
        has_fingerprint = section == "benchmark" and folder.inputs.exists()
        for key, before, now in differences(old[section], new[section], section):
            is_neutral = key.rpartition(".")[2] in RESULT_NEUTRAL_ARGUMENTS
            if not is_neutral and not _is_moved_file(before, now, has_fingerprint):
                yield f"{key} was {before} and is now {now}"

    had_grid = len(variant_path.parts) > 1
    if method == run.method and bool(point_folder(run.point)) != had_grid:
        yield f"{method} ran {'with' if had_grid else 'without'} a grid"


def _copy_value(source: Arguments, target: Arguments, key: str) -> None:
    """Copy one setting. An argument of the strategy may be under either ``training`` or ``strategy``."""
    for alias in (key, key.replace("training.", "strategy.", 1), key.replace("strategy.", "training.", 1)):
        with suppress(KeyError, UsageError):
            set_value(target, alias, get_value(source, alias))


def _resolve_stored(stored: Settings, new: Settings, method: str) -> Settings:
    """Fill in the defaults of stored settings, unless that would import what the new config does not name."""
    if not _import_paths(stored.model_dump()) <= _import_paths(new.model_dump()):
        return stored
    plugins = [_without_unused_arguments(migration.with_earlier_defaults(spec)) for spec in stored.plugins]
    benchmark = migration.with_earlier_defaults(stored.benchmark)
    return with_defaults(checked_settings(stored.but(benchmark=benchmark, plugins=plugins), method))


def _without_unused_arguments(spec: Spec) -> Spec:
    """Drop the stored arguments that a plugin would refuse, because its mode does not use them."""
    plugin_class = find(spec["type"], "plugin")
    arguments = {key: value for key, value in spec.items() if key != "type"}
    if isinstance(plugin_class, type) and issubclass(plugin_class, PlainState):
        with suppress(ValueError, TypeError):
            arguments = without_unused(plugin_class, arguments)
    return {"type": spec["type"]} | arguments


def _import_paths(value: Any) -> set[str]:
    if isinstance(value, dict):
        return _import_paths(list(value.values()))
    if isinstance(value, list):
        return set().union(*map(_import_paths, value))
    if isinstance(value, str) and re.fullmatch(r"[^\W\d]\w*([.:]\w+)+", value):
        return {value}
    return set()


def _is_moved_file(before: Any, now: Any, has_fingerprint: bool) -> bool:
    """Return whether two values may be the old and the new path of one file."""
    if not all(isinstance(value, str) and Path(value).is_absolute() for value in (before, now)):
        return False
    if has_fingerprint:  # The content is compared later, so the path does not matter.
        return True
    return Path(before).name == Path(now).name and not Path(before).exists()


def _changed_inputs(folder: RunFolder, variant_path: Path, runs: Sequence[Run]) -> list[str]:
    """Describe how the data and the user's code have changed since the run in ``folder`` began."""
    recorded = folder.recorded_inputs()
    changes = []
    for run in runs:
        is_comparable = _should_have_same_data(folder, variant_path, run)
        if is_comparable and run.inputs.get("data", recorded["data"]) != recorded["data"]:
            changes.append("the data has changed since that run began")
        changes += [
            f"the code of {name} has changed since that run began (to go on anyway, delete its inputs.json)"
            for name in changed_files(recorded["files"], run.inputs.get("files", {}))
        ]
    return list(dict.fromkeys(changes))


def _should_have_same_data(folder: RunFolder, variant_path: Path, run: Run) -> bool:
    if run.folder.name.partition("-order-")[2] != folder.path.name.partition("-order-")[2]:
        return False
    grid_varies_data = "benchmark" in variant_path.name or any(
        key.startswith("benchmark") for key in run.point
    )
    return run.folder.parent == variant_path or not grid_varies_data
