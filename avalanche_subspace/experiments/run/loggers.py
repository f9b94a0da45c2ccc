"""The loggers that a config adds beside TensorBoard. They have open files, so checkpoints must omit them."""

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
from avalanche_subspace.experiments.config.schema import Spec


@contextmanager
def open_loggers(run: Run, logs: Path) -> Iterator[list[Any]]:
    """Build the run's loggers, and close them on exit.

    Each start of the run gets a new numbered folder in ``logs``, because loggers overwrite their files.
    """
    folders = (logs / str(number) for number in count())
    folder = next(folder for folder in folders if not folder.exists())
    with ExitStack() as stack:
        yield [_open_logger(spec, run, folder, stack) for spec in run.settings.loggers]


def _open_logger(spec: Spec, run: Run, folder: Path, stack: ExitStack) -> Any:
    folder.mkdir(parents=True, exist_ok=True)
    logger_class = find(spec["type"], "logger")
    offered: Arguments = dict.fromkeys(("log_folder", "tb_log_dir", "dir"), str(folder))
    offered |= {"run_name": run.folder.as_posix(), "config": run.as_config()}
    if logger_class is TextLogger:
        offered["file"] = stack.enter_context((folder / "log.txt").open("a"))
    if logger_class is WandBLogger:
        spec = spec | {"type": f"{__name__}.{_WandB.__name__}"}
    supplied = {key: value for key, value in offered.items() if key in signature(logger_class).parameters}
    logger = build(spec, "logger", **supplied)
    if hasattr(logger, "close"):
        stack.callback(logger.close)
    return logger


@contextmanager
def attach_loggers(strategy: Any, loggers: Sequence[Any]) -> Iterator[None]:
    """Add the loggers to the strategy's evaluator for the duration of the block."""
    original = strategy.evaluator.loggers
    strategy.evaluator.loggers = [*original, *loggers]
    try:
        yield
    finally:
        strategy.evaluator.loggers = original


class _WandB(WandBLogger):
    """A W&B logger that gives each curve its own step axis.

    W&B drops a value whose step is below the latest one, and some curves count experiences, not iterations.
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
            logged = self.wandb.Image(value) if isinstance(value, Figure) else value
            self._run.log({name: logged, f"step/{name}": x_plot})

    def close(self) -> None:
        self._run.finish()
