"""Submits runs to Slurm as job arrays, through submitit."""

import sys
from typing import Any

from avalanche_subspace.core.state import Arguments
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.folder import OutputFolder
from avalanche_subspace.experiments.launch.workers import Failure, Outcomes, attempt

# Slurm's usual MaxArraySize is 1,001.
MAX_ARRAY = 1000
_DEFAULTS = {"name": "avalanche-subspace", "timeout_min": 24 * 60}
# How often a job that runs out of time is queued again. With the default time limit, that is three weeks.
_MAX_TIMEOUTS = 20
_POLL_SECONDS = 2


def make_executor(output: OutputFolder, parameters: Arguments, cluster: str = "slurm") -> Any:
    """Create submitit's executor with the ``parameters`` from the config's ``slurm`` section."""
    try:
        import submitit
    except ImportError:
        raise UsageError(
            "--slurm needs submitit: install avalanche-subspace with the extra [slurm]"
        ) from None
    try:
        # submitit reads % in a folder's name as a placeholder.
        if "%" in str(output.path):
            raise ValueError("the output folder's path cannot hold a % sign")
        executor = submitit.AutoExecutor(
            output.slurm_logs, cluster=cluster, slurm_max_num_timeout=_MAX_TIMEOUTS
        )
        executor.update_parameters(**(_DEFAULTS | parameters))
    except (RuntimeError, NameError, ValueError, AssertionError) as error:
        raise UsageError(f"slurm: {error}") from error
    return executor


class _Job:
    """The callable that submitit runs on a node.

    After a pre-emption or a time-out it is submitted again unchanged, since a run finds its own checkpoint.
    """

    def __call__(self, import_path: list[str], function: str, *arguments: Any) -> Any:
        sys.path += [folder for folder in import_path if folder not in sys.path]
        return attempt(function, *arguments)

    def checkpoint(self, *arguments: Any) -> Any:
        import submitit

        return submitit.helpers.DelayedSubmission(self, *arguments)


def submit_each(executor: Any, argument_lists: list[tuple[Any, ...]]) -> Outcomes:
    """Submit one job for each argument list, and yield the outcomes. An interruption cancels the rest.

    Each list has the name of a function, as ``workers.attempt`` takes it, and then its arguments.
    """
    import submitit

    jobs: list[Any] = []
    unfinished: dict[int, Any] = {}
    try:
        for first in range(0, len(argument_lists), MAX_ARRAY):
            jobs += _submit_array(executor, argument_lists[first : first + MAX_ARRAY])
            unfinished = dict(enumerate(jobs))
        arrays = ", ".join(dict.fromkeys(job.job_id.partition("_")[0] for job in jobs))
        print(f"Submitted {len(jobs)} runs as {arrays}. Logs are in {executor.folder}.", file=sys.stderr)
        for job in submitit.helpers.as_completed(jobs, poll_frequency=_POLL_SECONDS):
            del unfinished[jobs.index(job)]
            try:
                outcome = job.result()
            except submitit.core.utils.UncompletedJobError as error:
                outcome = Failure(f"Slurm job {job.job_id} ended in state {job.state}", str(error))
            yield jobs.index(job), outcome
    finally:
        for job in unfinished.values():
            job.cancel(check=False)


def _submit_array(executor: Any, argument_lists: list[tuple[Any, ...]]) -> list[Any]:
    import submitit

    try:
        with executor.batch():
            return [executor.submit(_Job(), sys.path, *arguments) for arguments in argument_lists]
    except submitit.core.utils.FailedJobError as error:
        raise UsageError(f"Slurm refused the jobs: {error}") from error
