"""What a user might name by import path."""

import os
import resource
import signal
from pathlib import Path

from avalanche.core import SupervisedPlugin
from torch import nn


class Net(nn.Module):
    def __init__(self, width=8, dropout=0.2):
        super().__init__()
        self.body = nn.Sequential(nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(64, width))
        self.rest = nn.Sequential(nn.LayerNorm(width), nn.ReLU(), nn.Dropout(dropout))
        self.classifier = nn.Linear(width, 10)

    def forward(self, x):
        return self.classifier(self.rest(self.body(x.mean(dim=1, keepdim=True))))


class Accident(SupervisedPlugin):
    """After that epoch of the second experience, does what the file ``trigger`` says, and deletes it."""

    def __init__(self, trigger: Path, epoch: int = 0):
        super().__init__()
        self.trigger = Path(trigger)
        self.epoch = epoch

    def after_training_epoch(self, strategy, **kwargs):
        clock = strategy.clock
        if (clock.train_exp_counter, clock.train_exp_epochs) == (1, self.epoch) and self.trigger.exists():
            order = self.trigger.read_text()
            self.trigger.unlink()
            if order == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            # From now on a write past this size fails, as on a full disk.
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(order), int(order)))


class Diary(SupervisedPlugin):
    """Notes each experience that is really trained."""

    def __init__(self, file: Path):
        super().__init__()
        self.file = file

    def before_training_exp(self, strategy, **kwargs):
        with Path(self.file).open("a") as file:
            file.write(str(strategy.clock.train_exp_counter))


class Unsaveable(SupervisedPlugin):
    def __init__(self):
        super().__init__()
        self.batches = (index for index in range(3))


def untyped(bn=None):
    return Net()
