"""The entry point that the command line and ``compare`` share."""

import pickle
import sys
from dataclasses import dataclass, field
from pathlib import Path

from avalanche_subspace.core.state import Arguments
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.records import Point

# More than any one machine has GPUs, so a larger number is a typing mistake.
MAX_PROCESSES = 64


@dataclass(frozen=True)
class Request:
    """A comparison to run, with the options of the ``run`` command.

    ``config`` is a YAML file or its parsed content. ``cluster`` is the name of a submitit backend.
    """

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
    """Train the unfinished runs, write the report, and return the errors of the runs that failed."""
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
    if failures is None:  # Under torchrun, only rank 0 reports.
        return []
    show_report(request.output)
    if failures:
        print(f"{len(failures)} of the runs failed. The same command tries them again.", file=sys.stderr)
    return failures


def carry_out_file(file: str) -> None:
    """Carry out the request that is pickled in ``file``, and overwrite the file with the pickled outcome."""
    outcome: list[str] | UsageError
    try:
        outcome = carry_out(pickle.loads(Path(file).read_bytes()))
    except UsageError as error:
        outcome = error
    Path(file).write_bytes(pickle.dumps(outcome))
