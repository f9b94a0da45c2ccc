"""Ridge regression on random nonlinear features, which a Gaussian head adds to its own scores."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_subspace.core.tensors import at_least_float32
from avalanche_subspace.heads.scoring import StatisticsHead

# There are this many random features for each given one, up to a limit. Memory grows with their square.
_EXPANSION = 16
_MAX_WIDTH = 5120
# The variance that is added in every direction, relative to the mean variance within the classes. The
# second part is multiplied by the number of random features, and divided by that of the samples.
_SHRINKAGE = 0.02
_SHRINKAGE_FOR_FEW_SAMPLES = 0.08
# Samples are added in chunks of this size. The first chunk also fixes the centre.
_CHUNK_SIZE = 2048
_MIN_TOP_SCORE = 1e-6
# With more classes, the Gaussians need the memory themselves.
MAX_CLASSES = 400
_BUFFERS = ("centre", "projection", "class_ids", "counts", "sums", "gram", "weights", "bias")


class RandomFeatures(StatisticsHead):
    """A linear classifier on h = relu(u·W), for the direction u of the centred features and a random W.

    As in RanPAC (McDonnell et al., 2023), it regresses the one-hot labels on h, which separates classes that
    are not Gaussian. Here all classes have the same prior, however rare they are. The statistics cannot
    follow a drift, so they serve only while the backbone stays as it is.

    Attributes:
        centre: the mean of the first samples.
        projection: W, which is standard normal.
        class_ids: the labels of the classes, in ascending order.
        counts: the number of samples of each class.
        sums: the sum of h over each class.
        gram: the sum of hᵀ·h over all samples.
        weights: the classifier's weights, with a column for each class.
        bias: its biases.
        mixture: the factors of the Gaussians' logits and of this classifier's, in their sum.
    """

    centre: Tensor
    projection: Tensor
    class_ids: Tensor
    counts: Tensor
    sums: Tensor
    gram: Tensor
    weights: Tensor
    bias: Tensor
    mixture: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in _BUFFERS:
            self.register_buffer(name, torch.zeros(0, device="cpu"))
        self.register_buffer("mixture", torch.tensor([1.0, 0.0], device="cpu"))
        self._waiting: list[tuple[Tensor, Tensor]] = []

    @property
    def class_count(self) -> int:
        return len(torch.cat([self.class_ids, *(labels for _, labels in self._waiting)]).unique())

    def forward(self, features: Tensor) -> Tensor:
        """Each class's logit, up to a factor that all classes share."""
        with torch.autocast(features.device.type, enabled=False):
            scores = self._expanded(features) @ at_least_float32(self.weights) + self.bias
            scores = scores - scores.mean(dim=1, keepdim=True)
            # A sample with a high top score would be overconfident, so all its scores are scaled down.
            return scores / scores.amax(dim=1, keepdim=True).clamp(min=_MIN_TOP_SCORE).sqrt()

    def copy_for_update(self) -> "RandomFeatures":
        """A copy in float32 on the CPU, where ``add`` and ``fit`` work."""
        return copy.deepcopy(self).to("cpu", torch.float32)

    def add(self, features: Tensor, labels: Tensor) -> None:
        self._waiting.append((features, labels))
        if sum(len(labels) for _, labels in self._waiting) >= _CHUNK_SIZE:
            self._add_waiting()

    @torch.autocast("cpu", enabled=False)
    def fit(self) -> bool:
        """Solve for the weights. Return False if the statistics do not determine them."""
        self._add_waiting()
        means = self.sums / self.counts[:, None]
        covariance = torch.addmm(self.gram, means.T, self.sums, alpha=-1).div_(self.counts.sum())
        shrinkage = _SHRINKAGE + _SHRINKAGE_FOR_FEW_SAMPLES * len(covariance) / self.counts.sum()
        covariance.diagonal().add_(shrinkage * covariance.diagonal().mean())
        overall_mean = means.mean(dim=0)
        offsets = means - overall_mean
        # The covariance within the classes and that between them add up to the total covariance.
        covariance.addmm_(offsets.T, offsets, alpha=1 / len(means))
        factor, has_failed = torch.linalg.cholesky_ex(covariance)
        self.weights = torch.cholesky_solve(offsets.T / len(means), factor).contiguous()
        self.bias = -overall_mean @ self.weights
        return not has_failed and bool(self.weights.isfinite().all())

    def _expanded(self, features: Tensor) -> Tensor:
        projection = at_least_float32(self.projection)
        return (F.normalize(features.to(projection) - self.centre, dim=1) @ projection).relu()

    @torch.autocast("cpu", enabled=False)
    def _add_waiting(self) -> None:
        if not self._waiting:
            return
        features, labels = map(torch.cat, zip(*self._waiting, strict=True))
        self._waiting = []
        if not len(self.projection):
            self._draw_projection(features)
        expanded = self._expanded(features)
        self.gram.addmm_(expanded.T, expanded)
        self.class_ids, rows = torch.cat([self.class_ids.long(), labels]).unique(return_inverse=True)
        counts = torch.cat([self.counts.long(), torch.ones_like(labels)])
        self.counts = torch.zeros_like(self.class_ids).index_add_(0, rows, counts)
        sums = torch.cat([self.sums, expanded])
        self.sums = sums.new_zeros(len(self.class_ids), sums.shape[1]).index_add_(0, rows, sums)

    def _draw_projection(self, features: Tensor) -> None:
        width = min(_EXPANSION * features.shape[1], _MAX_WIDTH)
        generator = torch.Generator().manual_seed(0)
        self.centre = features.mean(dim=0)
        self.projection = torch.randn(
            features.shape[1], width, generator=generator, dtype=features.dtype, device="cpu"
        )
        self.gram = features.new_zeros(width, width)
