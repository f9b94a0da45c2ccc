"""The ``run`` command: check a config, then do whichever of its runs are not finished."""

import os
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from avalanche_subspace.experiments import output as folders
from avalanche_subspace.experiments import slurm, storage, workers
from avalanche_subspace.experiments.config import load_config
from avalanche_subspace.experiments.errors import UsageError, unknown
from avalanche_subspace.experiments.plan import Options, Run, expand


def sweep(
    path: Path,
    output: Path,
    *,
    overrides: Sequence[str] = (),
    methods: Sequence[str] = (),
    jobs: int = 1,
    cluster: str | None = None,
) -> int:
    """Returns the number of runs that failed."""
    config = load_config(path, overrides)
    for method in methods:
        if method not in config.methods:
            raise UsageError(f"--methods: {unknown('method', method, config.methods)}")
    runs = expand(config)
    # So that a config can name the user's own modules.
    sys.path += [folder for folder in map(str, (Path.cwd(), path.resolve().parent)) if folder not in sys.path]
    output = output.resolve()
    executor = slurm.make_executor(output, config.slurm, cluster) if cluster else None

    runs = workers.call("check:check_names", runs)
    folders.refuse_other_settings(output, runs)
    chosen = [run for run in runs if not methods or run.method in methods]
    pending = [run for run in chosen if not (output / run.folder / storage.RESULT).exists()]
    workers.call("check:try_building", pending, executor is None)

    with folders.locked(output):
        # Again, since another command may have come and gone meanwhile.
        folders.refuse_other_settings(output, runs)
        if executor is None:
            pending = [_with_threads(run, jobs) for run in pending]
        folders.write_plan(output, config, path.stem, pending)
        print(f"{len(pending)} runs to do, {len(chosen) - len(pending)} already finished.", file=sys.stderr)

        options = Options(
            output, config.share_first_experience, jobs == 1 and not cluster and sys.stderr.isatty()
        )
        arguments = [(run, options) for run in pending]
        outcomes: Any
        if executor and pending:
            outcomes = slurm.submit_each(executor, arguments)
        else:
            outcomes = workers.call_each("run:execute", arguments, jobs=jobs)
        failures = 0
        with closing(outcomes):
            for index, outcome in outcomes:
                if isinstance(outcome, workers.Failure):
                    failures += 1
                    _record_failure(output, pending[index], outcome)
        return failures


def _with_threads(run: Run, jobs: int) -> Run:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return replace(run, settings=run.settings | {"threads": run.settings["threads"] or max(cores // jobs, 1)})


def _record_failure(output: Path, run: Run, failure: workers.Failure) -> None:
    print(f"{run.folder} FAILED: {failure.message}", file=sys.stderr)
    with suppress(OSError):  # The failure may be that the disk is full.
        storage.write_json(
            output / run.folder / storage.FAILURE, {"error": failure.message, "traceback": failure.details}
        )
