"""The one function that the command line and ``compare`` both call."""

import pickle
import sys
from dataclasses import dataclass, field
from pathlib import Path

from avalanche_subspace.core.state import Arguments
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.records import Point

MAX_PROCESSES = 64


@dataclass(frozen=True)
class Request:
    """A comparison to run. ``config`` is a file, or what one would hold, and ``cluster`` is submitit's."""

    config: Path | Arguments
    output: Path
    overrides: Point = field(default_factory=dict)
    methods: tuple[str, ...] = ()
    jobs: int = 1
    processes: int = 1
    cluster: str | None = None

    @property
    def name(self) -> str:
        return self.config.stem if isinstance(self.config, Path) else self.output.resolve().name


def carry_out(request: Request) -> list[str]:
    """Do whichever runs are not finished, and write the report. Returns the errors of those that failed."""
    from avalanche_subspace.experiments.launch.sweep import sweep
    from avalanche_subspace.experiments.report.writing import show_report

    for flag, count in (("--jobs", request.jobs), ("--processes", request.processes)):
        if count < 1:
            raise UsageError(f"{flag} must be at least 1, not {count}")
    if request.processes > MAX_PROCESSES:
        raise UsageError(
            f"--processes is limited to {MAX_PROCESSES} on one machine. For several, use torchrun."
        )
    failures = sweep(request)
    if failures is not None:
        show_report(request.output)
    if failures:
        print(f"{len(failures)} of the runs failed. The same command tries them again.", file=sys.stderr)
    return failures or []


def carry_out_file(file: str) -> None:
    """For a new process. The pickled request is replaced by the outcome."""
    outcome: list[str] | UsageError
    try:
        outcome = carry_out(pickle.loads(Path(file).read_bytes()))
    except UsageError as error:
        outcome = error
    Path(file).write_bytes(pickle.dumps(outcome))
