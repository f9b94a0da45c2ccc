"""Early stopping and ``ReduceLROnPlateau``, which both monitor the experience's validation split."""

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


class EarlyStoppingMonitor(SupervisedPlugin):
    """Validates after each epoch, to stop an experience early and to step a ``ReduceLROnPlateau``.

    The runner sets ``validation`` while an experience trains. If it is empty, the scheduler follows the
    training loss. Checkpoints pickle this plugin, so its attributes must keep their names.
    """

    def __init__(
        self, criterion: nn.Module, plateau: ReduceLROnPlateau | None, stopping: EarlyStopping | None
    ) -> None:
        super().__init__()
        self.validation: Sequence[Any] = ()
        self._criterion = criterion
        self._plateau = plateau
        self._stopping = stopping.model_dump() if stopping else None
        # The initial learning rates, with which every experience starts.
        self._rates = [group["lr"] for group in plateau.optimizer.param_groups] if plateau else []
        self._losses: list[Tensor] = []
        # The score, number and weights of the best epoch so far.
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
            metrics = self._validate(strategy)
            logged = {f"Validation/{name}": value for name, value in metrics.items()}
        else:
            metrics = {"loss": torch.stack(self._losses).mean().item()}
            logged = {}
            self._losses = []
        if self._plateau:
            self._plateau.step(metrics["accuracy" if self._plateau.mode == "max" else "loss"])
            logged["Schedule/lr"] = self._plateau.optimizer.param_groups[0]["lr"]
        publish(strategy, self, logged, strategy.clock.train_iterations)
        if self._stopping:
            self._stop_if_due(strategy, metrics, **self._stopping)

    def _stop_if_due(
        self, strategy: Any, metrics: dict[str, float], patience: int, metric: str, margin: float
    ) -> None:
        """Track the best epoch, and restore its weights when patience runs out or the last epoch ends."""
        score = -metrics[metric] if metric == "loss" else metrics[metric]
        epoch = strategy.clock.train_exp_epochs
        if self._best is None or score > self._best[0] + margin:
            weights = {name: tensor.clone() for name, tensor in strategy.model.state_dict().items()}
            self._best = (score, epoch, weights)

        _, best_epoch, best_weights = self._best
        is_last = epoch + 1 >= getattr(strategy, "main_epochs", strategy.train_epochs)
        if is_last or epoch - best_epoch >= patience:
            strategy.model.load_state_dict(best_weights)
            logged = {"Validation/epochs_kept": best_epoch + 1}
            publish(strategy, self, logged, strategy.clock.train_exp_counter)
            self._best = None
            if not is_last:  # After the last epoch, Avalanche would apply the stop to the next experience.
                strategy.stop_training()

    @torch.no_grad()
    def _validate(self, strategy: Any) -> dict[str, float]:
        losses = []
        accuracies = []
        sizes = []
        with private_randomness(0), measuring(strategy.model):
            for experience in self.validation:
                dataset = experience.dataset.eval()
                for batch in DataLoader(dataset, strategy.eval_mb_size, collate_fn=dataset.collate_fn):
                    with borrowed(strategy, batch):
                        logits = strategy.forward()
                        labels = strategy.mb_y
                    losses.append(self._criterion(logits, labels).mean().item())
                    accuracies.append((logits.argmax(dim=1) == labels).float().mean().item())
                    sizes.append(len(labels))
        return {"loss": fmean(losses, sizes), "accuracy": fmean(accuracies, sizes)}
