"""Adapters from Avalanche's hooks to ``curvature`` and ``paths``. Import them from the top package."""

from avalanche_subspace.host.faults import repair_checkpoints

repair_checkpoints()
