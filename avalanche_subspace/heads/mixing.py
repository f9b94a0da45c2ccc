"""Deciding on validation samples whether the random features' logits are added to the Gaussians'."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

# The weight of the random features' logits, relative to the Gaussians'. On held-out samples the best one
# lies between 6 and 24, depending on the data.
_RANDOM_WEIGHT = 12.0
# The sum is calibrated by the best of these scales (inverse temperatures), from 1 down to about 1 / 13.
_SCALES = tuple(2 ** (-k / 6) for k in range(23))
# Each task multiplies ``by_scale`` by this, since the best scale changes with the number of classes.
_DECAY = 0.6
# Dropping the random features is permanent, so it waits until ``alone`` or ``samples`` reaches its threshold.
_CONCLUSIVE_LOSS = 100.0
_CONCLUSIVE_SAMPLES = 2000
# Their gain for each sample must then be negligible, even with this many standard errors added to it.
_NEGLIGIBLE_GAIN = 1e-4
_STANDARD_ERRORS = 2.5


@dataclass(frozen=True)
class MixtureLosses:
    """Brier scores on the validation samples of all tasks so far. They track accuracy better than log loss.

    Attributes:
        alone: the summed score of the Gaussians alone, at each task's best scale.
        mixed: the same with the random features.
        by_scale: the score with the random features at each scale, in which later tasks count more.
        samples: the number of validation samples.
        variance: the variance of ``alone - mixed``, estimated from each sample's part in it.
    """

    alone: float = 0.0
    mixed: float = 0.0
    by_scale: Tensor = field(default_factory=lambda: torch.zeros(len(_SCALES), device="cpu"))
    samples: int = 0
    variance: float = 0.0

    def with_task(self, gaussian_logits: Tensor, random_logits: Tensor, targets: Tensor) -> "MixtureLosses":
        alone = _at_best_scale(_brier_scores(gaussian_logits, targets))
        mixed_by_scale = _brier_scores(gaussian_logits + _RANDOM_WEIGHT * random_logits, targets)
        mixed = _at_best_scale(mixed_by_scale)
        return MixtureLosses(
            self.alone + alone.sum().item(),
            self.mixed + mixed.sum().item(),
            _DECAY * self.by_scale.cpu() + mixed_by_scale.sum(dim=1),
            self.samples + len(targets),
            self.variance + (alone - mixed).square().sum().item(),
        )

    def best_factors(self) -> tuple[float, float] | None:
        """The factors of the two logits. Without a gain they are 1 and 0, or None if one is ruled out."""
        if self.mixed < self.alone:
            scale = _SCALES[int(self.by_scale.argmin())]
            return scale, scale * _RANDOM_WEIGHT
        has_enough_data = self.alone >= _CONCLUSIVE_LOSS or self.samples >= _CONCLUSIVE_SAMPLES
        highest_plausible_gain = self.alone - self.mixed + _STANDARD_ERRORS * self.variance**0.5
        if has_enough_data and highest_plausible_gain < _NEGLIGIBLE_GAIN * self.samples:
            return None
        return 1.0, 0.0


def _brier_scores(logits: Tensor, targets: Tensor) -> Tensor:
    """The squared error of the probabilities, with a row for each scale and a column for each sample."""
    one_hot = F.one_hot(targets, logits.shape[1])
    return torch.stack([((scale * logits).softmax(dim=1) - one_hot).square().sum(dim=1) for scale in _SCALES])


def _at_best_scale(scores: Tensor) -> Tensor:
    return scores[scores.sum(dim=1).argmin()]
