"""Early stopping and ``ReduceLROnPlateau``, which both watch the experience's validation split."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from avalanche_subspace.core.isolation import private_randomness
from avalanche_subspace.experiments.config.schema import EarlyStopping
from avalanche_subspace.hosts.avalanche.strategy import Strategy, borrowed, measuring, publish


class Watch(SupervisedPlugin):
    """Checkpoints name this class. Without ``validation``, the schedule follows the training loss."""

    def __init__(
        self, criterion: nn.Module, plateau: ReduceLROnPlateau | None, stopping: EarlyStopping | None
    ) -> None:
        super().__init__()
        self.validation: Sequence[Any] = ()
        self._criterion, self._plateau, self._stopping = (
            criterion,
            plateau,
            stopping and stopping.model_dump(),
        )
        self._rates = [group["lr"] for group in plateau.optimizer.param_groups] if plateau else []
        self._losses: list[Tensor] = []
        self._best: tuple[float, int, dict[str, Tensor]] | None = None

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        self._best = None
        if self._plateau:
            self._plateau._reset()
            for group, rate in zip(self._plateau.optimizer.param_groups, self._rates, strict=False):
                group["lr"] = rate

    def after_backward(self, strategy: Strategy, **kwargs: Any) -> None:
        if not self.validation:
            self._losses.append(strategy.loss.detach().sum())

    def after_training_epoch(self, strategy: Strategy, **kwargs: Any) -> None:
        if self.validation:
            values = self._validate(strategy)
            logged = {f"Validation/{name}": value for name, value in values.items()}
        else:
            values, logged, self._losses = {"loss": torch.stack(self._losses).mean().item()}, {}, []
        if self._plateau:
            self._plateau.step(values["accuracy" if self._plateau.mode == "max" else "loss"])
            logged["Schedule/lr"] = self._plateau.optimizer.param_groups[0]["lr"]
        publish(strategy, self, logged, strategy.clock.train_iterations)
        if self._stopping:
            self._consider_stopping(strategy, values, **self._stopping)

    def _consider_stopping(
        self, strategy: Any, values: dict[str, float], patience: int, metric: str, margin: float
    ) -> None:
        """The experience ends with the weights of its best epoch, whether or not it stops early."""
        merit, epoch = values[metric] * (-1 if metric == "loss" else 1), strategy.clock.train_exp_epochs
        if self._best is None or merit > self._best[0] + margin:
            self._best = merit, epoch, {name: t.clone() for name, t in strategy.model.state_dict().items()}
        _, best_epoch, weights = self._best
        is_last = epoch + 1 >= getattr(strategy, "main_epochs", strategy.train_epochs)
        if is_last or epoch - best_epoch >= patience:
            strategy.model.load_state_dict(weights)
            publish(
                strategy, self, {"Validation/epochs_kept": best_epoch + 1}, strategy.clock.train_exp_counter
            )
            self._best = None
            if not is_last:  # The request would outlive this experience, and skip the next.
                strategy.stop_training()

    @torch.no_grad()
    def _validate(self, strategy: Any) -> dict[str, float]:
        losses, accuracies, sizes = [], [], []
        with private_randomness(0), measuring(strategy.model):
            for dataset in (experience.dataset.eval() for experience in self.validation):
                for batch in DataLoader(dataset, strategy.eval_mb_size, collate_fn=dataset.collate_fn):
                    with borrowed(strategy, batch):
                        logits, labels = strategy.forward(), strategy.mb_y
                    losses.append(self._criterion(logits, labels).mean().item())
                    accuracies.append((logits.argmax(dim=1) == labels).float().mean().item())
                    sizes.append(len(labels))
        return {"loss": fmean(losses, sizes), "accuracy": fmean(accuracies, sizes)}
