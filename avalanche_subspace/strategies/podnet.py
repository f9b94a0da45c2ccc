"""Douillard et al., "PODNet: Pooled Outputs Distillation for Small-Tasks Incremental Learning" (2020)."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from avalanche_subspace.core.checks import check_range
from avalanche_subspace.core.isolation import derived_seed, private_randomness
from avalanche_subspace.models import PODResNet
from avalanche_subspace.models.incremental import Outputs
from avalanche_subspace.strategies import losses
from avalanche_subspace.strategies.base import ExemplarStrategy
from avalanche_subspace.strategies.herding import cluster_centres


class PODNet(ExemplarStrategy):
    """Replay with distillation of pooled feature maps, for a ``PODResNet``.

    The loss is NCA + √(all classes / new classes) · (flat_weight · POD-flat + spatial_weight · POD-spatial).
    Each experience resets the optimiser, and lowers its learning rate to 0 along a cosine. The defaults are
    those for CIFAR-100. The other arguments are those of ``ExemplarStrategy``.

    Args:
        flat_weight: the weight of the distillation of the final features.
        spatial_weight: the weight of the distillation of the four feature maps.
        margin: what the NCA loss subtracts from the true class's score. The published results have none.
        gradient_clamp: the bound on each element of the gradient.
        finetune_lr: the constant learning rate of the finetuning, which trains all proxies.
    """

    _NETWORK = PODResNet

    def __init__(
        self,
        *,
        flat_weight: float = 1.0,
        spatial_weight: float = 3.0,
        margin: float = 0.0,
        gradient_clamp: float = 5.0,
        finetune_lr: float = 0.05,
        **kwargs: Any,
    ) -> None:
        check_range(0, flat_weight=flat_weight, spatial_weight=spatial_weight, margin=margin)
        check_range(0, gradient_clamp=gradient_clamp, finetune_lr=finetune_lr)
        super().__init__(**kwargs)
        self.flat_weight = flat_weight
        self.spatial_weight = spatial_weight
        self.margin = margin
        self.gradient_clamp = gradient_clamp
        self.finetune_lr = finetune_lr

    def backward(self) -> None:
        super().backward()
        torch.nn.utils.clip_grad_value_(self.model.parameters(), self.gradient_clamp)

    @torch.no_grad()
    def _prepare_new_classes(self) -> None:
        """Imprint the new proxies as k-means centres of their class, times the old proxies' mean norm."""
        *old, new = self.model.proxies
        features, labels = self._extract_features(self.experience.dataset.eval())
        with private_randomness(derived_seed("imprinting", self.clock.train_exp_counter)):
            centres = [
                cluster_centres(features[labels == label], self.model.proxies_per_class)
                for label in labels.unique()
            ]
        new.copy_(torch.cat(centres) * torch.cat(old).norm(dim=1).mean())

    def _classification(self, scores: Tensor, columns: Tensor) -> Tensor:
        return losses.nca(scores, columns, self.model.scale, self.margin)

    def _distillation(self, outputs: Outputs, teacher: Outputs, labels: Tensor) -> Tensor:
        flat = self.flat_weight * losses.pod_flat(outputs.features, teacher.features)
        spatial = self.spatial_weight * losses.pod_spatial(outputs.maps, teacher.maps)
        return math.sqrt(len(self.model.class_ids) / len(self._classes_in_progress)) * (flat + spatial)

    def _learning_rate(self, peak: float) -> float:
        return peak * (1 + math.cos(math.pi * self.epochs_done / self.main_epochs)) / 2

    def _frozen_parameters(self) -> Iterable[Tensor]:
        return list(self.model.proxies)[:-1]

    def _finetuned_parameters(self) -> Iterable[Tensor]:
        return self.model.proxies
