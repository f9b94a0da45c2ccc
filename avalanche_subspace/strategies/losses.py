"""The losses of PODNet and DyTox. Each is a mean over the batch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def nca(scores: Tensor, targets: Tensor, scale: Tensor | float, margin: float = 0.0) -> Tensor:
    """Cross-entropy in whose denominator the top score stands in for the true class's.

    ``margin`` lowers the true class's score alone. PODNet's code takes it from all, where it cancels.
    """
    is_target = F.one_hot(targets, scores.shape[1]).bool()
    logits = scale * torch.where(is_target, scores - margin, scores)
    rivals = torch.where(is_target, logits.amax(dim=1, keepdim=True), logits)
    return (rivals.logsumexp(dim=1) - logits.gather(1, targets[:, None])[:, 0]).mean()


def pod_flat(features: Tensor, teacher: Tensor) -> Tensor:
    return (1 - F.cosine_similarity(features, teacher)).mean()


def pod_spatial(maps: Sequence[Tensor], teacher: Sequence[Tensor]) -> Tensor:
    """The distance, not squared, between unit vectors of each squared map's row and column sums."""
    pairs = zip(maps, teacher, strict=True)
    return torch.stack([(_pooled(ours) - _pooled(theirs)).norm(dim=1) for ours, theirs in pairs]).mean()


def _pooled(feature_map: Tensor) -> Tensor:
    # With channels last in memory, these sums run along whole rows of it.
    pixels = feature_map.permute(0, 2, 3, 1).to(torch.promote_types(feature_map.dtype, torch.float32))
    squares = pixels.square()
    return F.normalize(torch.cat([squares.sum(dim=1), squares.sum(dim=2)], dim=1).flatten(1), dim=1)


def one_hot_bce(logits: Tensor, targets: Tensor) -> Tensor:
    """Sigmoid cross-entropy, averaged over the outputs too."""
    return F.binary_cross_entropy_with_logits(logits, F.one_hot(targets, logits.shape[1]).to(logits))


def softmax_distillation(logits: Tensor, teacher: Tensor) -> Tensor:
    """KL(teacher ‖ student) over the teacher's classes, divided by their number."""
    student = logits[:, : teacher.shape[1]].log_softmax(dim=1)
    return F.kl_div(student, teacher.log_softmax(dim=1), reduction="none", log_target=True).mean()
