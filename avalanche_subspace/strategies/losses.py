"""The losses of PODNet and DyTox. Each is a mean over the batch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def nca(scores: Tensor, targets: Tensor, scale: Tensor | float, margin: float = 0.0) -> Tensor:
    """PODNet's NCA loss as its code computes it: log(exp(max z) + Σ_{c≠y} exp(z_c)) − z_y, for z = scale · s.

    It equals the cross-entropy where the true class y has the top score. ``margin`` lowers that class's
    score alone. PODNet's code subtracts it from all scores, where it cancels.
    """
    is_target = F.one_hot(targets, scores.shape[1]).bool()
    logits = scale * torch.where(is_target, scores - margin, scores)
    denominator_logits = torch.where(is_target, logits.amax(dim=1, keepdim=True), logits)
    return (denominator_logits.logsumexp(dim=1) - logits.gather(1, targets[:, None])[:, 0]).mean()


def pod_flat(features: Tensor, teacher: Tensor) -> Tensor:
    """POD-flat: 1 − cos(f, f_teacher)."""
    return (1 - F.cosine_similarity(features, teacher)).mean()


def pod_spatial(maps: Sequence[Tensor], teacher: Sequence[Tensor]) -> Tensor:
    """POD-spatial: the Euclidean distance, not squared, between the pooled maps of student and teacher."""
    distances = [
        (_pooled(student_map) - _pooled(teacher_map)).norm(dim=1)
        for student_map, teacher_map in zip(maps, teacher, strict=True)
    ]
    return torch.stack(distances).mean()


def _pooled(feature_map: Tensor) -> Tensor:
    """Square a feature map, and join its sums over height and over width into one unit vector."""
    # The maps are channels-last, so in this order the sums run over contiguous memory.
    pixels = feature_map.permute(0, 2, 3, 1).to(torch.promote_types(feature_map.dtype, torch.float32))
    squares = pixels.square()
    return F.normalize(torch.cat([squares.sum(dim=1), squares.sum(dim=2)], dim=1).flatten(1), dim=1)


def one_hot_bce(logits: Tensor, targets: Tensor) -> Tensor:
    """The sigmoid cross-entropy with one-hot targets, averaged over the outputs as well as the batch."""
    return F.binary_cross_entropy_with_logits(logits, F.one_hot(targets, logits.shape[1]).to(logits))


def softmax_distillation(logits: Tensor, teacher: Tensor) -> Tensor:
    """KL(teacher ‖ student) over the teacher's classes, divided by their number."""
    student = logits[:, : teacher.shape[1]].log_softmax(dim=1)
    return F.kl_div(student, teacher.log_softmax(dim=1), reduction="none", log_target=True).mean()
