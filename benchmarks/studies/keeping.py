"""The runner's command, which also keeps each experience's models for later studies. Training is unchanged.

python benchmarks/studies/keeping.py FOLDER run CONFIG --output DIR

It is for PODNet, AANet and DyTox, with one device a run. FOLDER/METHOD/seed-N/step-N.pt holds the weights at
the "start", when "trained", and as the plugins left them ("final"), with the "exemplars" and the
"final_exemplars". Step 0 has no "start".
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from avalanche_subspace.experiments.cli import main
from avalanche_subspace.experiments.run.trainer import RunTrainer
from avalanche_subspace.strategies.base import ExemplarStrategy


def weights(strategy: ExemplarStrategy) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in strategy.model.state_dict().items()}


def picks(strategy: ExemplarStrategy) -> list[dict[int, list[int]]]:
    """For each experience, each class's exemplars as positions in its data set."""
    return [{label: list(rows) for label, rows in each.items()} for _, each in strategy._exemplars]


@contextmanager
def keeping(folder: Path) -> Iterator[None]:
    """It leaves the strategy's state alone, so a run can be resumed with it or without it."""
    begin, end = ExemplarStrategy._begin_experience, ExemplarStrategy._end_experience
    folder.mkdir(parents=True, exist_ok=True)

    def begin_and_keep(strategy: ExemplarStrategy, *args: Any, **kwargs: Any) -> None:
        begin(strategy, *args, **kwargs)
        torch.save(weights(strategy), folder / f"start-{strategy.clock.train_exp_counter}.pt")

    def end_and_keep(strategy: ExemplarStrategy, **kwargs: Any) -> None:
        step = strategy.clock.train_exp_counter
        record = {"trained": weights(strategy), "exemplars": picks(strategy)}
        if step:
            record["start"] = torch.load(folder / f"start-{step}.pt")
        end(strategy, **kwargs)
        record |= {"final": weights(strategy), "final_exemplars": picks(strategy)}
        torch.save(record, folder / f"step-{step}.pt")

    with patch.multiple(ExemplarStrategy, _begin_experience=begin_and_keep, _end_experience=end_and_keep):
        yield


def train_and_keep(trainer: RunTrainer, train: Callable[[RunTrainer], None] = RunTrainer._train) -> None:
    with keeping(Path(os.environ["KEPT_FOLDER"], trainer._run.folder)):
        train(trainer)


if __name__ == "__main__":
    os.environ["KEPT_FOLDER"] = sys.argv[1]
    sys.exit(main(sys.argv[2:]))
elif __name__ == "__mp_main__":  # The runner trains in a worker, which imports this script under that name.
    RunTrainer._train = train_and_keep
