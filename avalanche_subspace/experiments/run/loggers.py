"""The loggers that a config adds to TensorBoard. They hold open files, so no checkpoint may see them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from numbers import Real
from pathlib import Path
from typing import Any

from avalanche.logging import TextLogger, WandBLogger
from matplotlib.figure import Figure

from avalanche_subspace.core.state import Arguments
from avalanche_subspace.experiments.config.components import build, find, signature
from avalanche_subspace.experiments.config.plan import Run


@contextmanager
def opened_loggers(run: Run, logs: Path) -> Iterator[list[Any]]:
    """Each start of a run gets a new numbered folder, because these loggers overwrite their files."""
    folder, loggers = next(logs / str(number) for number in count() if not (logs / str(number)).exists()), []
    with ExitStack() as stack:
        for spec in run.settings.loggers:
            folder.mkdir(parents=True, exist_ok=True)
            kind = find(spec["type"], "logger")
            offered: Arguments = dict.fromkeys(("log_folder", "tb_log_dir", "dir"), str(folder))
            offered |= {"run_name": run.folder.as_posix(), "config": run.as_config()}
            if kind is TextLogger:
                offered["file"] = stack.enter_context((folder / "log.txt").open("a"))
            if kind is WandBLogger:
                spec = spec | {"type": f"{__name__}.{_WandB.__name__}"}
            supplied = {key: value for key, value in offered.items() if key in signature(kind)[0]}
            loggers.append(logger := build(spec, "logger", **supplied))
            if hasattr(logger, "close"):
                stack.callback(logger.close)
        yield loggers


@contextmanager
def attached(strategy: Any, loggers: Sequence[Any]) -> Iterator[None]:
    own = strategy.evaluator.loggers
    strategy.evaluator.loggers = [*own, *loggers]
    try:
        yield
    finally:
        strategy.evaluator.loggers = own


class _WandB(WandBLogger):
    """W&B drops a value whose step is below the latest, and some of ours count experiences.

    So each curve gets an axis of its own.
    """

    def before_run(self) -> None:
        self._run = self.wandb.init(**self.init_kwargs)
        self._defined: set[str] = set()

    def after_training_exp(self, *_: Any, **kwargs: Any) -> None:
        pass

    def log_single_metric(self, name: str, value: Any, x_plot: int) -> None:
        if isinstance(value, Real | Figure):
            if name not in self._defined:
                self._run.define_metric(f"step/{name}", hidden=True)
                self._run.define_metric(name, step_metric=f"step/{name}")
                self._defined.add(name)
            self._run.log(
                {
                    name: self.wandb.Image(value) if isinstance(value, Figure) else value,
                    f"step/{name}": x_plot,
                }
            )

    def close(self) -> None:
        self._run.finish()
