"""What Protection and GPM share: remember each task, and filter the steps that follow."""

import warnings
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from avalanche_subspace._checks import check_counts
from avalanche_subspace._flat import widened
from avalanche_subspace._isolation import derived_seed, full_precision, private_randomness
from avalanche_subspace._state import STATE_VERSION, check_version
from avalanche_subspace.curvature import kronecker
from avalanche_subspace.curvature.factors import layers_with_bias
from avalanche_subspace.curvature.layers import Layer
from avalanche_subspace.curvature.loaders import Criterion, Data, Forward, as_objective
from avalanche_subspace.curvature.objective import Objective
from avalanche_subspace.curvature.sampling import output_passes
from avalanche_subspace.curvature.weights import Patterns
from avalanche_subspace.steps import statistics
from avalanche_subspace.steps.attaching import StepMethod
from avalanche_subspace.steps.filters import Filter


class FilteringMethod(StepMethod):
    """A subclass says what to keep of a task, in ``_kept``, and makes filters from that."""

    def __init__(
        self, model: Any, samples: int, parameters: Patterns, freeze_statistics: bool, forward: Forward | None
    ) -> None:
        super().__init__(model, parameters)
        check_counts(samples=samples)
        self.samples = samples
        self.freeze_statistics = freeze_statistics
        self.forward = forward
        self.treatment: dict[str, str] = {}
        self._kept: dict[str, dict[str, Any]] = {}
        self._tasks = 0
        self._unmeasured: set[str] = set()
        self._held_norms: list[nn.Module] = []
        self._untouched_since: Tensor | None = None
        self._forget_filters()

    def remember(self, batches: Data, *, forward: Forward | None = None) -> None:
        """Measure the model on a task's data, and protect that task from now on.

        Args:
            batches: any iterable of batches, such as a ``DataLoader``. Labels are not needed.
            forward: ``forward(model, batch)`` gives the outputs, for this call.
        """
        self._remember_batches(batches, forward, None)

    @property
    def free_share(self) -> float:
        """The share of a random weight change that passes: 1 before the first task, and less after each."""
        filters = self._current_filters().values()
        sizes = [sum(parameter.numel() for parameter in each.parameters) for each in filters]
        return fmean([each.free_share for each in filters], sizes) if filters else 1.0

    def state_dict(self) -> dict[str, Any]:
        """What has been remembered, as plain data. ``torch.load(weights_only=True)`` opens it."""
        return {
            "version": STATE_VERSION,
            "method": self._NAME,
            "tasks": self._tasks,
            "kept": tree_map_only(Tensor, lambda tensor: tensor, self._kept),
            "treatment": dict(self.treatment),
            "unmeasured": sorted(self._unmeasured),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace what has been remembered. The settings stay those that this object was given."""
        if state.get("method") != self._NAME:
            raise ValueError(f"This is not the state_dict() of a {self._NAME}")
        check_version(self, state["version"])
        if unknown := sorted(self._unknown_names(state["kept"])):
            raise ValueError(
                f"The state protects {', '.join(unknown)}, which this model lacks or has in a smaller size. "
                "Load it beside the model that it was saved with."
            )
        self._restore(state)

    # What a subclass defines.

    _NAME: str
    rank: int | None = None

    def _remember(self, objective: Objective, seed: int) -> None:
        raise NotImplementedError

    def _make_filters(self) -> dict[str, Filter]:
        raise NotImplementedError

    def _check(self) -> None:
        """Refuse what would fail at the end of the first task."""
        kronecker.check_room(self._weights, self.parameters, self._NAME, self.rank)

    # Remembering.

    def _remember_batches(self, batches: Data, forward: Forward | None, criterion: Criterion | None) -> None:
        then = self._untouched_since
        if then is not None and len(now := self._fingerprint()) == len(then) and not torch.equal(then, now):
            warnings.warn(
                f"The weights have changed since the last remember(), but {self._NAME} saw no step, so that "
                "training was not protected. Call attach() on every optimiser that you use.",
                stacklevel=3,
            )
        if not self._kept:
            self._check()
        with private_randomness(derived_seed(self._NAME, self._tasks)):
            objective = as_objective(batches, self._weights, self.samples, forward or self.forward, criterion)
        self._remember_task(objective, self._tasks)
        self._untouched_since = self._fingerprint()

    def _remember_task(self, objective: Objective, index: int) -> None:
        self._forget_filters()
        with private_randomness(derived_seed(self._NAME, index)), full_precision(self._weights.device):
            # Derived from the seed just set, so the samples are drawn independently of the signs.
            self._remember(objective, derived_seed(self._NAME, index))
        self._tasks += 1
        named = self._weights.parameters()
        self._unmeasured = set()
        kinds = {id(p): each.kind for each in self._current_filters().values() for p in each.parameters}
        self.treatment = {name: kinds.get(id(parameter), "free") for name, parameter in named.items()}
        measured = set(map(id, self._measured_parameters()))
        self._unmeasured = {n for n, p in named.items() if not p.requires_grad and id(p) not in measured}
        self._attachments_changed()

    def _moments(self, objective: Objective, seed: int, *, merge_adapters: bool = False) -> kronecker.Moments:
        return kronecker.measure(
            output_passes(objective, self.samples, seed),
            self._weights,
            self.parameters,
            torch.initial_seed(),
            with_bias=layers_with_bias(self._kept),
            rank=self.rank,
            merge_adapters=merge_adapters,
        )

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._kept = tree_map_only(Tensor, lambda tensor: tensor, state["kept"])
        self.treatment, self._tasks = dict(state["treatment"]), state.get("tasks", 0)
        self._unmeasured, self._untouched_since = set(state.get("unmeasured", ())), None
        self._forget_filters()
        self._attachments_changed()

    def _measured_parameters(self) -> Iterator[Tensor]:
        modules, groups = self._weights.modules(), self._weights.groups()
        for part, entries in self._kept.items():
            for name in entries:
                if part == "layers" and name in modules:
                    yield from Layer(modules[name], entries[name]["bias"]).parameters
                elif part != "layers" and name in groups:
                    yield from groups[name][0]

    def _unknown_names(self, kept: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
        modules, groups = self._weights.modules(), self._weights.groups()
        for part, entries in kept.items():
            for name, entry in entries.items():
                if part == "layers":
                    fits = kronecker.fits(entry, modules.get(name))
                else:
                    shape = entry.shape[1:] if part == "hessian" else entry.shape
                    live = groups[name][1] if name in groups else None
                    fits = live is not None and len(live) == len(shape) and all(map(int.__le__, shape, live))
                if not fits:
                    yield name or "the model itself"

    def _fingerprint(self) -> Tensor:
        filtered = (p for each in self._current_filters().values() for p in each.parameters)
        sums = [widened(parameter.detach()).sum().cpu() for parameter in filtered]
        return torch.stack(sums) if sums else torch.zeros(0)

    # Stepping.

    def _norms(self) -> list[nn.Module]:
        if not (self._kept and self.freeze_statistics):
            return []
        return statistics.norms_to_hold(self._weights, self.parameters, self.treatment)

    def _attachments_changed(self) -> None:
        for norm in self._held_norms:
            statistics.release(norm, self._weights.model.training)
        self._held_norms = self._norms() if self._attachments else []
        for norm in self._held_norms:
            statistics.hold(norm)

    def _forget_filters(self) -> None:
        self._filters: dict[str, Filter] = {}
        self._made_for: list[tuple[Any, ...]] | None = None
        self._before: dict[Tensor, Tensor] = {}
        self._rounding: dict[Tensor, Tensor] = {}

    def _current_filters(self) -> dict[str, Filter]:
        # A head that grows gets new parameters, and a user may freeze, resize or move them at any time.
        layout = [(id(p), p.requires_grad, p.size(), p.device, p.dtype) for p in self._built_parameters()]
        if layout != self._made_for:
            self._forget_filters()
            self._weights.check_whole()
            with torch.no_grad(), full_precision(self._weights.device):
                self._filters, self._made_for = self._make_filters(), layout
            self._warn_of_unfrozen()
        return self._filters

    def _built_parameters(self) -> Iterator[Tensor]:
        return (p for p in self._weights.model.parameters() if not nn.parameter.is_lazy(p))

    def _warn_of_unfrozen(self) -> None:
        if unfrozen := self._unmeasured and self._unmeasured & self._weights.chosen(self.parameters).keys():
            warnings.warn(
                f"{', '.join(sorted(unfrozen))}: frozen when the last task was measured and trainable now, "
                f"so {self._NAME} cannot protect that task there. Unfreeze them before the task ends.",
                stacklevel=2,
            )

    def _before_step(self) -> None:
        self._untouched_since = None
        if self._kept:
            filters = self._current_filters().values()
            self._before = {p: p.detach().clone() for each in filters for p in each.parameters}

    @torch.no_grad()
    def _after_step(self) -> None:
        if not (before := self._before):
            return
        self._before = {}
        with full_precision(next(iter(before)).device):
            # One filter at a time, so that only one layer's change is ever held.
            for each in self._filters.values():
                changes = each([widened(parameter) - before[parameter] for parameter in each.parameters])
                for parameter, change in zip(each.parameters, changes, strict=True):
                    if parameter.requires_grad:
                        self._move(parameter, before[parameter], change)

    def _move(self, parameter: Tensor, before: Tensor, change: Tensor) -> None:
        if parameter.element_size() >= 4:
            torch.add(before, change, out=parameter)
            return
        # Rounding to 16 bits would move the weights in protected directions, so its error is carried on.
        wanted = before + change + self._rounding.get(parameter, 0)
        self._rounding[parameter] = wanted - parameter.copy_(wanted)
