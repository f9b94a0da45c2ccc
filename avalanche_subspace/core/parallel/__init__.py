"""Sharing one computation among processes, in plain PyTorch.

Nothing here is global. A method gets its ``Team`` from the objective, and a strategy from the runner.
"""

from avalanche_subspace.core.parallel.process_group import (
    SINGLE_PROCESS,
    Averaging,
    ProcessGroup,
    default_process_group,
)

__all__ = ["SINGLE_PROCESS", "Averaging", "ProcessGroup", "default_process_group"]
