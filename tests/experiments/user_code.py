"""Models and plugins that the tests name by import path, as a user would."""

import os
import resource
import signal
from pathlib import Path

from avalanche.core import SupervisedPlugin
from avalanche.models import MultiHeadClassifier, MultiTaskModule
from torch import nn

from avalanche_subspace.core.parallel import default_process_group


class Net(nn.Module):
    def __init__(self, width=8, dropout=0.2):
        super().__init__()
        self.body = nn.Sequential(nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(64, width))
        self.rest = nn.Sequential(nn.LayerNorm(width), nn.ReLU(), nn.Dropout(dropout))
        self.classifier = nn.Linear(width, 10)

    def forward(self, x):
        return self.classifier(self.rest(self.body(x.mean(dim=1, keepdim=True))))


class Fault(SupervisedPlugin):
    """Injects a fault after one epoch of the second experience, and deletes the file ``trigger``.

    The file holds "kill", or the file size beyond which writes fail.
    """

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


class ExperienceLog(SupervisedPlugin):
    """Appends the number of each trained experience to a file."""

    def __init__(self, file: Path):
        super().__init__()
        self.file = file

    def before_training_exp(self, strategy, **kwargs):
        with Path(self.file).open("a") as file:
            file.write(str(strategy.clock.train_exp_counter))


class SmallDevice(SupervisedPlugin):
    """Runs out of memory on evaluation batches larger than ``room``, from the second experience on."""

    def __init__(self, room: int):
        super().__init__()
        self.room = room

    def before_eval_iteration(self, strategy, **kwargs):
        if strategy.clock.train_exp_counter > 1 and len(strategy.mb_x) > self.room:
            raise MemoryError


class Unsaveable(SupervisedPlugin):
    def __init__(self):
        super().__init__()
        self.batches = (index for index in range(3))


def untyped(bn=None):
    return Net()


class AssertSynchronised(SupervisedPlugin):
    """Fails unless all processes have exactly the same weights and statistics, after every step."""

    def after_training_iteration(self, strategy, **kwargs):
        state = {name: tensor.tolist() for name, tensor in strategy.model.state_dict().items()}
        assert all(other == state for other in default_process_group().all_gather_object(state))

    after_training_exp = after_training_iteration


class BatchSizeLog(SupervisedPlugin):
    """Records how many rows this process's network gets in each training step."""

    def __init__(self, file: Path):
        super().__init__()
        self.file = file

    def before_forward(self, strategy, **kwargs):
        file = Path(f"{self.file}{default_process_group().rank}")

        def note(_, inputs):
            file.write_text(str(len(inputs[0])))

        self.hook = strategy.model.register_forward_pre_hook(note)

    def after_forward(self, strategy, **kwargs):
        vars(self).pop("hook").remove()


class LastRankFault(SupervisedPlugin):
    """Kills the last process in the second experience, or raises in it, as the file ``trigger`` says."""

    def __init__(self, trigger: Path):
        super().__init__()
        self.trigger = Path(trigger)

    def before_backward(self, strategy, **kwargs):
        process_group = default_process_group()
        if (
            strategy.clock.train_exp_counter == 1
            and process_group.rank == process_group.size - 1
            and self.trigger.exists()
        ):
            order = self.trigger.read_text()
            self.trigger.unlink()
            if order == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyError(order)


def normalised():
    body = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()]
    return nn.Sequential(*body, nn.Linear(144, 6))


class Trunks(MultiTaskModule):
    """Runs its BatchNorm once for each task in a batch."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Tanh())
        self.classifier = MultiHeadClassifier(8)

    def forward_single_task(self, x, task_label):
        return self.classifier(self.body(x), task_label)
