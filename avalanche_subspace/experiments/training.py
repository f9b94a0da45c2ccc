"""What the runner adds while a strategy trains: a divergence check, bfloat16 and a progress bar."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from tqdm import tqdm

from avalanche_subspace.host.faults import keep_heads_in_float32, release_training_data
from avalanche_subspace.host.strategy import position
from avalanche_subspace.strategies.epochs import ResumableStrategy


def train(
    strategy: Any, experiences: Any, test: Sequence[Any], *, bfloat16: bool, bar_title: str | None
) -> bool:
    """Returns whether that is finished. A strategy that can resume by epoch trains only one."""
    with ExitStack() as stack:
        bar = stack.enter_context(tqdm(desc=bar_title, unit="step", leave=False, disable=bar_title is None))
        autocast = stack.enter_context(ExitStack())
        # Attached for this call only, so that no checkpoint refers to them.
        first, last = _Supervision(bar, autocast), _Autocast(autocast)
        strategy.plugins.insert(0, first)
        stack.callback(strategy.plugins.remove, first)
        if bfloat16:
            strategy.plugins.append(last)
            stack.callback(strategy.plugins.remove, last)
        if isinstance(strategy, ResumableStrategy):
            return strategy.train_for(experiences, 1, eval_streams=[test])
        strategy.train(experiences, eval_streams=[test])
    release_training_data(strategy)
    return True


class _Supervision(SupervisedPlugin):
    def __init__(self, bar: Any, autocast: ExitStack) -> None:
        super().__init__()
        self._bar = bar
        self._autocast = autocast

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        if self._bar.total is None and hasattr(strategy.dataloader, "__len__"):
            epochs = 1 if isinstance(strategy, ResumableStrategy) else strategy.train_epochs
            self._bar.total = epochs * len(strategy.dataloader)

    def after_forward(self, strategy: Any, **kwargs: Any) -> None:
        self._autocast.close()
        # Some losses raise on NaN, with a message that does not say so.
        if isinstance(strategy.mb_output, torch.Tensor) and strategy.mb_output.isnan().any():
            _diverged(strategy, "the model's output, and so the loss, is NaN")

    def after_backward(self, strategy: Any, **kwargs: Any) -> None:
        self._bar.update()
        if not strategy.loss.isfinite().all():
            _diverged(strategy, f"the loss is {'NaN' if strategy.loss.isnan().any() else 'infinite'}")

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if not all(parameter.isfinite().all() for parameter in strategy.model.parameters()):
            _diverged(strategy, "the weights are NaN or infinite")


def _diverged(strategy: Any, cause: str) -> None:
    raise FloatingPointError(f"training diverged: {cause} {position(strategy)}. Try a lower learning rate.")


class _Autocast(SupervisedPlugin):
    """Starts after every other plugin's ``before_forward``, and ends before any ``after_forward``.

    So teachers, losses, curvature and evaluation all keep their precision.
    """

    def __init__(self, stack: ExitStack) -> None:
        super().__init__()
        self._stack = stack

    def before_forward(self, strategy: Any, **kwargs: Any) -> None:
        for hook in keep_heads_in_float32(strategy.model):
            self._stack.callback(hook.remove)
        self._stack.callback(strategy.model.register_forward_hook(_in_float32).remove)
        self._stack.enter_context(torch.autocast(strategy.device.type, torch.bfloat16))


def _in_float32(model: Any, inputs: Any, output: Any) -> Any:
    return output.float() if isinstance(output, torch.Tensor) else output
