"""The classifiers of the frozen baselines: Avalanche's arithmetic, without its faults."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from avalanche.models import FeCAMClassifier
from avalanche.training import supervised
from torch import Tensor

from avalanche_subspace.core.tensors import cast_like, to_float64, zero_padded
from avalanche_subspace.heads.scoring import StatisticsHead, by_class_id


class ClassMeans(StatisticsHead):
    """Only the classes with a count can be predicted."""

    counts: Tensor
    means: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("counts", torch.zeros(0))
        self.register_buffer("means", torch.zeros(0, 0))

    def forward(self, features: Tensor, width: int = 0) -> Tensor:
        seen = self.counts.nonzero()[:, 0]
        return by_class_id(self._scores(features, seen), seen, max(width, len(self.counts)))

    def learn(self, batches: Iterator[tuple[Tensor, Tensor]]) -> None:
        for features, labels in batches:
            self.counts = zero_padded(self.counts, [max(len(self.counts), int(labels.max()) + 1)])
            self.means = zero_padded(self.means, (len(self.counts), features.shape[1]))
            self._add(features, labels)

    def _add(self, features: Tensor, labels: Tensor) -> None:
        self._average(F.normalize(features, dim=1), labels)

    def _average(self, features: Tensor, labels: Tensor) -> None:
        self.counts += labels.bincount(minlength=len(self.counts))
        self.means.index_add_(0, labels, (features - self.means[labels]) / self.counts[labels, None])

    def _scores(self, features: Tensor, seen: Tensor) -> Tensor:
        return -torch.cdist(F.normalize(features, dim=1), F.normalize(self.means[seen], dim=1))


class SharedCovariance(ClassMeans):
    """It has the attributes that the methods of Avalanche's ``StreamingLDA`` work on."""

    Sigma: Tensor
    streaming_update_sigma = True

    def __init__(self, shrinkage: float) -> None:
        super().__init__()
        self.shrinkage, self.num_updates = shrinkage, 0
        self.register_buffer("Sigma", torch.zeros(1, 1))

    muK = property(lambda self: self.means)
    cK = property(lambda self: self.counts)

    def _add(self, features: Tensor, labels: Tensor) -> None:
        for row, label in zip(features.split(1), labels.split(1), strict=True):
            supervised.StreamingLDA.fit(self, row, label)

    def _scores(self, features: Tensor, seen: Tensor) -> Tensor:
        covariance = (1 - self.shrinkage) * to_float64(self.Sigma) + self.shrinkage * torch.eye(
            len(self.Sigma)
        )
        weights = cast_like(torch.linalg.solve(covariance, to_float64(self.means[seen].T)), features)
        return features @ weights - (self.means[seen].T * weights).sum(dim=0) / 2


class OwnCovariances(ClassMeans):
    """A class without a sound covariance, as with one sample, has the identity, and the power keeps a
    feature's sign.
    """

    scatters: Tensor

    def __init__(self, power: float, shrinkage: float) -> None:
        super().__init__()
        self.power, self.shrinkage = power, shrinkage
        self.register_buffer("scatters", torch.zeros(0, 0, 0))
        self._precisions: dict[int, Tensor] = {}

    def _transformed(self, features: Tensor) -> Tensor:
        return features.sign() * features.abs() ** self.power

    def _add(self, features: Tensor, labels: Tensor) -> None:
        features, self._precisions = self._transformed(features), {}
        if len(self.scatters) < len(self.means):
            self.scatters = zero_padded(self.scatters, (*self.means.shape, features.shape[1]))
        before = features - self.means[labels]
        self._average(features, labels)
        for label in labels.unique().tolist():
            self.scatters[label] += before[labels == label].T @ (
                features[labels == label] - self.means[label]
            )

    def _precision(self, label: int) -> Tensor:
        if label not in self._precisions:
            scatter = to_float64(self.scatters[label])
            shrink = FeCAMClassifier(shrink1=self.shrinkage, shrink2=self.shrinkage).apply_cov_transforms
            covariance = shrink({0: scatter})[0] if self.counts[label] > 1 else scatter * torch.nan
            covariance = covariance if _is_positive(covariance) else torch.eye(len(scatter)).double()
            self._precisions[label] = cast_like(torch.linalg.inv(covariance), self.means)
        return self._precisions[label].to(self.means)

    def _scores(self, features: Tensor, seen: Tensor) -> Tensor:
        features, means = F.normalize(self._transformed(features), dim=1), F.normalize(self.means, dim=1)
        ways = ((features - means[label], self._precision(label)) for label in seen.tolist())
        return -torch.stack([(way @ precision * way).sum(dim=1) for way, precision in ways], dim=1)


def _is_positive(matrix: Tensor) -> bool:
    return bool(matrix.isfinite().all()) and not torch.linalg.cholesky_ex(matrix).info
