"""Class-incremental replay strategies that Avalanche lacks."""

from avalanche_subspace.host.faults import repair_checkpoints
from avalanche_subspace.strategies.aanet import AANet
from avalanche_subspace.strategies.dytox import DyTox
from avalanche_subspace.strategies.podnet import PODNet

__all__ = ["AANet", "DyTox", "PODNet"]

repair_checkpoints()
