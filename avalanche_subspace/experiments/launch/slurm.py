"""Sending runs to Slurm as a job array, through submitit."""

import sys
from collections.abc import Iterator
from typing import Any

from avalanche_subspace.core.state import Arguments
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.folder import OutputFolder
from avalanche_subspace.experiments.launch.workers import Failure, attempt

# Slurm's usual MaxArraySize is 1,001.
MAX_ARRAY = 1000
_DEFAULTS = {"name": "avalanche-subspace", "timeout_min": 24 * 60}
_MAX_TIMEOUTS = 20


def make_executor(output: OutputFolder, parameters: Arguments, cluster: str = "slurm") -> Any:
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
        executor.update_parameters(**_DEFAULTS | parameters)
    except (RuntimeError, NameError, ValueError, AssertionError) as error:
        raise UsageError(f"slurm: {error}") from error
    return executor


class _Job:
    """Submitted again as it is after a pre-emption or a time-out: the run finds its own checkpoint."""

    def __call__(self, import_path: list[str], function: str, *arguments: Any) -> Any:
        sys.path += [folder for folder in import_path if folder not in sys.path]
        return attempt(function, *arguments)

    def checkpoint(self, *arguments: Any) -> Any:
        import submitit

        return submitit.helpers.DelayedSubmission(self, *arguments)


def submit_each(executor: Any, argument_lists: list[tuple[Any, ...]]) -> Iterator[tuple[int, Any]]:
    """Yield each job's position and outcome as it ends. An interruption cancels the rest.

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
        for job in submitit.helpers.as_completed(jobs, poll_frequency=2):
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
