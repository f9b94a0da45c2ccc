"""What SubspaceProtectionPlugin and GPMPlugin share: remember each experience, and filter later steps."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from avalanche_subspace._checks import check_counts
from avalanche_subspace._isolation import derived_seed, private_randomness
from avalanche_subspace._state import PlainState
from avalanche_subspace.curvature.filters import Filter
from avalanche_subspace.curvature.kronecker import Layer, Moments, factorable_layers, second_moments
from avalanche_subspace.curvature.memory import available_bytes
from avalanche_subspace.host.strategy import publish
from avalanche_subspace.plugins import sampling


class FilteringPlugin(PlainState, SupervisedPlugin):
    """A subclass says what to keep of an experience, in ``_kept``, and makes filters from that."""

    _TAG: str

    def __init__(self, samples: int, parameters: str | Sequence[str] | None, freeze_statistics: bool) -> None:
        super().__init__()
        check_counts(samples=samples)
        self.samples = samples
        self.parameters = sampling.as_patterns(parameters)
        self.freeze_statistics = freeze_statistics
        self.treatment: dict[str, str] = {}
        self._kept: dict[str, dict[str, Any]] = {}
        self._filters: dict[str, Filter] = {}
        self._weights_before: list[list[Tensor]] = []
        self._frozen: list[nn.Module] = []

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        if not self._kept:
            self._check(strategy)

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        if self._kept and self.freeze_statistics:
            norms = (module for module in strategy.model.modules() if isinstance(module, _NormBase))
            self._frozen = [norm.eval() for norm in norms if norm.training and norm.track_running_stats]

    @torch.no_grad()
    def before_update(self, strategy: Any, **kwargs: Any) -> None:
        # A head that grows, in training or in an evaluation, gets new parameters.
        live = set(map(id, strategy.model.parameters()))
        bound = [id(p) for each in self._filters.values() for p in each.parameters]
        if self._kept and not (bound and live.issuperset(bound)):
            self._filters = self._make_filters(strategy.model)
        self._weights_before = [[p.clone() for p in each.parameters] for each in self._filters.values()]

    @torch.no_grad()
    def after_update(self, strategy: Any, **kwargs: Any) -> None:
        for each, before in zip(self._filters.values(), self._weights_before, strict=True):
            changes = each([now - then for now, then in zip(each.parameters, before, strict=True)])
            for parameter, then, change in zip(each.parameters, before, changes, strict=True):
                if parameter.requires_grad:
                    torch.add(then, change, out=parameter)

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        while self._frozen:
            self._frozen.pop().train()

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        experience, model = strategy.clock.train_exp_counter, strategy.model
        self._filters, self._weights_before = {}, []
        with private_randomness(derived_seed(self._TAG, experience)), sampling.naming_the_step(strategy):
            curvature = sampling.ExperienceCurvature(strategy, self.parameters, 1, self.samples, self._TAG)
            self._remember(strategy, curvature)
        self._filters = self._make_filters(model)

        kinds = {id(p): each.kind for each in self._filters.values() for p in each.parameters}
        self.treatment = {name: kinds.get(id(p), "free") for name, p in model.named_parameters()}
        shares = {name: each.free_share for name, each in self._filters.items()}
        sizes = [sum(p.numel() for p in each.parameters) for each in self._filters.values()]
        values = {f"{self._TAG}_free_share/{name or 'model'}": share for name, share in shares.items()}
        values[f"{self._TAG}/free_share"] = fmean(shares.values(), sizes) if shares else 1.0
        publish(strategy, self, values, experience)

    def _check(self, strategy: Any) -> None:
        shapes = [layer.shape for layer in self._candidate_layers(strategy).values()]
        # The sums, this experience's terms and the eigenvectors, in float32.
        needed = 12 * sum(groups * (outputs**2 + inputs**2) for groups, outputs, inputs in shapes)
        if needed > (free := available_bytes(strategy.device)):
            raise MemoryError(
                f"{type(self).__name__} needs about {needed / 1e9:.1f} GB for this model's layers, and "
                f"{free / 1e9:.1f} GB is free on {strategy.device}. Choose fewer layers with parameters=."
            )

    def _candidate_layers(self, strategy: Any) -> dict[str, Layer]:
        return factorable_layers(strategy.model, sampling.candidates(strategy.model, self.parameters))

    def _moments(self, strategy: Any, curvature: sampling.ExperienceCurvature) -> Moments:
        passes = curvature.passes(min(strategy.train_mb_size, 128))
        return second_moments(strategy.model, curvature.sampler.parameters, passes)

    def _remember(self, strategy: Any, curvature: sampling.ExperienceCurvature) -> None:
        raise NotImplementedError

    def _make_filters(self, model: nn.Module) -> dict[str, Filter]:
        raise NotImplementedError

    def _save(self) -> dict[str, Any]:
        return {"kept": self._kept, "treatment": self.treatment}

    def _load(self, data: dict[str, Any]) -> None:
        self._kept, self.treatment = data["kept"], data["treatment"]
