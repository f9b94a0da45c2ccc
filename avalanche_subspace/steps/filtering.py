"""What Protection and GPM share: remember each task, and filter the steps that follow."""

import warnings
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from avalanche_subspace import _migration
from avalanche_subspace._checks import check_counts
from avalanche_subspace._flat import widened
from avalanche_subspace._isolation import derived_seed, private_randomness
from avalanche_subspace._precision import full_precision
from avalanche_subspace._state import STATE_VERSION, Saved, check_version
from avalanche_subspace._weights import Patterns
from avalanche_subspace.batches.loaders import Criterion, Data, Forward, as_objective
from avalanche_subspace.batches.objective import Objective
from avalanche_subspace.curvature.kronecker import measuring
from avalanche_subspace.curvature.kronecker.curvature import Curvature, check_fits
from avalanche_subspace.curvature.kronecker.layers import as_layer
from avalanche_subspace.steps import statistics
from avalanche_subspace.steps.attaching import StepMethod
from avalanche_subspace.steps.filters import Filter

# By part, and then by the name of a layer or a parameter. Each method has parts of its own.
Kept = dict[str, Any]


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
        self._kept: Kept = {}
        self._tasks = 0
        self._unmeasured: set[str] = set()
        self._held_norms: list[nn.Module] = []
        self._untouched_since: Tensor | None = None
        self._forget_filters()

    def remember(self, batches: Data | Curvature, *, forward: Forward | None = None) -> None:
        """Measure the model on a task's data, and protect that task from now on.

        Args:
            batches: any iterable of batches, such as a ``DataLoader``. Labels are not needed.
            forward: ``forward(model, batch)`` gives the outputs, for this call.
        """
        self._remember_batches(batches, forward, None)

    @property
    def free_share(self) -> float:
        """The share of a random weight change that passes: 1 before the first task, and less after each."""
        filters = self.current_filters().values()
        sizes = [sum(parameter.numel() for parameter in each.parameters) for each in filters]
        return fmean([each.free_share for each in filters], sizes) if filters else 1.0

    def state_dict(self) -> Saved:
        """What has been remembered, as plain data. ``torch.load(weights_only=True)`` opens it."""
        return {
            "version": STATE_VERSION,
            "method": self.NAME,
            "tasks": self._tasks,
            "kept": tree_map_only(Tensor, lambda tensor: tensor, self._kept),
            "treatment": dict(self.treatment),
            "unmeasured": sorted(self._unmeasured),
        }

    def load_state_dict(self, state: Saved) -> None:
        """Replace what has been remembered. The settings stay those that this object was given."""
        if state.get("method") != self.NAME:
            raise ValueError(f"This is not the state_dict() of a {self.NAME}")
        check_version(self, state["version"])
        state = _migration.filtering_state(state)
        check_fits(self.weights, state["kept"])
        self.restore(state)

    # What a subclass defines.

    NAME: str
    rank: int | None = None

    def _with_task(self, task: Objective | Curvature, seed: int) -> Kept:
        """What is kept, with one more task."""
        raise NotImplementedError

    def _make_filters(self) -> dict[str, Filter]:
        raise NotImplementedError

    def check(self) -> None:
        """Refuse what would fail at the end of the first task."""
        measuring.check_room(self.weights, self.parameters, self.NAME, self.rank)

    # Remembering.

    def _remember_batches(
        self, batches: Data | Curvature, forward: Forward | None, criterion: Criterion | None
    ) -> None:
        then = self._untouched_since
        if then is not None and len(now := self._fingerprint()) == len(then) and not torch.equal(then, now):
            warnings.warn(
                f"The weights have changed since the last remember(), but {self.NAME} saw no step, so that "
                "training was not protected. Call attach() on every optimiser that you use.",
                stacklevel=3,
            )
        if not self._kept:
            self.check()
        if not isinstance(batches, Curvature):
            with private_randomness(derived_seed(self.NAME, self._tasks)):
                batches = as_objective(
                    batches, self.weights, self.samples, forward or self.forward, criterion
                )
        self.remember_task(batches, self._tasks)
        self._untouched_since = self._fingerprint()

    def remember_task(self, task: Objective | Curvature, index: int) -> None:
        self._forget_filters()
        with private_randomness(derived_seed(self.NAME, index)), full_precision(self.weights.device):
            # Derived from the seed just set, so the samples are drawn independently of the signs.
            self._kept = self._with_task(task, derived_seed(self.NAME, index))
        self._tasks += task.tasks if isinstance(task, Curvature) else 1
        named = self.weights.parameters()
        self._unmeasured = set()
        kinds = {id(p): each.kind for each in self.current_filters().values() for p in each.parameters}
        self.treatment = {name: kinds.get(id(parameter), "free") for name, parameter in named.items()}
        measured = set(map(id, self._measured_parameters()))
        frozen = {name for name, p in named.items() if not p.requires_grad}
        frozen |= task.unmeasured & named.keys() if isinstance(task, Curvature) else set()
        self._unmeasured = {name for name in frozen if id(named[name]) not in measured}
        self._attachments_changed()

    def restore(self, state: Saved) -> None:
        self._kept = tree_map_only(Tensor, lambda tensor: tensor, state["kept"])
        self.treatment, self._tasks = dict(state["treatment"]), state["tasks"]
        self._unmeasured, self._untouched_since = set(state["unmeasured"]), None
        self._forget_filters()
        self._attachments_changed()

    def _measured_parameters(self) -> Iterator[Tensor]:
        modules, groups = self.weights.modules(), self.weights.groups()
        for part, entries in self._kept.items():
            for name in entries:
                if part == "layers" and (layer := as_layer(modules.get(name), entries[name]["bias"])):
                    yield from layer.parameters
                elif part != "layers" and name in groups:
                    yield from groups[name][0]

    def _fingerprint(self) -> Tensor:
        filtered = (p for each in self.current_filters().values() for p in each.parameters)
        sums = [widened(parameter.detach()).sum().cpu() for parameter in filtered]
        return torch.stack(sums) if sums else torch.zeros(0)

    # Stepping.

    def held_norms(self) -> list[nn.Module]:
        if not (self._kept and self.freeze_statistics):
            return []
        return statistics.norms_to_hold(self.weights, self.parameters, self.treatment)

    def _attachments_changed(self) -> None:
        for norm in self._held_norms:
            statistics.release(norm, self.weights.model.training)
        self._held_norms = self.held_norms() if self._attachments else []
        for norm in self._held_norms:
            statistics.hold(norm)

    def _forget_filters(self) -> None:
        self._filters: dict[str, Filter] = {}
        self._made_for: list[tuple[Any, ...]] | None = None
        self._before: dict[Tensor, Tensor] = {}
        self._rounding: dict[Tensor, Tensor] = {}

    def current_filters(self) -> dict[str, Filter]:
        # A head that grows gets new parameters, and a user may freeze, resize or move them at any time.
        layout = [(id(p), p.requires_grad, p.size(), p.device, p.dtype) for p in self._built_parameters()]
        if layout != self._made_for:
            self._forget_filters()
            self.weights.check_whole()
            with torch.no_grad(), full_precision(self.weights.device):
                self._filters, self._made_for = self._make_filters(), layout
            self._warn_of_unfrozen()
        return self._filters

    def _built_parameters(self) -> Iterator[Tensor]:
        return (p for p in self.weights.model.parameters() if not nn.parameter.is_lazy(p))

    def _warn_of_unfrozen(self) -> None:
        if unfrozen := self._unmeasured and self._unmeasured & self.weights.chosen(self.parameters).keys():
            warnings.warn(
                f"{', '.join(sorted(unfrozen))}: frozen when the last task was measured and trainable now, "
                f"so {self.NAME} cannot protect that task there. Unfreeze them before the task ends.",
                stacklevel=2,
            )

    def before_step(self) -> None:
        self._untouched_since = None
        if self._kept:
            filters = self.current_filters().values()
            self._before = {p: p.detach().clone() for each in filters for p in each.parameters}

    @torch.no_grad()
    def after_step(self) -> None:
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
