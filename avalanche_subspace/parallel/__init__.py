"""Sharing one computation among processes, in plain PyTorch.

Nothing here is global. A method gets its ``Team`` from the objective, and a strategy from the runner.
"""

from avalanche_subspace.parallel.team import ALONE, Averaging, Team, users_processes

__all__ = ["ALONE", "Averaging", "Team", "users_processes"]
