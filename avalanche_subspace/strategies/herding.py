"""Choosing a class's exemplars, its mean and its proxies from its features."""

import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits
from torch import Tensor

from avalanche_subspace.core.data.outputs import MASKED_LOGIT
from avalanche_subspace.core.tensors import to_float64

MAX_PICKS = 1000


def herd(features: Tensor, count: int) -> list[int]:
    """Up to ``count`` distinct rows, in an order whose running mean follows that of all unit features."""
    units = F.normalize(to_float64(features), dim=1)
    mean, count = units.mean(dim=0), min(count, len(units))
    target, picked = mean, dict[int, None]()
    for _ in range(MAX_PICKS):
        if len(picked) == count:
            break
        best = int((units @ target).argmax())
        picked[best] = None
        target = target + mean - units[best]
    return list(picked | dict.fromkeys(range(len(units))))[:count]


def class_means(features: Tensor, labels: Tensor, classes: Tensor) -> Tensor:
    """For each of ``classes``, the mean of its unit features, at unit length."""
    members = (classes[:, None] == labels).to(features)
    return F.normalize(members @ F.normalize(features, dim=1), dim=1)


def cluster_centres(features: Tensor, count: int) -> Tensor:
    """The k-means centres of the unit features. A class with too few distinct ones repeats them."""
    units = F.normalize(features, dim=1).cpu()
    clusters = min(count, len(units.unique(dim=0)))
    # With more threads, its sums come in another order each time.
    with threadpool_limits(1):
        centres = torch.from_numpy(KMeans(clusters, n_init=10).fit(units.numpy()).cluster_centers_)
    return centres[torch.arange(count) % clusters].to(features)


def cosines_to_means(features: Tensor, means: Tensor | None, classes: int) -> Tensor:
    """In the middle of an experience, its own classes have no mean yet."""
    cosines = features.new_full((len(features), classes), MASKED_LOGIT)
    if means is not None:
        cosines[:, : len(means)] = F.normalize(features[:, : means.shape[1]], dim=1) @ means.T
    return cosines
