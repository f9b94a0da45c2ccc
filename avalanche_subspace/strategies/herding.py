"""Computing a class's exemplars, mean and proxies from its features."""

import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits
from torch import Tensor

from avalanche_subspace.core.data.outputs import MASKED_LOGIT
from avalanche_subspace.core.tensors import to_float64

# Herding may pick a sample repeatedly, so it need not reach its count. PODNet's code stops after this many.
MAX_PICKS = 1000


def herd(features: Tensor, count: int) -> list[int]:
    """Choose up to ``count`` distinct rows by herding, so that their running mean follows that of all rows.

    With unit features φᵢ and their mean μ, start from h = μ. Repeatedly pick the i with the largest
    ⟨h, φᵢ⟩, and add μ − φᵢ to h.
    """
    unit_features = F.normalize(to_float64(features), dim=1)
    mean = unit_features.mean(dim=0)
    count = min(count, len(unit_features))
    target = mean
    picked: list[int] = []
    for _ in range(MAX_PICKS):
        if len(picked) == count:
            break
        best = int((unit_features @ target).argmax())
        if best not in picked:
            picked.append(best)
        target = target + mean - unit_features[best]
    # Any shortfall is filled with the first rows that were not picked.
    unpicked = sorted(set(range(len(unit_features))) - set(picked))
    return (picked + unpicked)[:count]


def class_means(features: Tensor, labels: Tensor, classes: Tensor) -> Tensor:
    """For each of ``classes``, the mean of its unit features, scaled to unit length."""
    members = (classes[:, None] == labels).to(features)
    return F.normalize(members @ F.normalize(features, dim=1), dim=1)


def cluster_centres(features: Tensor, count: int) -> Tensor:
    """``count`` k-means centres of the unit features. With too few distinct features, some are repeated."""
    unit_features = F.normalize(features, dim=1).cpu()
    clusters = min(count, len(unit_features.unique(dim=0)))
    # With several threads, k-means adds in a varying order, and is not reproducible.
    with threadpool_limits(1):
        centres = torch.from_numpy(KMeans(clusters, n_init=10).fit(unit_features.numpy()).cluster_centers_)
    return centres[torch.arange(count) % clusters].to(features)


def cosines_to_means(features: Tensor, means: Tensor | None, classes: int) -> Tensor:
    """The cosine of each feature vector with each class mean. Classes that have no mean yet are masked."""
    cosines = features.new_full((len(features), classes), MASKED_LOGIT)
    if means is not None:
        # DyTox's features grow with each experience, so the means may be narrower than they are.
        cosines[:, : len(means)] = F.normalize(features[:, : means.shape[1]], dim=1) @ means.T
    return cosines
