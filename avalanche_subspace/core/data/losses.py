"""An objective's mean loss on a fixed draw of its samples."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from avalanche_subspace.core.data.objective import Objective
from avalanche_subspace.core.data.sampling import batches_of, read_seeded

# A function that gives the loss on a batch, and that batch's share in the mean.
Term = tuple[Callable[[], Tensor], float]


def loss_terms(objective: Objective, samples: int, seed: int) -> list[Term]:
    """This process's terms of the mean loss. The shares of all processes' terms sum to 1."""
    terms = []
    for indices in objective.process_group.shard(batches_of(objective, samples, seed)):
        rows = objective.with_loss_rules(read_seeded(objective, seed, indices))
        weight = rows.count if rows.weights is None else rows.weights.sum().item()
        terms.append((partial(objective.loss, rows.whole()), weight))
    total = sum(objective.process_group.all_gather_object(sum(weight for _, weight in terms)))
    return [(loss, weight / total) for loss, weight in terms if weight]


@torch.no_grad()
def mean_loss(objective: Objective, terms: list[Term]) -> float:
    return sum(objective.process_group.all_gather_object(sum(loss().item() * share for loss, share in terms)))
