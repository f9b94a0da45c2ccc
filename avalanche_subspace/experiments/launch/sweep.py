"""The ``run`` command: check a config, then do whichever of its runs are not finished."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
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


def sweep(
    path: Path,
    output: OutputFolder,
    *,
    overrides: Sequence[str] = (),
    methods: Sequence[str] = (),
    jobs: int = 1,
    processes: int = 1,
    cluster: str | None = None,
) -> int:
    """Returns the number of runs that failed."""
    with _planned(path, output, overrides, methods, jobs, processes, cluster) as (runs, options, executor):
        return _do(runs, options, executor)


def sweep_under_torchrun(
    path: Path, output: OutputFolder, *, overrides: Sequence[str] = (), methods: Sequence[str] = ()
) -> bool:
    """The first process plans, and all do each run together. Returns whether this is the first."""
    from avalanche_subspace.experiments.launch.processes import joined_processes, take_part

    _find_users_modules(path)
    here = int(os.environ["LOCAL_WORLD_SIZE"])
    with joined_processes() as team, ExitStack() as stack:
        plan: Any = None
        if team.rank == 0:
            try:
                plan = stack.enter_context(
                    _planned(path, output, overrides, methods, 1, here, None, split=True)
                )
            except UsageError as error:
                plan = error
        if isinstance(plan := team.copied(plan), UsageError):
            raise plan
        runs, options, _ = plan
        for run in runs:
            take_part(team, run, replace(options, processes=here))
    return team.rank == 0


@contextmanager
def _planned(
    path: Path,
    output: OutputFolder,
    overrides: Sequence[str],
    methods: Sequence[str],
    jobs: int,
    processes: int,
    cluster: str | None,
    split: bool = False,
) -> Iterator[tuple[list[Run], Options, Any]]:
    """The runs that are left, with the folder locked. ``processes`` counts a run's on this machine."""
    config = load_config(path, overrides)
    for method in methods:
        if method not in config.methods:
            raise UsageError(f"--methods: {unknown('method', method, config.methods)}")
    runs = expand(config)
    _find_users_modules(path)
    output = OutputFolder(output.path.resolve())
    if cluster and processes > 1 and config.slurm.get("nodes", 1) * config.slurm.get("tasks_per_node", 1) > 1:
        raise UsageError(
            "slurm: --processes starts them all in one task on one node. For several nodes, start the "
            "command under torchrun, from a batch script."
        )
    executor = slurm.make_executor(output, config.slurm, cluster) if cluster else None
    runs = workers.call("launch.check:check_names", runs)
    workers.call("launch.admission:refuse_other_settings", output, runs)
    chosen = [run for run in runs if not methods or run.method in methods]
    finished = {run.folder for run in chosen if output.run(run.folder).is_finished()}
    jobs, here = max(min(jobs, len(chosen) - len(finished)), 1), executor is None
    shared_by = processes if split or processes > 1 else None
    chosen, findings = workers.call("launch.check:try_building", chosen, here, finished, jobs, shared_by)
    remarks = workers.call("launch.remarks:remarks", config, overrides, chosen)
    pending = [run if executor else _with_threads(run, jobs) for run in chosen if run.folder not in finished]
    with output.locked():
        # Again, since another command may have come and gone meanwhile.
        workers.call("launch.admission:refuse_other_settings", output, runs, chosen)
        _write_plan(output, config, path.stem, pending)
        for line in (*findings, *(f"note: {remark}" for remark in remarks)):
            print(line, file=sys.stderr)
        print(f"{len(pending)} runs to do, {len(finished)} already finished.", file=sys.stderr)
        bars = jobs == 1 and not cluster and sys.stderr.isatty()
        yield pending, Options(output, config.share_first_experience, bars, jobs, processes), executor


def _find_users_modules(config: Path) -> None:
    sys.path += [
        folder for folder in map(str, (Path.cwd(), config.resolve().parent)) if folder not in sys.path
    ]


def _with_threads(run: Run, jobs: int) -> Run:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return replace(run, settings=run.settings | {"threads": run.settings["threads"] or max(cores // jobs, 1)})


def _write_plan(output: OutputFolder, config: Config, name: str, pending: list[Run]) -> None:
    about = config.model_dump(include={"description", "notes", "baseline", "rank_by"})
    methods = list(dict.fromkeys([*config.methods, *output.about().get("methods", [])]))
    output.describe({"name": name, **about, "methods": methods})
    for run in pending:
        if not (folder := output.run(run.folder)).is_finished():
            folder.path.mkdir(parents=True, exist_ok=True)
            storage.write_text(folder.config, dump_yaml(run.as_config()))
            storage.write_json(folder.inputs, run.inputs)


def _do(runs: list[Run], options: Options, executor: Any) -> int:
    arguments = [(run, options) for run in runs]
    function = "launch.processes:launch" if options.processes > 1 else "run.execute:execute"
    outcomes: Any
    if executor and runs:
        outcomes = slurm.submit_each(executor, [(function, *each) for each in arguments])
    else:
        outcomes = workers.call_each(function, arguments, jobs=options.jobs)
    failures = 0
    with closing(outcomes):
        for index, outcome in outcomes:
            if isinstance(outcome, workers.Failure):
                failures += 1
                print(f"{runs[index].folder} FAILED: {outcome.message}", file=sys.stderr)
                with suppress(OSError):  # The failure may be that the disk is full.
                    record = {"error": outcome.message, "traceback": outcome.details}
                    storage.write_json(options.output.run(runs[index].folder).failure, record)
    return failures
