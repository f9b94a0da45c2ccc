"""Liu et al., "Adaptive Aggregation Networks for Class-Incremental Learning" (2021), on PODNet."""

from typing import Any

import torch
import torch.nn.functional as F

from avalanche_subspace.core.checks import check_range
from avalanche_subspace.core.isolation import evaluation_mode
from avalanche_subspace.hosts.avalanche.strategy import publish
from avalanche_subspace.strategies.podnet import PODNet

# The momentum of the SGD that trains the aggregation weights, as in the published code.
MOMENTUM = 0.9
# The weight decay of that SGD, from the same source.
WEIGHT_DECAY = 5e-4


class AANet(PODNet):
    """``PODNet`` whose network, from the second experience on, mixes a stable and a plastic branch.

    Args:
        aggregation_lr: the learning rate of the weights that mix the two branches. They are trained in
            one pass over class-balanced data after each epoch. With 0, each level is the mean of its
            branches, as in the published results.
    """

    def __init__(self, *, aggregation_lr: float = 0.0, **kwargs: Any) -> None:
        check_range(0, aggregation_lr=aggregation_lr)
        super().__init__(**kwargs)
        self.aggregation_lr = aggregation_lr

    @classmethod
    def continuing(cls, podnet: PODNet, aggregation_lr: float) -> "AANet":
        """Make an AANet that continues from ``podnet``. The two train their first experience alike."""
        strategy: Any = cls.__new__(cls)
        vars(strategy).update(vars(podnet), aggregation_lr=aggregation_lr)
        return strategy

    def training_epoch(self, **kwargs: Any) -> None:
        super().training_epoch(**kwargs)
        if self.aggregation_lr and self.teacher is not None:
            self._train_aggregation_weights()

    @torch.no_grad()
    def _prepare_new_classes(self) -> None:
        super()._prepare_new_classes()
        if self.model.stable_levels is None:
            self.model.add_stable_branch()
            self.model.scale.fill_(1)
        self._share_velocity = torch.zeros_like(self.model.stable_share)

    def _train_aggregation_weights(self) -> None:
        """Run one epoch of SGD on ``stable_share``, over the memory and a class-balanced new sample."""
        model = self.model
        memory = self.replay_memory()
        new_data = self.experience.dataset.train()
        new_count = len(memory) * len(self._classes_in_progress) // len(self.teacher.class_ids)
        balanced = memory.concat(new_data.subset(torch.randperm(len(new_data))[:new_count].tolist()))
        for x, labels, *_ in self._batches(balanced, shuffle=True):
            # This context swaps the buffers for copies, so the real buffer never requires a gradient.
            with evaluation_mode(model):
                shares = model.stable_share.requires_grad_()
                scores = self._run_fast(model, x).scores
                loss = F.cross_entropy(model.scale * scores, model.columns(labels))
                [gradient] = torch.autograd.grad(loss, shares)
            self._share_velocity.mul_(MOMENTUM).add_(gradient + WEIGHT_DECAY * model.stable_share)
            model.stable_share -= self.aggregation_lr * self._share_velocity
        shares = model.stable_share.flatten().tolist()
        metrics = {f"Aggregation/stable_share_{level}": share for level, share in enumerate(shares)}
        publish(self, self, metrics, self.clock.train_iterations)
