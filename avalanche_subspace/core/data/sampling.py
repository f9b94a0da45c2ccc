"""Drawing samples from an objective."""

import zlib
from functools import partial

import torch
from torch import Tensor

from avalanche_subspace.core.data.objective import Objective, Passes, Samples
from avalanche_subspace.core.isolation import private_randomness

MAX_PASS = 128


def read_seeded(objective: Objective, seed: int, indices: Tensor) -> Samples:
    # The indices seed the augmentation, so that a resumed run finds the same fixed samples.
    with private_randomness(zlib.crc32(indices.numpy().tobytes(), seed)):
        return objective.read(indices)


def evenly_spaced(population: int, count: int) -> Tensor:
    """Evenly, so that each task of a joined data set is likely to be among them."""
    return torch.linspace(0, population - 1, min(count, population), dtype=torch.float64).long()


def in_batches(order: Tensor, count: int, size: int, smallest: int) -> list[Tensor]:
    """About the first ``count`` of ``order``. A last batch that is too small is filled up, or left out."""
    *full, last = order[:count].split(size)
    if len(last) < smallest:
        last = order[len(full) * size :][:smallest]
    return [*full, last] if len(last) >= smallest or not full else full


def output_passes(objective: Objective, samples: int, seed: int, largest: int = MAX_PASS) -> Passes:
    """For each batch of a draw of samples, a function that reads it and gives the model's outputs."""

    def outputs(indices: Tensor) -> list[Tensor]:
        return objective.outputs(read_seeded(objective, seed, indices).whole())

    return Passes(
        [partial(outputs, rows) for rows in batches_of(objective, samples, seed, largest)],
        objective.process_group,
    )


def batches_of(objective: Objective, samples: int, seed: int, largest: int = MAX_PASS) -> list[Tensor]:
    order = torch.randperm(objective.population, generator=torch.Generator().manual_seed(seed + 1))
    size = max(min(objective.batch_size, largest), objective.smallest)
    return in_batches(order, -(-samples // objective.row_size), size, objective.smallest)
