"""PODNet's schedule for Avalanche's own strategies."""

import math
from typing import Any

from avalanche.core import SupervisedPlugin


class CosineEpochs(SupervisedPlugin):
    """Each experience lowers the rate to 0 along a cosine, and the first has its own number of epochs."""

    def __init__(self, first: int, later: int) -> None:
        super().__init__()
        self.first, self.later = first, later

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        strategy.train_epochs = self.later if strategy.clock.train_exp_counter else self.first

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        share = (1 + math.cos(math.pi * strategy.clock.train_exp_epochs / strategy.train_epochs)) / 2
        for group in strategy.optimizer.param_groups:
            group["lr"] = share * group.setdefault("initial_lr", group["lr"])
