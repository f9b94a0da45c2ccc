"""One run: a method and a seed, from wherever it last got to."""

import os
import sys
import time
import warnings
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from avalanche.training import JointTraining
from avalanche.training.determinism.rng_manager import RNGManager

from avalanche_subspace import EOPCPlugin
from avalanche_subspace.core.memory import JOBS_VARIABLE
from avalanche_subspace.core.parallel import SINGLE_PROCESS, ProcessGroup
from avalanche_subspace.datasets.splits import DataWarning
from avalanche_subspace.experiments.config.plan import Options, Run
from avalanche_subspace.experiments.config.settings import checked_settings
from avalanche_subspace.experiments.folder import OutputFolder, RunFolder
from avalanche_subspace.experiments.run import checkpoint, final_model, recording, sharing
from avalanche_subspace.experiments.run.assembly import build_strategy, choose_device
from avalanche_subspace.experiments.run.evaluation import MAIN, evaluate
from avalanche_subspace.experiments.run.events import EventLog
from avalanche_subspace.experiments.run.fingerprints import refuse_changed_code, refuse_changed_data
from avalanche_subspace.experiments.run.loggers import attached, opened_loggers
from avalanche_subspace.experiments.run.pace import Pace
from avalanche_subspace.experiments.run.provenance import provenance
from avalanche_subspace.experiments.run.streams import Streams, streams_of
from avalanche_subspace.experiments.run.training import train
from avalanche_subspace.hosts.avalanche.batches import whole_batch_loading
from avalanche_subspace.hosts.avalanche.faults import random_state_for, without_deprecation_notices
from avalanche_subspace.hosts.avalanche.footprint import stored_bytes
from avalanche_subspace.metrics.formulas import seen_accuracies

# Within an experience, an epoch is saved once training has taken this many times as long as the last save.
_TRAINING_PER_SAVE = 20


def execute(run: Run, options: Options, slot: int = 0, process_group: ProcessGroup = SINGLE_PROCESS) -> None:
    """In a team, every process calls this, and all but the first have a scratch folder as their output."""
    folder = options.output.run(run.folder)
    with folder.lock(), whole_batch_loading(), without_deprecation_notices():
        if process_group.broadcast_object(folder.is_finished()):
            return
        folder.failure.unlink(missing_ok=True)
        if options.jobs > 1:
            os.environ.setdefault(JOBS_VARIABLE, str(options.jobs))
        if run.settings.threads or options.processes > 1:
            threads = run.settings.threads or torch.get_num_threads()
            torch.set_num_threads(max(threads // options.processes, 1))
        device = choose_device(run.settings.device, slot)
        origin = provenance(device, process_group.size)
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # The check has shown them.
            streams = streams_of(run.settings)
        checked_settings(run.settings, run.method)  # It imports the user's modules.
        refuse_changed_code(run)
        refuse_changed_data(run, streams)
        with closing(EventLog(folder.events)) as log, opened_loggers(run, folder.logs) as loggers:
            trainer = _Trainer(
                run, folder, streams, log, device, options.progress_bars, process_group, loggers
            )
            trainer.start(options.output if options.share_first_experience else None)
            while trainer.progress.experiences < len(streams.train):
                trainer.advance()
            if process_group.rank == 0:
                if precision := getattr(trainer.strategy, "precision", None):
                    origin["hardware"]["precision"] = precision
                refuse_changed_data(run, streams)  # Images are read from disk as training goes.
                stored = stored_bytes(trainer.strategy, streams.train[0].dataset)
                final_model.save(folder, trainer.strategy, streams)
                recording.write_results(folder, run, trainer.progress, streams, log, origin, stored)


class _Trainer:
    def __init__(
        self,
        run: Run,
        folder: RunFolder,
        streams: Streams,
        log: EventLog,
        device: torch.device,
        bars: bool,
        process_group: ProcessGroup,
        loggers: Sequence[Any] = (),
    ) -> None:
        self._run, self._streams, self._log, self._device, self._bars = run, streams, log, device, bars
        self._checkpoint, self._loggers = folder.checkpoint, loggers
        self._process_group = process_group
        if self._process_group.broadcast_object(self._checkpoint.exists()):
            self._load(self._checkpoint)
        else:
            with random_state_for(device):
                RNGManager.set_random_seeds(run.seed)
            self.strategy, self.progress = build_strategy(run.settings, device, log), checkpoint.Progress()
        if self._process_group.rank == 0 and log.sync() < self.progress.events_bytes:
            log.replace_content(events := checkpoint.logged_events(self._checkpoint))
            if not events:
                print(
                    f"{run.folder}: {folder.events.name} was lost, so the curves start here", file=sys.stderr
                )
        log.rewind(self.progress.events_bytes)
        sizes = [len(experience.dataset) for experience in streams.train]
        self._pace = Pace(
            str(run.folder), [sum(sizes)] if isinstance(self.strategy, JointTraining) else sizes
        )

    def start(self, shared: OutputFolder | None) -> None:
        progress = self.progress
        if progress.experiences or progress.epochs:
            epoch = f"epoch {progress.epochs - 1} of experience {progress.experiences}"
            place = epoch if progress.epochs else f"experience {progress.experiences - 1}"
            print(f"{self._run.folder}: resuming after {place}", file=sys.stderr)
            return
        recording.log_hyperparameters(self._log, self._run)
        if isinstance(self.strategy, JointTraining):
            return
        if self._run.settings.forward_transfer:
            progress.untrained = evaluate(
                self.strategy, self._streams.test, logged=False, process_group=self._process_group
            )[MAIN]
        if shared:
            self._adopt_first_experience(shared)

    def advance(self) -> None:
        self._train()
        self._evaluate_and_save()

    def _adopt_first_experience(self, output: OutputFolder) -> None:
        """Take it from the runs that agree on it, or be the one to train it."""
        run, untrained = sharing.donor_of(self._run), self.progress.untrained
        folder = sharing.shared_folder(output, run, self._device.type)
        folder.path.mkdir(parents=True, exist_ok=True)
        with folder.lock(), closing(EventLog(folder.events)) as log:
            sharing.discard_if_outdated(folder, run)
            donor = _Donor(run, folder, self._streams, log, self._device, self._bars, self._process_group)
            if not donor.progress.experiences:
                donor.advance()
        self._load(folder.checkpoint, first_only=True)
        self._log.append_file(folder.events)
        self.strategy = sharing.take_over(self.strategy, self._run, self._streams.train[0])
        self.progress.untrained = untrained
        self._evaluate_and_save()

    def _train(self) -> None:
        """The next experience, or all of them if they are trained jointly."""
        strategy, progress, streams = self.strategy, self.progress, self._streams
        index, joint = progress.experiences, isinstance(strategy, JointTraining)
        for plugin in strategy.plugins:
            if isinstance(plugin, EOPCPlugin) and not self._bars:
                plugin.progress = False
        if self._run.settings.compile:
            strategy.model.compile()

        finished, next_save = False, 0.0
        while not finished:
            started = time.perf_counter()
            title = f"{self._run.folder}: experience {index}" + (
                f", epoch {progress.epochs}" if progress.epochs else ""
            )
            with attached(strategy, self._loggers):
                finished = train(
                    strategy,
                    streams,
                    index,
                    self._run.settings,
                    title if self._bars else self._pace,
                    self._process_group,
                )
            if not (finished or self._bars):
                self._pace.note(strategy)
            progress.seconds += (trained := time.perf_counter()) - started
            progress.epochs = 0 if finished else strategy.epochs_done
            if not finished and self._process_group.broadcast_object(trained >= next_save):
                self._write()
                next_save = trained + _TRAINING_PER_SAVE * (time.perf_counter() - trained)
        progress.experiences = len(streams.train) if joint else index + 1

    def _evaluate_and_save(self) -> None:
        strategy, progress, streams = self.strategy, self.progress, self._streams
        started = time.perf_counter()
        with attached(strategy, self._loggers):
            for name, stream in (("validation", streams.validation), ("test", streams.test)):
                rows = (
                    evaluate(strategy, stream, logged=name == "test", process_group=self._process_group)
                    if stream
                    else {}
                )
                for classifier, row in rows.items():
                    progress.matrices.setdefault(name, {}).setdefault(classifier, []).append(row)
        progress.seconds += time.perf_counter() - started
        progress.boundaries.append(strategy.clock.train_iterations)

        recording.log_comparison([self._log, *self._loggers], progress, streams)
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
        if self._process_group.rank == 0:
            self.progress.events_bytes = self._log.sync()
            checkpoint.save(
                self._checkpoint, self.strategy, self.progress, self._streams, self._log, self._log.content()
            )
        self._process_group.broadcast_object(
            None
        )  # The others wait here, where a slow disk meets no time limit.

    def _save(self) -> None:
        self._write()
        # Unbroken runs go on from the file too, so that they cannot differ from resumed ones.
        # It also gives all processes the first one's memory and bases.
        self._load(self._checkpoint)

    def _load(self, path: Path, *, first_only: bool = False) -> None:
        content = self._process_group.broadcast_object(b"" if self._process_group.rank else path.read_bytes())
        self.strategy, self.progress = checkpoint.load(
            path, self._streams, self._log, self._device, first_only=first_only, content=content
        )
        # It may have been lowered since, after an evaluation that ran out of memory.
        if size := self._run.settings.arguments.get("eval_mb_size"):
            self.strategy.eval_mb_size = size


class _Donor(_Trainer):
    """Trains a first experience and leaves its evaluation to each run, whose later ones may differ."""

    def advance(self) -> None:
        self._train()
        self._write()

    def _load(self, path: Path, *, first_only: bool = True) -> None:
        super()._load(path, first_only=first_only)
