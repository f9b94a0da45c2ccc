"""The ``run`` command: check a config, then do whichever of its runs are not finished."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from avalanche_subspace.experiments import storage
from avalanche_subspace.experiments.config.plan import Options, Run, expand
from avalanche_subspace.experiments.config.schema import Config, load_config
from avalanche_subspace.experiments.config.yaml_files import dump_yaml
from avalanche_subspace.experiments.errors import UsageError, unknown
from avalanche_subspace.experiments.folder import OutputFolder
from avalanche_subspace.experiments.launch import slurm, workers
from avalanche_subspace.experiments.records import About
from avalanche_subspace.experiments.request import Request


def sweep(request: Request) -> list[str] | None:
    """Returns the errors of the runs that failed, or None in the further processes of a torchrun."""
    _find_users_modules(request)
    if "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1:
        if request.jobs > 1 or request.processes > 1 or request.cluster:
            raise UsageError(
                "torchrun has started the processes, so leave out --jobs, --processes and --slurm"
            )
        from avalanche_subspace.experiments.launch.processes import run_together

        here = replace(request, processes=int(os.environ["LOCAL_WORLD_SIZE"]))
        return [] if run_together(_planned(here, split=True)) else None
    with _planned(request) as plan:
        return _do(*plan)


@contextmanager
def _planned(request: Request, split: bool = False) -> Iterator[tuple[list[Run], Options, Any]]:
    """The runs that are left, with the folder locked."""
    config = load_config(request.config, request.overrides)
    methods, jobs, processes, cluster = request.methods, request.jobs, request.processes, request.cluster
    for method in methods:
        if method not in config.methods:
            raise UsageError(f"--methods: {unknown('method', method, config.methods)}")
    runs = expand(config)
    output = OutputFolder(request.output.resolve())
    if cluster and processes > 1 and config.slurm.get("nodes", 1) * config.slurm.get("tasks_per_node", 1) > 1:
        raise UsageError(
            "slurm: --processes starts them all in one task on one node. For several nodes, start the "
            "command under torchrun, from a batch script."
        )
    executor = slurm.make_executor(output, config.slurm, cluster) if cluster else None
    runs = workers.call("launch.admission:with_recorded_defaults", output, runs) if output.runs() else runs
    runs = workers.call("launch.check:check_names", runs)
    workers.call("launch.admission:refuse_other_settings", output, runs)
    chosen = [run for run in runs if not methods or run.method in methods]
    finished = {run.folder for run in chosen if output.run(run.folder).is_finished()}
    jobs, here = max(min(jobs, len(chosen) - len(finished)), 1), executor is None
    shared_by = processes if split or processes > 1 else None
    chosen, findings = workers.call("launch.check:try_building", chosen, here, finished, jobs, shared_by)
    remarks = workers.call("launch.remarks:remarks", config, list(request.overrides), chosen)
    pending = [run if executor else _with_threads(run, jobs) for run in chosen if run.folder not in finished]
    with output.locked():
        # Again, since another command may have come and gone meanwhile.
        workers.call("launch.admission:refuse_other_settings", output, runs, chosen)
        _write_plan(output, config, request.name, pending)
        for line in (*findings, *(f"note: {remark}" for remark in remarks)):
            print(line, file=sys.stderr)
        print(f"{len(pending)} runs to do, {len(finished)} already finished.", file=sys.stderr)
        bars = jobs == 1 and not cluster and sys.stderr.isatty()
        yield pending, Options(output, config.share_first_experience, bars, jobs, processes), executor


def _find_users_modules(request: Request) -> None:
    folders = [Path.cwd(), *([request.config.resolve().parent] if isinstance(request.config, Path) else [])]
    sys.path += [folder for folder in map(str, folders) if folder not in sys.path]


def _with_threads(run: Run, jobs: int) -> Run:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return replace(run, settings=run.settings.but(threads=run.settings.threads or max(cores // jobs, 1)))


def _write_plan(output: OutputFolder, config: Config, name: str, pending: list[Run]) -> None:
    about = About(
        description=config.description, notes=config.notes, baseline=config.baseline, rank_by=config.rank_by
    )
    methods = list(dict.fromkeys([*config.methods, *output.about().get("methods", [])]))
    output.describe({"name": name, **about, "methods": methods})
    for run in pending:
        if not (folder := output.run(run.folder)).is_finished():
            folder.path.mkdir(parents=True, exist_ok=True)
            storage.write_text(folder.config, dump_yaml(run.as_config()))
            storage.write_json(folder.inputs, folder.recorded_inputs() | run.inputs)


def _do(runs: list[Run], options: Options, executor: Any) -> list[str]:
    arguments = [(run, options) for run in runs]
    function = "launch.processes:launch" if options.processes > 1 else "run.execute:execute"
    outcomes: Any
    if executor and runs:
        outcomes = slurm.submit_each(executor, [(function, *each) for each in arguments])
    else:
        outcomes = workers.call_each(function, arguments, jobs=options.jobs)
    failures = []
    with closing(outcomes):
        for index, outcome in outcomes:
            if isinstance(outcome, workers.Failure):
                failures.append(f"{runs[index].folder} FAILED: {outcome.message}")
                print(failures[-1], file=sys.stderr)
                with suppress(OSError):  # The failure may be that the disk is full.
                    record = {"error": outcome.message, "traceback": outcome.details}
                    storage.write_json(options.output.run(runs[index].folder).failure, record)
    return failures
