"""Data parallelism over several processes, in plain PyTorch.

There is no global state. A method gets its ``ProcessGroup`` from its objective, and a strategy gets it from
the runner.
"""

from avalanche_subspace.core.parallel.process_group import (
    SINGLE_PROCESS,
    Averaging,
    ProcessGroup,
    default_process_group,
)

__all__ = ["SINGLE_PROCESS", "Averaging", "ProcessGroup", "default_process_group"]
