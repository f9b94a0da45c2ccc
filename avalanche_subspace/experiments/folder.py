"""The owner of an output folder: where each file lies, and which files are ours to replace."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from avalanche_subspace.core import migration
from avalanche_subspace.experiments import storage
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.records import About, Inputs

_COMPARISON, _CONFIG, _LOCK = "comparison.json", "config.yaml", ".lock"
_TABLES = ("report.md", "table.csv", "table.tex")
RESERVED_NAMES = {*_TABLES, "figures", _COMPARISON}


class RunFolder:
    """The files of one run, in ``DIR/<method>/seed-<n>`` or ``DIR/<method>/<grid point>/seed-<n>``.

    With ``orders``, the name goes on with ``-order-<n>``. A search is a comparison of its own in
    ``DIR/_search``.

    | File | Holds |
    |---|---|
    | ``config.yaml`` | every setting in force, as a config of this run alone |
    | ``inputs.json`` | digests of the data and of your code, which resuming compares |
    | ``result.json`` | the ``Result``. It is written last, and marks the run as finished |
    | ``scalars.json`` | the ``curves`` of the losses and our tags, and the experiences' ``boundaries`` |
    | ``weights.pt``, ``model.pt`` | the final ``state_dict``, and what else ``load_model`` needs |
    | ``checkpoint.pt`` | the strategy after the latest experience, without the data |
    | ``events.out.tfevents.0``, ``logs/`` | TensorBoard's events, and other loggers' files for each start |
    | ``eopc-<experience>-….png`` | EOPC's pictures, if they were asked for |
    | ``failure.json`` | the ``error`` and ``traceback``, if the last attempt failed |
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / _CONFIG
        self.inputs = path / "inputs.json"
        self.checkpoint = path / "checkpoint.pt"
        self.events = path / "events.out.tfevents.0"
        self.logs = path / "logs"
        self.scalars = path / "scalars.json"
        self.weights = path / "weights.pt"
        self.model = path / "model.pt"
        self.result = path / "result.json"
        self.failure = path / "failure.json"

    def comparison(self) -> Path:
        """The output folder that it is in, or else its own."""
        above = self.path.resolve().parents[:4]
        return next((each for each in reversed(above) if (each / _COMPARISON).exists()), self.path.resolve())

    def lock(self) -> FileLock:
        return FileLock(self.path / _LOCK)

    def recorded_inputs(self) -> Inputs:
        return storage.read_json(self.inputs) if self.inputs.exists() else {}

    def is_running(self) -> bool:
        try:
            with self.lock().acquire(timeout=0) if (self.path / _LOCK).exists() else nullcontext():
                return False
        except OSError as error:
            return isinstance(error, Timeout)

    def error(self) -> str | None:
        return storage.read_json(self.failure)["error"] if self.failure.exists() else None

    def has_diverged(self) -> bool:
        return FloatingPointError.__name__ in (self.error() or "")

    def has_started(self) -> bool:
        return self.result.exists() or self.checkpoint.exists()

    def is_finished(self) -> bool:
        """A damaged result does not count, and the run writes it again."""
        try:
            return self.result.exists() and bool(storage.read_json(self.result))
        except storage.DamagedError:
            return False


@dataclass(frozen=True)
class OutputFolder:
    path: Path

    @property
    def slurm_logs(self) -> Path:
        return self.path / ".slurm"

    @property
    def search(self) -> "OutputFolder":
        return OutputFolder(self.path / "_search")

    @property
    def report(self) -> Path:
        return self.path / "report.md"

    def run(self, place: Path) -> RunFolder:
        return RunFolder(self.path / place)

    def first_experience(self, name: str) -> RunFolder:
        """Where a first experience is trained for all the runs that agree on it."""
        folder = RunFolder(self.path / ".first-experiences" / name)
        folder.events = folder.path / "events"  # Without "tfevents", TensorBoard does not show it as a run.
        return folder

    def place_of(self, run: RunFolder) -> Path:
        return run.path.relative_to(self.path)

    def runs(self) -> list[RunFolder]:
        """Every run that was planned, finished or not, except those of comparisons kept inside this one."""
        found = [*self.path.glob(f"*/seed-*/{_CONFIG}"), *self.path.glob(f"*/*/seed-*/{_CONFIG}")]
        others = set(self.inner_comparisons())
        return [RunFolder(path.parent) for path in sorted(found) if others.isdisjoint(path.parents)]

    def inner_comparisons(self) -> list[Path]:
        return sorted(path.parent for path in self.path.glob(f"*/{_COMPARISON}"))

    def about(self) -> About:
        """What the report says of the comparison as a whole. It is empty before the first run."""
        return storage.read_json(self.path / _COMPARISON) if (self.path / _COMPARISON).exists() else {}

    def describe(self, about: About) -> None:
        storage.write_json(self.path / _COMPARISON, about)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK).acquire(timeout=0)
        except Timeout:
            raise UsageError(
                f"Another run is writing to {self.path}. Wait for it to end, or choose another --output."
            ) from None
        with lock:
            yield

    def check_report_is_ours(self) -> None:
        figures = ["figures"] if (self.path / "figures").exists() and not self.about() else []
        self._refuse_foreign([*_TABLES, *figures * (not self.runs())])

    def write_report(self, files: Mapping[str, bytes]) -> None:
        """All of these files, or none if one would replace something that we did not write."""
        self._refuse_foreign(list(files))
        # The record comes first, and keeps the old digests, so that a crash disowns nothing.
        known = self._written()
        known |= {name: [*self._digests(name), _digest(content)] for name, content in files.items()}
        storage.write_json(self._record, {"files": known})
        for name, content in files.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            with storage.atomic(self.path / name) as file:
                file.write(content)

    @property
    def _record(self) -> Path:
        return self.path / ".written.json"

    def _written(self) -> dict[str, list[str]]:
        if self._record.exists():
            return storage.read_json(self._record)["files"]
        return {name: self._digests(name) for name in migration.report_files(self.path)}

    def _digests(self, name: str) -> list[str]:
        return [_digest((self.path / name).read_bytes())] if (self.path / name).is_file() else []

    def _refuse_foreign(self, names: list[str]) -> None:
        written = self._written()
        for name in names:
            if (self.path / name).exists() and set(self._digests(name)).isdisjoint(written.get(name, ())):
                raise UsageError(
                    f"{self.path / name} is not ours, or has been edited, and would be overwritten. "
                    "Move it, or choose another --output."
                )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]
