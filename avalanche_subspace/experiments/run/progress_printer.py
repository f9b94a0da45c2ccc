"""Progress messages for output that goes to a file, where a progress bar cannot be used."""

import sys
import time
from collections.abc import Sized
from datetime import timedelta
from typing import Any

from avalanche.core import SupervisedPlugin

from avalanche_subspace.strategies.epochs import ResumableStrategy

# Often enough to show that a run is alive, and rarely enough to keep a long log readable.
INTERVAL_SECONDS = 180


class ProgressPrinter(SupervisedPlugin):
    """Prints how far a run is, and the time left, every few minutes.

    ``sizes`` has the number of samples in each experience. The estimate assumes that the time for each
    sample stays the same in later experiences.
    """

    def __init__(self, name: str, sizes: list[int]) -> None:
        super().__init__()
        self._name = name
        self._sizes = sizes
        self._last_printed = time.monotonic()
        # The time and the finished fraction of the run at the first update.
        self._start: tuple[float, float] | None = None
        self._batches = 0

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self._batches = 0

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self._batches += 1
        if self._start is None or self._is_due():
            loader = strategy.dataloader
            self.update(strategy, self._batches / len(loader) if isinstance(loader, Sized) else 0.0)

    def update(self, strategy: Any, epoch_fraction: float = 0.0) -> None:
        """Print a line if one is due."""
        index = min(strategy.clock.train_exp_counter, len(self._sizes) - 1)
        if isinstance(strategy, ResumableStrategy):
            epoch = strategy.epochs_done
            epochs = strategy.epoch_count()
        else:
            epoch = strategy.clock.train_exp_epochs
            epochs = strategy.train_epochs
        samples = sum(self._sizes[:index]) + self._sizes[index] * (epoch + epoch_fraction) / epochs
        done = samples / sum(self._sizes)

        now = time.monotonic()
        if self._start is None:
            self._start = (now, done)
        start_time, done_at_start = self._start
        if self._is_due() and done > done_at_start:
            self._last_printed = now
            seconds_left = (now - start_time) * (1 - done) / (done - done_at_start)
            print(
                f"{self._name}: experience {index + 1}/{len(self._sizes)}, epoch {epoch + 1}/{epochs}, "
                f"{done:.0%} of the run, about {timedelta(seconds=round(seconds_left))} left",
                file=sys.stderr,
                flush=True,
            )

    def _is_due(self) -> bool:
        return time.monotonic() - self._last_printed >= INTERVAL_SECONDS
