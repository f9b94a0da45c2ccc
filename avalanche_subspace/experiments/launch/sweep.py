"""The ``run`` command: check a config, then do whichever of its runs are not finished."""

import os
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from avalanche_subspace.experiments import storage
from avalanche_subspace.experiments.config.plan import Options, Plan, Run, expand, parts_of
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
        return [] if run_together(_plans(here, split=True)) else None
    with closing(_plans(request)) as plans:
        return [failure for plan in plans for failure in _do(plan)]


def _plans(request: Request, split: bool = False) -> Generator[Plan, None, None]:
    """The search's runs that are left, and then the table's, each with its folder locked."""
    config, output = load_config(request.config, request.overrides), OutputFolder(request.output.resolve())
    for method in request.methods:
        if method not in config.methods:
            raise UsageError(f"--methods: {unknown('method', method, config.methods)}")
    runs, failures = _checked(config, output), list[str]()
    chosen = [run for run in runs if not request.methods or run.method in request.methods]
    if output.search.runs() and not config.search:
        raise UsageError(f"{output.path} holds a search, and the config has none. Choose another --output.")
    if config.search and not any(parts_of(run.point)[0] for run in runs):
        raise UsageError("search: no method has a grid to search")
    if config.search and (tuned := {run.method for run in chosen if parts_of(run.point)[0]}):
        trials = [run for run in _checked(config.for_search(), output.search) if parts_of(run.point)[0]]
        # What is wrong with the table's runs must show before the search has taken its time.
        tried = list({(run.method, run.order): run for run in chosen}.values())
        with _planned(request, config, output, runs, tried, split, is_trial=True):
            pass
        wanted = [r for r in trials if r.method in tuned and not output.search.run(r.folder).has_diverged()]
        with _planned(request, config.for_search(), output.search, trials, wanted, split) as plan:
            yield replace(plan, is_search=True)
        chosen = _winners(chosen, output, failures)
    with _planned(request, config, output, runs, chosen, split) as plan:
        yield replace(plan, failures=failures)


def _checked(config: Config, output: OutputFolder) -> list[Run]:
    runs = expand(config)
    runs = workers.call("launch.admission:with_recorded_defaults", output, runs) if output.runs() else runs
    runs = workers.call("launch.check:check_names", runs)
    workers.call("launch.admission:refuse_other_settings", output, runs)
    return runs


def _winners(runs: list[Run], output: OutputFolder, failures: list[str]) -> list[Run]:
    """A search that another failure than divergence has cut short has none."""
    from avalanche_subspace.experiments.report.grids import grids_in

    grids = grids_in(output.search)
    for grid in grids:
        if grid.is_complete and not grid.winner and any(run.method == grid.method for run in runs):
            failures.append(f"Every point of the search of {grid.label} has diverged.")
    best = [(grid.method, grid.winner.values) for grid in grids if grid.winner and grid.is_complete]
    return [run for run in runs if not parts_of(run.point)[0] or (run.method, run.point) in best]


@contextmanager
def _planned(
    request: Request,
    config: Config,
    output: OutputFolder,
    runs: list[Run],
    chosen: list[Run],
    split: bool,
    is_trial: bool = False,
) -> Iterator[Plan]:
    jobs, processes, cluster = request.jobs, request.processes, request.cluster
    if cluster and processes > 1 and config.slurm.get("nodes", 1) * config.slurm.get("tasks_per_node", 1) > 1:
        raise UsageError(
            "slurm: --processes starts them all in one task on one node. For several nodes, start the "
            "command under torchrun, from a batch script."
        )
    executor = slurm.make_executor(output, config.slurm, cluster) if cluster else None
    finished = {run.folder for run in chosen if output.run(run.folder).is_finished()}
    jobs, here = max(min(jobs, len(chosen) - len(finished)), 1), executor is None
    shared_by = processes if split or processes > 1 else None
    remarks = workers.call("launch.remarks:remarks", config, list(request.overrides), runs)
    chosen, findings = workers.call("launch.check:try_building", chosen, here, finished, jobs, shared_by)
    pending = [run if executor else _with_threads(run, jobs) for run in chosen if run.folder not in finished]
    with output.locked():
        # Again, since another command may have come and gone meanwhile.
        workers.call("launch.admission:refuse_other_settings", output, runs, chosen)
        _write_plan(output, config, request.name, [] if is_trial else pending)
        counts = f"{len(pending)} runs to do, {len(finished)} already finished."
        for line in () if is_trial else (*findings, *(f"note: {remark}" for remark in remarks), counts):
            print(line, file=sys.stderr)
        bars = jobs == 1 and not cluster and sys.stderr.isatty()
        yield Plan(pending, Options(output, config.share_first_experience, bars, jobs, processes), executor)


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
    output.describe({"name": name, **about, "methods": methods, "has_search": bool(config.search)})
    for run in pending:
        if not (folder := output.run(run.folder)).is_finished():
            folder.path.mkdir(parents=True, exist_ok=True)
            storage.write_text(folder.config, dump_yaml(run.as_config()))
            storage.write_json(folder.inputs, folder.recorded_inputs() | run.inputs)


def _do(plan: Plan) -> list[str]:
    """In a search, a run that diverges has given its answer, and is no failure."""
    runs, options, executor = plan.runs, plan.options, plan.executor
    arguments = [(run, options) for run in runs]
    function = "launch.processes:launch" if options.processes > 1 else "run.execute:execute"
    outcomes: Any
    if executor and runs:
        outcomes = slurm.submit_each(executor, [(function, *each) for each in arguments])
    else:
        outcomes = workers.call_each(function, arguments, jobs=options.jobs)
    failures = list(plan.failures)
    print(*failures, sep="\n", end="\n" * bool(failures), file=sys.stderr)
    with closing(outcomes):
        for index, outcome in outcomes:
            if isinstance(outcome, workers.Failure):
                has_answered = plan.is_search and FloatingPointError.__name__ in outcome.message
                line = f"{runs[index].folder} {'diverged' if has_answered else 'FAILED'}: {outcome.message}"
                failures += [] if has_answered else [line]
                print(line, file=sys.stderr)
                with suppress(OSError):  # The failure may be that the disk is full.
                    record = {"error": outcome.message, "traceback": outcome.details}
                    storage.write_json(options.output.run(runs[index].folder).failure, record)
    return failures
