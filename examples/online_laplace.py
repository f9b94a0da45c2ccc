"""A method of your own on ``Curvature``: the online Laplace approximation (Ritter et al., 2018).

It is elastic weight consolidation with K-FAC in place of the diagonal. Run it with
``python examples/online_laplace.py``.
"""

import copy
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import avalanche_forward
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch.utils.data import DataLoader

from avalanche_subspace import Curvature
from avalanche_subspace.datasets import SplitDigits
from avalanche_subspace.models import MultiHeadMLP


class OnlineLaplacePlugin(SupervisedPlugin):
    """Adds strength · δᵀCδ to the loss, where δ is the change of the weights since the last experience."""

    def __init__(self, strength: float) -> None:
        super().__init__()
        self.strength = strength
        self.curvature: Curvature | None = None

    def before_backward(self, strategy: Any, **kwargs: Any) -> None:
        if self.curvature is not None:
            strategy.loss += self.strength * self.curvature.penalty(strategy.model)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        # The penalty is centred on the measured model, so that must be a copy which does not train.
        curvature = Curvature(copy.deepcopy(strategy.model), forward=forward)
        if self.curvature is not None:
            curvature.add(self.curvature)
        curvature.add(DataLoader(strategy.experience.dataset.eval(), batch_size=64))
        self.curvature = curvature


def forward(model: torch.nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    inputs, _, task_labels = batch
    return avalanche_forward(model, inputs.to(next(model.parameters()).device), task_labels)


def final_accuracy(plugins: list[SupervisedPlugin]) -> float:
    """The accuracy on all five tasks, after learning them one after another."""
    benchmark = SplitDigits(n_experiences=5, return_task_id=True, seed=0)
    torch.manual_seed(0)
    model = MultiHeadMLP(input_size=64)
    strategy = Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        train_mb_size=8,
        train_epochs=5,
        eval_mb_size=256,
        plugins=plugins,
        evaluator=EvaluationPlugin(accuracy_metrics(stream=True), loggers=[]),
    )
    strategy.train(benchmark.train_stream)
    return strategy.eval(benchmark.test_stream)["Top1_Acc_Stream/eval_phase/test_stream/Task004"]


if __name__ == "__main__":
    print(f"plain training: {final_accuracy([]):.1%}")
    print(f"online Laplace: {final_accuracy([OnlineLaplacePlugin(strength=0.01)]):.1%}")
