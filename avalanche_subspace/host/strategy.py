"""Reading a strategy's loss and writing to its evaluator, without disturbing it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from avalanche.evaluation.metric_results import MetricValue
from avalanche.models import TrainEvalModel
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from avalanche_subspace._isolation import frozen, private_randomness


@contextmanager
def measuring(model: nn.Module) -> Iterator[None]:
    """Dropout off and statistics frozen, but still the head that trains, not iCaRL's nearest mean."""
    # cuDNN's recurrent layers have no gradient in evaluation mode, and never a second one.
    recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    cudnn_was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = cudnn_was_enabled and not recurrent
    try:
        # A compiled model would not run the hooks that find its features.
        with frozen(model, keep_training=(TrainEvalModel,)), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.backends.cudnn.enabled = cudnn_was_enabled


@contextmanager
def _after_forward(strategy: Any, batch: Sequence[Tensor]) -> Iterator[None]:
    in_progress = strategy.mbatch, strategy.mb_output
    try:
        # The fixed seed makes even a model that samples in evaluation mode one fixed function.
        with measuring(strategy.model), private_randomness(0):
            strategy.mbatch = list(batch)
            strategy.mb_output = strategy.forward()
            yield
    finally:
        strategy.mbatch, strategy.mb_output = in_progress


def training_outputs(strategy: Any, batch: Sequence[Tensor]) -> list[Tensor]:
    """The differentiable tensors that the strategy's own ``forward`` gives on ``batch``."""
    with _after_forward(strategy, batch):
        return [y for y in tree_leaves(strategy.mb_output) if isinstance(y, Tensor) and y.requires_grad]


def training_loss(strategy: Any, batch: Sequence[Tensor]) -> Tensor:
    """The strategy's own ``forward`` and ``criterion`` on ``batch``, as a mean over its samples."""
    with _after_forward(strategy, batch):
        loss = strategy.criterion().sum()
    return loss / len(batch[0]) if getattr(strategy._criterion, "reduction", None) == "sum" else loss


def publish(strategy: Any, origin: Any, values: Mapping[str, Any], step: int) -> None:
    for name, value in values.items():
        strategy.evaluator.publish_metric_value(MetricValue(origin, name, value, step))


def position(strategy: Any) -> str:
    """Where training is, for error messages."""
    clock = strategy.clock
    return f"at step {clock.train_exp_iterations} of experience {clock.train_exp_counter}"
