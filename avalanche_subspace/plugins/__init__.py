"""Adapters from Avalanche's hooks to the methods. Import them from the top package."""

from avalanche_subspace.hosts.avalanche.faults import repair_checkpoints, repair_packnet

repair_checkpoints()
repair_packnet()
