"""Taking an output folder for a sweep, without mixing it with another's runs."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from avalanche_subspace.experiments import storage
from avalanche_subspace.experiments.config import Config, load_config
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.keypaths import differences, get_value, set_value
from avalanche_subspace.experiments.plan import Run, point_folder
from avalanche_subspace.experiments.yaml_files import dump_yaml

# These say where a run happens, not what it is.
_MACHINE_KEYS = ("device", "threads")


@contextmanager
def locked(output: Path) -> Iterator[None]:
    output.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(output / storage.LOCK).acquire(timeout=0)
    except Timeout:
        raise UsageError(
            f"Another run is writing to {output}. Wait for it to end, or choose another --output."
        ) from None
    with lock:
        yield


def refuse_other_settings(output: Path, runs: list[Run]) -> None:
    """New seeds, methods and grid values may join a folder. Changed settings may not."""
    if not (output / storage.COMPARISON).exists():
        for name in storage.REPORT_FILES:
            if (output / name).exists():
                raise UsageError(
                    f"{output / name} is not ours, and would be overwritten. Choose another --output."
                )
    planned = {run.folder.parent: run for run in runs}
    of_method = {run.method: run for run in runs}
    for folder in storage.run_folders(output):
        if not any((folder / name).exists() for name in (storage.RESULT, storage.CHECKPOINT)):
            continue
        config = load_config(folder / storage.CONFIG)
        [method] = config.methods
        place = folder.parent.relative_to(output)
        run = planned.get(place) or of_method.get(method, runs[0])
        old, new = config.settings(method), copy.deepcopy(run.settings)
        for key in run.point if place not in planned else ():
            with suppress(KeyError, UsageError):
                set_value(new, key, get_value(old, key))
        keys = set(new) - set(_MACHINE_KEYS) if method in of_method else {"benchmark", "validation"}
        changes = [line for key in sorted(keys) for line in differences(old[key], new[key], key)]
        if method in of_method and bool(point_folder(run.point)) != (len(place.parts) > 1):
            changes.append(f"{method} ran {'without' if run.point else 'with'} a grid")
        if changes:
            raise UsageError(
                f"{output} holds runs with other settings. In {folder}, {'; '.join(changes)}. "
                "Choose another --output, or delete those runs."
            )


def write_plan(output: Path, config: Config, name: str, pending: list[Run]) -> None:
    path = output / storage.COMPARISON
    earlier = storage.read_json(path)["methods"] if path.exists() else []
    about: dict[str, Any] = config.model_dump(include={"description", "notes", "baseline", "rank_by"})
    storage.write_json(
        path, {"name": name, **about, "methods": list(dict.fromkeys([*config.methods, *earlier]))}
    )
    for run in pending:
        if (output / run.folder / storage.RESULT).exists():
            continue
        (output / run.folder).mkdir(parents=True, exist_ok=True)
        storage.write_text(output / run.folder / storage.CONFIG, dump_yaml(run.as_config()))
