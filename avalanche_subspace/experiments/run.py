"""One run: a method and a seed, from wherever it last got to."""

import sys
import time
from contextlib import closing
from pathlib import Path

import torch
from avalanche.training import JointTraining
from avalanche.training.determinism.rng_manager import RNGManager
from filelock import FileLock

from avalanche_subspace import EOPCPlugin
from avalanche_subspace.experiments import checkpoint, recording, sharing, storage
from avalanche_subspace.experiments.assembly import build_strategy, choose_device
from avalanche_subspace.experiments.evaluation import MAIN, evaluate
from avalanche_subspace.experiments.events import EventLog
from avalanche_subspace.experiments.plan import Options, Run
from avalanche_subspace.experiments.provenance import provenance
from avalanche_subspace.experiments.streams import Streams, build_streams
from avalanche_subspace.experiments.training import train
from avalanche_subspace.host.batches import whole_batch_loading
from avalanche_subspace.host.faults import without_deprecation_notices, working_synaptic_intelligence
from avalanche_subspace.metrics.formulas import seen_accuracies

SHARED_FOLDER = ".first-experiences"
# Without "tfevents" in its name, TensorBoard does not show it as a run.
_SHARED_EVENTS = "events"
# Within an experience, an epoch is saved once training has taken this many times as long as the last save.
_TRAINING_PER_SAVE = 20


def execute(run: Run, options: Options, slot: int = 0) -> None:
    folder = options.output / run.folder
    with (
        FileLock(folder / storage.LOCK),
        whole_batch_loading(),
        working_synaptic_intelligence(),
        without_deprecation_notices(),
    ):
        if (folder / storage.RESULT).exists():
            return
        (folder / storage.FAILURE).unlink(missing_ok=True)
        if run.settings["threads"]:
            torch.set_num_threads(run.settings["threads"])
        device = choose_device(run.settings["device"], slot)
        origin = provenance(device)
        streams = build_streams(run.settings["benchmark"], run.settings["validation"])
        with closing(EventLog(folder / storage.EVENTS)) as log:
            trainer = _Trainer(run, folder, streams, log, device, options.progress_bars)
            progress = trainer.progress
            if progress.experiences or progress.epochs:
                epoch = f"epoch {progress.epochs - 1} of experience {progress.experiences}"
                place = epoch if progress.epochs else f"experience {progress.experiences - 1}"
                print(f"{run.folder}: resuming after {place}", file=sys.stderr)
            else:
                recording.log_hyperparameters(log, run)
                if options.share_first_experience and not isinstance(trainer.strategy, JointTraining):
                    trainer.adopt_first_experience(options.output / SHARED_FOLDER)
            while trainer.progress.experiences < len(streams.train):
                trainer.advance()
            weights = {name: tensor.cpu() for name, tensor in trainer.strategy.model.state_dict().items()}
            checkpoint.save_tensors(folder / storage.WEIGHTS, weights)
            recording.write_results(folder, run, trainer.progress, streams, log, origin)


class _Trainer:
    def __init__(
        self, run: Run, folder: Path, streams: Streams, log: EventLog, device: torch.device, bars: bool
    ) -> None:
        self._run, self._streams, self._log, self._device, self._bars = run, streams, log, device, bars
        self._checkpoint = folder / storage.CHECKPOINT
        if self._checkpoint.exists():
            self._load(self._checkpoint)
        else:
            RNGManager.set_random_seeds(run.seed)
            self.strategy, self.progress = build_strategy(run.settings, device, log), checkpoint.Progress()
        log.rewind(self.progress.events_bytes)

    def advance(self) -> None:
        self._train()
        self._evaluate_and_save()

    def adopt_first_experience(self, shared: Path) -> None:
        """Take it from the runs that agree on it, or be the one to train it."""
        run = sharing.donor_of(self._run)
        folder = shared / sharing.shared_name(run, self._device.type)
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / storage.LOCK), closing(EventLog(folder / _SHARED_EVENTS)) as log:
            donor = _Donor(run, folder, self._streams, log, self._device, self._bars)
            if not donor.progress.experiences:
                donor.advance()
        self._load(folder / storage.CHECKPOINT, first_only=True)
        self._log.append_file(folder / _SHARED_EVENTS)
        sharing.take_over(self.strategy, self._run, self._streams.train[0])
        self._evaluate_and_save()

    def _train(self) -> None:
        """The next experience, or all of them if they are trained jointly."""
        strategy, progress, streams = self.strategy, self.progress, self._streams
        index, joint = progress.experiences, isinstance(strategy, JointTraining)
        for plugin in strategy.plugins:
            if isinstance(plugin, EOPCPlugin) and not self._bars:
                plugin.progress = False
        if self._run.settings["compile"]:
            strategy.model.compile()

        finished, next_save = False, 0.0
        while not finished:
            started = time.perf_counter()
            title = f"{self._run.folder}: experience {index}" + (
                f", epoch {progress.epochs}" if progress.epochs else ""
            )
            finished = train(
                strategy,
                streams.train if joint else streams.train[index],
                streams.test,
                bfloat16=self._run.settings["bfloat16"],
                bar_title=title if self._bars else None,
            )
            progress.seconds += (trained := time.perf_counter()) - started
            progress.epochs = 0 if finished else strategy.epochs_done
            if not finished and trained >= next_save:
                self._write()
                next_save = trained + _TRAINING_PER_SAVE * (time.perf_counter() - trained)
        progress.experiences = len(streams.train) if joint else index + 1

    def _evaluate_and_save(self) -> None:
        strategy, progress, streams = self.strategy, self.progress, self._streams
        started = time.perf_counter()
        for name, stream in (("validation", streams.validation), ("test", streams.test)):
            for classifier, row in (
                evaluate(strategy, stream, logged=name == "test").items() if stream else ()
            ):
                progress.matrices.setdefault(name, {}).setdefault(classifier, []).append(row)
        progress.seconds += time.perf_counter() - started
        progress.boundaries.append(strategy.clock.train_iterations)

        recording.log_comparison(self._log, progress, streams)
        self._save()
        # A sweep that is being tuned shows no test figures as it goes.
        shown = "validation" if streams.validation else "test"
        sizes = [len(experience.dataset) for experience in getattr(streams, shown)]
        accuracy = seen_accuracies(progress.matrices[shown][MAIN][-1:] * progress.experiences, sizes)[-1]
        print(
            f"{self._run.folder}: {progress.experiences}/{len(streams.train)} experiences, "
            f"{accuracy:.1%} {shown} accuracy on them, {progress.seconds:.0f} s",
            file=sys.stderr,
        )

    def _write(self) -> None:
        self.progress.events_bytes = self._log.sync()
        checkpoint.save(self._checkpoint, self.strategy, self.progress, self._streams, self._log)

    def _save(self) -> None:
        self._write()
        # Unbroken runs go on from the file too, so that they cannot differ from resumed ones.
        self._load(self._checkpoint)

    def _load(self, path: Path, *, first_only: bool = False) -> None:
        self.strategy, self.progress = checkpoint.load(
            path, self._streams, self._log, self._device, first_only=first_only
        )


class _Donor(_Trainer):
    """Trains a first experience and leaves its evaluation to each run, whose later ones may differ."""

    def advance(self) -> None:
        self._train()
        self._write()

    def _load(self, path: Path, *, first_only: bool = True) -> None:
        super()._load(path, first_only=first_only)
