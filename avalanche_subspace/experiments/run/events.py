"""A single TensorBoard file for each run, which can be truncated to a checkpoint and continued."""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from avalanche.logging import BaseLogger, TensorboardLogger
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter
from torch.utils.tensorboard.summary import hparams

from avalanche_subspace.core.state import Arguments
from avalanche_subspace.experiments.records import Curve

# Often enough for TensorBoard to follow a run as it trains.
_FLUSH_SECONDS = 5


class _Appender(FileWriter):
    """Appends events in the caller's thread, so that a full disk stops the run, not a background thread."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("ab")
        self._records = RecordWriter(self.file)
        self._last_flush = 0.0

    def add_event(self, event: Any, step: Any = None, walltime: Any = None) -> None:
        event.wall_time = time.time()
        event.step = int(step or 0)
        self._records.write(event.SerializeToString())
        if event.wall_time > self._last_flush + _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        self.file.flush()
        self._last_flush = time.time()


class _AppendingSummaryWriter(SummaryWriter):
    """A ``SummaryWriter`` that writes to an ``_Appender``, and creates no file itself."""

    def __init__(self, appender: _Appender) -> None:
        self._appender = appender
        super().__init__(".")

    def _get_file_writer(self) -> _Appender:
        return self._appender


class EventLog(TensorboardLogger):
    """Avalanche's TensorBoard logger, changed to append to one given file."""

    def __init__(self, path: Path) -> None:
        BaseLogger.__init__(self)
        self._path = path
        self._appender = _Appender(path)
        self.writer = _AppendingSummaryWriter(self._appender)

    def rewind(self, size: int) -> None:
        """Drop what was logged after the file had ``size`` bytes."""
        self._appender.file.truncate(min(size, self._path.stat().st_size))
        if self.sync() == 0:  # TensorBoard expects a file to start with its version.
            self._appender.add_event(Event(file_version="brain.Event:2"))

    def content(self) -> bytes:
        self._appender.flush()
        return self._path.read_bytes()

    def replace_content(self, content: bytes) -> None:
        self._appender.file.truncate(0)
        self._appender.file.write(content)
        self._appender.flush()

    def sync(self) -> int:
        """Flush everything to disk, and return the file's size."""
        self._appender.flush()
        os.fsync(self._appender.file.fileno())
        return self._path.stat().st_size

    def close(self) -> None:
        self._appender.file.close()

    def append_file(self, path: Path) -> None:
        """Copy the summaries of another events file into this one."""
        for event in LegacyEventFileLoader(str(path)).Load():
            if event.HasField("summary"):
                self._appender.add_event(event, event.step)

    def log_hyperparameters(self, values: Arguments, metric_tags: Iterable[str]) -> None:
        # add_hparams would put them in a run of their own, apart from the curves.
        experiment, start, _end = hparams(values, dict.fromkeys(metric_tags, 0))
        self._appender.add_summary(experiment)
        self._appender.add_summary(start)

    def images(self, prefix: str) -> dict[tuple[str, int], bytes]:
        """Return the PNG images whose tags start with ``prefix``, by the rest of the tag and the step."""
        self.sync()
        return {
            (value.tag.removeprefix(prefix), event.step): value.image.encoded_image_string
            for event in LegacyEventFileLoader(str(self._path)).Load()
            for value in event.summary.value
            if value.tag.startswith(prefix) and value.HasField("image")
        }

    def scalars(self, prefixes: tuple[str, ...]) -> dict[str, Curve]:
        """Return the logged curves whose tags start with one of ``prefixes``, rounded to five digits."""
        self.sync()
        curves: dict[str, Curve] = {}
        for event in LegacyEventFileLoader(str(self._path)).Load():
            for value in event.summary.value:
                if value.tag.startswith(prefixes) and value.HasField("simple_value"):
                    curve = curves.setdefault(value.tag, {"steps": [], "values": []})
                    curve["steps"].append(event.step)
                    curve["values"].append(float(f"{value.simple_value:.5g}"))
        return curves
