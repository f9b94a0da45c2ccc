"""A line every few minutes that says how far a run is, for output that goes to a file."""

import sys
import time
from collections.abc import Sized
from datetime import timedelta
from typing import Any

from avalanche.core import SupervisedPlugin

from avalanche_subspace.strategies.epochs import ResumableStrategy

INTERVAL_SECONDS = 180


class Pace(SupervisedPlugin):
    """The time left assumes that each later experience takes as long for each sample and epoch."""

    def __init__(self, name: str, sizes: list[int]) -> None:
        super().__init__()
        self._name, self._sizes = name, sizes
        self._said = time.monotonic()
        self._first: tuple[float, float] | None = None
        self._batches = 0

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self._batches = 0

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self._batches += 1
        if self._first is None or self._is_due():
            loader = strategy.dataloader
            self.note(strategy, self._batches / len(loader) if isinstance(loader, Sized) else 0.0)

    def note(self, strategy: Any, within_epoch: float = 0.0) -> None:
        index = min(strategy.clock.train_exp_counter, len(self._sizes) - 1)
        if isinstance(strategy, ResumableStrategy):
            epoch, epochs = strategy.epochs_done, strategy.epoch_count()
        else:
            epoch, epochs = strategy.clock.train_exp_epochs, strategy.train_epochs
        done = (sum(self._sizes[:index]) + self._sizes[index] * (epoch + within_epoch) / epochs) / sum(
            self._sizes
        )
        now = time.monotonic()
        self._first = since, done_then = self._first or (now, done)
        if self._is_due() and done > done_then:
            self._said, left = now, timedelta(seconds=round((now - since) * (1 - done) / (done - done_then)))
            print(
                f"{self._name}: experience {index + 1}/{len(self._sizes)}, epoch {epoch + 1}/{epochs}, "
                f"{done:.0%} of the run, about {left} left",
                file=sys.stderr,
                flush=True,
            )

    def _is_due(self) -> bool:
        return time.monotonic() - self._said >= INTERVAL_SECONDS
