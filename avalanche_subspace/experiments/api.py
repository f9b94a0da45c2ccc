"""The runner from a script or a notebook."""

import json
import os
import pickle
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import TYPE_CHECKING, Any

import pandas as pd

from avalanche_subspace.experiments.config.catalog import find_config
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.folder import OutputFolder, RunFolder
from avalanche_subspace.experiments.records import Result
from avalanche_subspace.experiments.report.results import load_variants, require_runs, unfinished_runs
from avalanche_subspace.experiments.request import Request

if TYPE_CHECKING:
    from torch import nn

_FIGURES = ("average_accuracy", "average_incremental_accuracy", "average_max_forgetting")


def compare(
    config: str | Path | Mapping[str, Any],
    output: str | Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    methods: Sequence[str] = (),
    seeds: Sequence[int] = (),
    jobs: int = 1,
    processes: int = 1,
) -> pd.DataFrame:
    """Do what ``avalanche-subspace run`` does, and return ``load_results(output)``.

    The runs have processes of their own, so your classes must be in a module that those can import.

    Args:
        config: a shipped name, the path of a YAML file, or a dictionary with the same keys.
        output: the folder for the runs. Runs that are finished there are not repeated.
        overrides: settings to change, such as ``{"optimizer.lr": 0.1}``.
        methods: the methods to run. By default, all.
        seeds: the training seeds. By default, the config's.
        jobs: the number of runs at a time.
        processes: the number of processes that share each run, with a GPU each if there are GPUs.

    Raises:
        ValueError: if the config, its data or the folder is wrong. Nothing has been trained then.
        RuntimeError: if no run has finished. If only some have failed, there is a warning instead.

    Examples:
        >>> table = compare("quickstart", folder, methods=["naive"], overrides={"training.train_epochs": 1})
        >>> list(table["method"])
        ['naive']
    """
    changes = dict(overrides or {}) | ({"seeds": list(seeds)} if len(seeds) else {})
    with _as_value_error():
        source = _as_data(config) if isinstance(config, Mapping) else find_config(os.fspath(config))
        chosen = (methods,) if isinstance(methods, str) else tuple(methods)
        failures = _in_new_process(Request(source, Path(output), _as_data(changes), chosen, jobs, processes))
    if (table := load_results(output)).empty:
        raise RuntimeError("\n".join(["The comparison failed:", *failures]))
    return table


def load_results(output: str | Path) -> pd.DataFrame:
    """The finished runs of an output folder, one row each. A warning names any others.

    The columns are ``method``, ``seed``, ``order`` if there are orders, each key of a grid, the figures of
    the report as fractions (those on validation data start with ``validation_``), ``stored_bytes``,
    ``seconds``, ``accuracy_matrix`` and ``folder``. A search's trials are in ``output/_search``.

    Examples:
        >>> table = load_results(finished)
        >>> table.groupby("method")["average_accuracy"].mean().index.tolist()
        ['ours']
    """
    with _as_value_error():
        require_runs(folder := OutputFolder(Path(output)))
        variants, missing = load_variants(folder), unfinished_runs(folder)
    if missing:
        warnings.warn(
            f"Left out: {'; '.join(f'{run} ({state})' for run, state in missing.items())}", stacklevel=2
        )
    return pd.DataFrame(
        [_row(result, v.folders[draw]) for v in variants for draw, result in sorted(v.results.items())]
    )


def load_model(run: str | Path, *, trusted: bool = False) -> "nn.Module":
    """The model that one run scored, on the CPU and in evaluation mode, with its heads as they have grown.

    Its ``class_names`` has the name for each output, or one such list for each task head. Its
    ``normalization`` is the mean and deviation that the benchmark's ``normalize`` used, or None.

    No stored code runs, and nothing is imported from the output folder. A class of your own must be
    importable from elsewhere, or have been imported.

    Args:
        run: the run's folder.
        trusted: whether its config may build the model with any installed function. Otherwise it may name
            only modules, your own functions, and the model builders of well-known libraries.

    Examples:
        >>> model = load_model(finished / "ours" / "seed-0")
        >>> model.class_names[:3]
        ['0', '1', '2']
    """
    from avalanche_subspace.experiments.run import final_model

    with _as_value_error():
        return final_model.load(RunFolder(Path(run)), trusted)


def _row(result: Result, folder: RunFolder) -> dict[str, object]:
    row: dict[str, object] = {"method": result["method"], "seed": result["seed"], **result["grid"]}
    row |= {
        key: result.get(key)
        for key in (*_FIGURES, "final_accuracy", "forward_transfer", "learning_accuracy", "stored_bytes")
    }
    row |= {} if result["order"] is None else {"order": result["order"]}
    row |= {f"validation_{key}": result["validation"].get(key) for key in _FIGURES if result["validation"]}
    row = {
        key: float("nan") if value is None and key not in result["grid"] else value
        for key, value in row.items()
    }
    return row | {
        "seconds": result["seconds"],
        "accuracy_matrix": result["accuracy_matrix"],
        "folder": str(folder.path),
    }


def _in_new_process(request: Request) -> list[str]:
    """Workers that started from here would import the caller's script, and run it again."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUTF8": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "request")).write_bytes(pickle.dumps(request))
        code = f"from {Request.__module__} import carry_out_file; carry_out_file({str(file)!r})"
        with Popen(
            [sys.executable, "-c", code], env=environment, stdout=PIPE, stderr=STDOUT, encoding="utf-8"
        ) as process:
            try:
                for line in process.stdout or ():
                    print(line, end="", file=sys.stderr)  # A notebook shows only what Python prints.
            except KeyboardInterrupt:
                process.kill()
                raise
        if process.returncode:
            raise RuntimeError(
                f"The comparison failed with status {process.returncode}. Its output is above."
            )
        if isinstance(outcome := pickle.loads(file.read_bytes()), UsageError):
            raise outcome
    return outcome


def _as_data(value: Any) -> Any:
    """With only what a file could hold."""
    return json.loads(json.dumps(value, default=_plain))


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range | Mapping):
        return list(value) if isinstance(value, range) else dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if (name := getattr(value, "__qualname__", "<")).count("<") or value.__module__ == "__main__":
        raise ValueError(
            f"A config cannot hold {value!r}. Give a class or function from a module that can be imported, "
            "as {'type': it, ...its arguments}."
        )
    return f"{value.__module__}.{name}"


@contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise ValueError(str(error)) from error
