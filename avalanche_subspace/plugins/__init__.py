"""The plugins for Avalanche. Import them from the top package. Checkpoints name these modules."""

from avalanche_subspace.hosts.avalanche.faults import repair_checkpoints, repair_packnet

repair_checkpoints()
repair_packnet()
