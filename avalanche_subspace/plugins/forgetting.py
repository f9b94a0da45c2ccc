"""Log where each experience makes the model forget the earlier ones."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from avalanche_subspace.analysis.attribution.explain import attribute
from avalanche_subspace.analysis.attribution.picture import layers_picture
from avalanche_subspace.analysis.attribution.result import Attribution
from avalanche_subspace.core.adapters import independent_copy
from avalanche_subspace.core.checks import check_counts
from avalanche_subspace.core.data.loaders import LoaderObjective
from avalanche_subspace.core.data.losses import loss_terms, mean_loss
from avalanche_subspace.core.data.sampling import batches_of, read_seeded
from avalanche_subspace.core.isolation import derived_seed, private_randomness
from avalanche_subspace.core.state import StateDict
from avalanche_subspace.curvature.factors import DEFAULT_RANK
from avalanche_subspace.hosts.avalanche.objective import StrategyObjective
from avalanche_subspace.hosts.avalanche.strategy import Strategy, borrowed, process_group_of, publish
from avalanche_subspace.hosts.avalanche.support import Need
from avalanche_subspace.hosts.avalanche.weights import AvalancheWeights
from avalanche_subspace.plugins.base import Plugin


class ForgettingPlugin(Plugin):
    """After each experience, log where the loss on the earlier ones has risen.

    This is ``explain_forgetting`` for an Avalanche strategy. It keeps some training samples of each
    experience, for measuring only, and never changes training. The loss is the strategy's criterion if that
    is one of torch's, and else the cross-entropy.

    By experience, it logs ``Forgetting/total``, ``unexplained``, ``directions_for_half`` and
    ``directions_for_nine_tenths``, each layer's part as ``Forgetting_by_layer/<name>``, and the picture
    ``Forgetting/layers``. By step, it logs ``Forgetting/rise`` since the experience began.

    Args:
        samples: the number that it keeps of each experience.
        every: the steps between two measurements of the rise.
        rank: as for ``Curvature``.

    Attributes:
        account: the latest ``Attribution``, or None before the first. It is not kept in checkpoints.

    Examples:
        >>> plugin = ForgettingPlugin()
        >>> strategy = Naive(model=model, optimizer=optimizer, plugins=[plugin], **options)
        >>> metrics = strategy.train(benchmark.train_stream)
        >>> metrics["Forgetting/total"] == plugin.account.total
        True
    """

    READ_ONLY = True
    NEEDS = (Need.SEVERAL_EXPERIENCES, Need.ONE_MODEL, Need.MOVABLE_WEIGHTS, Need.CLASS_SCORES)

    def __init__(self, *, samples: int = 128, every: int = 50, rank: int | None = DEFAULT_RANK) -> None:
        super().__init__()
        check_counts(samples=samples, every=every, rank=1 if rank is None else rank)
        self.samples = samples
        self.every = every
        self.rank = rank
        self.account: Attribution | None = None
        self._batches: list[Any] = []
        self._by_layer: dict[int, dict[str, float]] = {}
        # The model and its loss on the old samples, from before this experience.
        self._start: tuple[nn.Module, float] | None = None

    def before_train_dataset_adaptation(self, strategy: Strategy, **kwargs: Any) -> None:
        if self._batches and not self._start:  # This hook comes before the head grows.
            model = independent_copy(strategy.model)
            model.zero_grad()
            self._start = model, self._old_loss(strategy)

    def after_training_iteration(self, strategy: Strategy, **kwargs: Any) -> None:
        step = strategy.clock.train_iterations
        if self._start and step % self.every == 0:
            _, loss_before = self._start
            publish(strategy, self, {"Forgetting/rise": self._old_loss(strategy) - loss_before}, step)

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        start = self._start
        self._start = None
        seed = derived_seed("Forgetting", strategy.clock.train_exp_counter)
        with private_randomness(seed):
            if start:
                earlier_model, _ = start
                self.account = attribute(
                    AvalancheWeights(earlier_model),
                    AvalancheWeights(strategy.model),
                    self._batches,
                    _criterion(strategy),
                    self.rank,
                    partial(_forward, strategy),
                    process_group_of(strategy),
                )
                self._log(strategy, self.account)
            data = StrategyObjective(strategy, kwargs, strategy.experience.dataset.eval())
            for rows in batches_of(data, self.samples, seed):
                batch = list(read_seeded(data, seed, rows).whole())
                self._batches.append(tree_map_only(torch.Tensor, torch.Tensor.cpu, batch))

    def _old_loss(self, strategy: Strategy) -> float:
        old = LoaderObjective(
            AvalancheWeights(strategy.model),
            self._batches,
            partial(_forward, strategy),
            _criterion(strategy),
            process_group_of(strategy),
        )
        with private_randomness(0):
            return mean_loss(old, loss_terms(old, old.all_samples, 0))

    def _log(self, strategy: Strategy, attribution: Attribution) -> None:
        experience = strategy.clock.train_exp_counter
        self._by_layer[experience] = attribution.by_layer
        values = {
            "total": attribution.total,
            "unexplained": attribution.unexplained,
            "directions_for_half": attribution.directions_for(0.5),
            "directions_for_nine_tenths": attribution.directions_for(0.9),
            "layers": layers_picture(self._by_layer),
        }
        tagged = {f"Forgetting/{key}": value for key, value in values.items() if value is not None}
        tagged |= {
            f"Forgetting_by_layer/{name or 'model'}": part for name, part in attribution.by_layer.items()
        }
        publish(strategy, self, tagged, experience)
        publish(strategy, self, {"Forgetting/rise": attribution.total}, strategy.clock.train_iterations)

    def _save(self) -> StateDict:
        return {"batches": self._batches, "by_layer": self._by_layer, "start": self._start}

    def _load(self, data: StateDict) -> None:
        self._batches = data["batches"]
        self._by_layer = data["by_layer"]
        self._start = data["start"]


def _forward(strategy: Strategy, model: nn.Module, batch: Any) -> Any:
    """The strategy's own forward pass, with this model in place of its own."""
    with borrowed(strategy, tree_map_only(torch.Tensor, torch.clone, batch)):
        strategy.model = model
        return strategy.forward()


def _criterion(strategy: Strategy) -> Any:
    return strategy._criterion if type(strategy._criterion).__module__.startswith("torch.") else None
