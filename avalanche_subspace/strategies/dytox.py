"""Douillard et al., "DyTox: Transformers for Continual Learning with DYnamic TOken eXpansion" (2022)."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from avalanche_subspace.core.checks import check_counts, check_range
from avalanche_subspace.models import DyToxTransformer
from avalanche_subspace.models.incremental import Outputs
from avalanche_subspace.strategies import losses
from avalanche_subspace.strategies.base import ExemplarStrategy

# The learning rate that the warm-up starts from in the published code.
WARMUP_START_LR = 1e-6


class DyTox(ExemplarStrategy):
    """Replay with a task token and a head for each experience, for a ``DyToxTransformer``.

    The loss is (1 − γ) · BCE + γ · distillation + divergence_weight · divergence, where γ is the fraction
    of the classes that are old. Each experience resets the optimiser, warms up to its learning rate, and
    lowers it along a cosine. The defaults are those for CIFAR-100. The other arguments are those of
    ``ExemplarStrategy``.

    Args:
        warmup_epochs: the epochs in which the learning rate rises.
        final_lr: the learning rate at the end of the cosine.
        divergence_weight: the weight of the loss of an extra head, which tells the new classes apart from
            each other and from all old ones together.
        repeats: repeated augmentation. An epoch has 1 / repeats of the images, each this many times.
        finetune_lr: the constant learning rate of the finetuning, which trains the task-attention block,
            the tokens and the heads.
    """

    _NETWORK = DyToxTransformer
    _HERDS_AUGMENTED = True

    def __init__(
        self,
        *,
        warmup_epochs: int = 5,
        final_lr: float = 1e-5,
        divergence_weight: float = 0.1,
        repeats: int = 3,
        finetune_lr: float = 2.5e-5,
        **kwargs: Any,
    ) -> None:
        check_counts(0, warmup_epochs=warmup_epochs)
        check_counts(repeats=repeats)
        check_range(0, final_lr=final_lr, divergence_weight=divergence_weight, finetune_lr=finetune_lr)
        super().__init__(**kwargs)
        epochs = min(self.first_epochs, self.train_epochs)
        if warmup_epochs >= epochs:
            raise ValueError(
                f"warmup_epochs={warmup_epochs} must be fewer than the {epochs} of an experience"
            )
        self.warmup_epochs = warmup_epochs
        self.final_lr = final_lr
        self.repeats = repeats
        self.divergence_weight = divergence_weight
        self.finetune_lr = finetune_lr

    def make_train_dataloader(self, num_workers: int | None = None, **kwargs: Any) -> None:
        super().make_train_dataloader(num_workers, **kwargs)
        self.dataloader.repeats = self.repeats

    def criterion(self) -> Tensor:
        loss = super().criterion()
        return loss * (1 - self._old_class_fraction) if self.is_training else loss

    @property
    def _old_class_fraction(self) -> float:
        return 1 - len(self._classes_in_progress) / len(self.model.class_ids)

    def _prepare_new_classes(self) -> None:
        self.model.divergence_head = self.model.new_head(len(self._classes_in_progress) + 1)

    def _end_main_phase(self) -> None:
        self.model.divergence_head = None
        super()._end_main_phase()

    def _classification(self, scores: Tensor, columns: Tensor) -> Tensor:
        return losses.one_hot_bce(scores, columns)

    def _distillation(self, outputs: Outputs, teacher: Outputs, labels: Tensor) -> Tensor:
        # The divergence head's output 0 stands for all old classes, and the others for the new ones.
        old_class_count = teacher.scores.shape[1]
        targets = (self.model.columns(labels) - old_class_count + 1).clamp(min=0)
        newest_embedding = outputs.features[:, teacher.features.shape[1] :]
        divergence_logits = self.model.divergence_head(newest_embedding)
        divergence = self.divergence_weight * losses.one_hot_bce(divergence_logits, targets)
        distillation = self._old_class_fraction * losses.softmax_distillation(outputs.scores, teacher.scores)
        return distillation + divergence

    def _learning_rate(self, peak: float) -> float:
        if self.epochs_done < self.warmup_epochs:
            return WARMUP_START_LR + (peak - WARMUP_START_LR) * self.epochs_done / self.warmup_epochs
        cosine = (1 + math.cos(math.pi * self.epochs_done / self.main_epochs)) / 2
        return self.final_lr + (peak - self.final_lr) * cosine

    def _frozen_parameters(self) -> Iterable[Tensor]:
        return [*list(self.model.tokens)[:-1], *self.model.heads[:-1].parameters()]

    def _finetuned_parameters(self) -> Iterable[Tensor]:
        return [*self.model.task_block.parameters(), *self.model.tokens, *self.model.heads.parameters()]
