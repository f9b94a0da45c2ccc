"""What Protection and GPM share: remember each task, and filter the steps that follow."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from avalanche_subspace.core import migration, mutation
from avalanche_subspace.core.checks import check_counts
from avalanche_subspace.core.data.loaders import Criterion, Data, Forward, as_objective
from avalanche_subspace.core.data.objective import Objective
from avalanche_subspace.core.data.structure import Roles, roles_in
from avalanche_subspace.core.isolation import derived_seed, private_randomness, replaced
from avalanche_subspace.core.precision import full_precision
from avalanche_subspace.core.state import STATE_VERSION, StateDict, check_version
from avalanche_subspace.core.tensors import at_least_float32, row_chunks
from avalanche_subspace.core.weights import Patterns
from avalanche_subspace.curvature.curvature import Curvature, check_fits
from avalanche_subspace.curvature.estimation import request as measuring
from avalanche_subspace.hosts.optimizer import StepMethod
from avalanche_subspace.methods import accounting, statistics
from avalanche_subspace.methods.filters import DiagonalFilter, Filter
from avalanche_subspace.methods.optimizers import MasterCopies, refuse_second_weights
from avalanche_subspace.methods.pull import Pull
from avalanche_subspace.methods.watching import Watch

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
        self._roles = Roles(idle=[], heads=[], statistics=[])
        self._held_norms: list[nn.Module] = []
        self._watch: Watch | None = None
        self._masters = MasterCopies()
        self._forget_filters()

    def remember(self, batches: Data | Curvature, *, forward: Forward | None = None) -> None:
        """Measure the model on a task's data, and protect that task from now on.

        Args:
            batches: any iterable of batches, such as a ``DataLoader``. Labels are not needed.
            forward: ``forward(model, batch)`` gives the outputs, for this call.
        """
        self.remember_task(self.task_of(batches, forward, None), self._tasks)

    def accept_weights(self) -> None:
        """Say that you have moved the weights on purpose, outside the optimiser's steps.

        Otherwise the next step or ``remember`` raises an error. ``load_state_dict`` needs no such word.
        """
        mutation.allow(self.weights.model.parameters())

    @property
    def free_share(self) -> float:
        """The share of a random weight change that passes: 1 before the first task, and less after each."""
        filters = self.current_filters().values()
        sizes = [sum(parameter.numel() for parameter in each.parameters) for each in filters]
        return fmean([each.free_share for each in filters], sizes) if filters else 1.0

    def state_dict(self) -> StateDict:
        """What has been remembered, as plain data. ``torch.load(weights_only=True)`` opens it."""
        return {
            "version": STATE_VERSION,
            "method": self.NAME,
            "tasks": self._tasks,
            "kept": tree_map_only(Tensor, lambda tensor: tensor, self._kept),
            "treatment": dict(self.treatment),
            "roles": self._roles,
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Replace what has been remembered. The settings stay those that this object was given."""
        if state.get("method") != self.NAME:
            raise ValueError(f"This is not the state_dict() of a {self.NAME}")
        check_version(self, state["version"])
        state = migration.filtering_state(state)
        check_fits(self.weights, state["kept"])
        self.restore(state)

    # What a subclass defines.

    NAME: str
    rank: int | None = None

    def _with_task(self, task: Objective | Curvature, seed: int) -> Kept:
        """What is kept, with one more task."""
        raise NotImplementedError

    def _make_filters(self) -> dict[str, Filter | Pull]:
        raise NotImplementedError

    def check(self) -> None:
        """Refuse what would fail at the end of the first task."""
        measuring.check_memory(self.weights, self.parameters, self.NAME, self.rank)

    # Remembering.

    def task_of(
        self, batches: Data | Curvature, forward: Forward | None, criterion: Criterion | None
    ) -> Objective | Curvature:
        self.check_unmoved()
        if not self._kept:
            self.check()
        if not isinstance(batches, Curvature):
            with private_randomness(derived_seed(self.NAME, self._tasks)):
                batches = as_objective(
                    batches, self.weights, self.samples, forward or self.forward, criterion
                )
        return batches

    def remember_task(self, task: Objective | Curvature, index: int) -> None:
        with self._all_or_nothing(), private_randomness(derived_seed(self.NAME, index)):
            # Derived from the seed just set, so the samples are drawn independently of the signs.
            seed = derived_seed(self.NAME, index)
            self._kept = self._with_task(task, seed)
            self._roles = task.roles if isinstance(task, Curvature) else roles_in(self.weights, task, seed)
            self._tasks += task.tasks if isinstance(task, Curvature) else 1
            self.treatment = self._treatment()

    def remember_parameters(self, task: Objective, names: list[str]) -> None:
        """Measure old data again, for these new parameters alone."""
        with self._all_or_nothing(), private_randomness(seed := derived_seed(self.NAME, names)):
            with replaced(self, "parameters", names):
                self._kept = self._with_task(task, seed)
            self._roles = self._roles | {"idle": [*self._roles["idle"], *names]}
            self.treatment = self.treatment | {
                name: kind for name, kind in self._treatment().items() if name in names
            }

    def restore(self, state: StateDict) -> None:
        self._kept = tree_map_only(Tensor, lambda tensor: tensor, state["kept"])
        self.treatment, self._tasks, self._roles = dict(state["treatment"]), state["tasks"], state["roles"]
        self._forget_filters()
        self._attachments_changed()
        self._watch = None

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        before = self.state_dict()
        self._forget_filters()
        try:
            with full_precision(self.weights.device):
                yield
            self._attachments_changed()
            self._watch = Watch(self.weights, self._held())
        except BaseException:
            self.restore(before)
            raise

    def _treatment(self) -> dict[str, str]:
        kinds = {id(p): each.kind for each in self.current_filters().values() for p in each.parameters}
        return {
            name: kinds.get(id(parameter), "free") for name, parameter in self.weights.parameters().items()
        }

    # Checking.

    def unaccounted(self) -> list[str]:
        unused = {name for name in self._roles["idle"] if self.treatment.get(name) == "free"}
        return (
            accounting.unaccounted(self.weights, self.parameters, self._held(), unused, self._roles)
            if self._kept
            else []
        )

    def check_unmoved(self, *, thorough: bool = True) -> None:
        if self._watch and (moved := self._watch.moved(thorough=thorough)):
            raise ValueError(
                f"{accounting.named(moved)} moved outside the steps that {self.NAME} filters, so the old "
                f"tasks are not protected there. Attach every optimiser. If the move was meant, call "
                "accept_weights()."
            )

    # Stepping.

    def held_norms(self) -> list[nn.Module]:
        if not (self._kept and self.freeze_statistics):
            return []
        return statistics.norms_to_hold(
            self.weights, self.parameters, self.treatment, self._roles["statistics"]
        )

    def _attachments_changed(self) -> None:
        for norm in self._held_norms:
            statistics.release(norm, self.weights.model.training)
        self._held_norms = self.held_norms() if self._optimizers else []
        for norm in self._held_norms:
            statistics.hold(norm)

    def _detach(self, optimizers: list[Any]) -> None:
        super()._detach(optimizers)
        if not self._optimizers:  # The user trains freely on purpose.
            self._watch = None

    def _forget_filters(self) -> None:
        self._filters: dict[str, Filter | Pull] = {}
        self._made_for: list[tuple[Any, ...]] | None = None
        self._checked: list[Any] = []
        self._before: dict[Tensor, Tensor] = {}
        self._rounding: dict[Tensor, Tensor] = {}

    def current_filters(self) -> dict[str, Filter | Pull]:
        # A head that grows gets new parameters, and a user may freeze, resize or move them at any time.
        built = (p for p in self.weights.model.parameters() if not nn.parameter.is_lazy(p))
        if (
            layout := [(id(p), p.requires_grad, p.size(), p.device, p.dtype) for p in built]
        ) != self._made_for:
            self._forget_filters()
            self.weights.check_unsharded()
            with torch.no_grad(), full_precision(self.weights.device):
                self._filters, self._made_for = self._make_filters(), layout
        return self._filters

    def _held(self) -> list[Tensor]:
        return [parameter for each in self.current_filters().values() for parameter in each.parameters]

    def before_step(self, optimizer: Any) -> None:
        if not self._kept:
            return
        if self._before:  # The host was interrupted within the last step.
            self._watch = None
        held = self._held()
        is_new = optimizer not in self._checked
        if is_new:
            refuse_second_weights(optimizer, self.NAME)
            accounting.refuse_unaccounted(self.unaccounted(), self.NAME)
            accounting.refuse_loose_tensors(self.weights, optimizer, self.NAME)
        self.check_unmoved(thorough=is_new)
        if is_new or self._watch is None:
            self._watch = Watch(self.weights, held)
            self._checked.append(optimizer)
        self._before = {parameter: parameter.detach().clone() for parameter in held}

    @torch.no_grad()
    def after_step(self, optimizer: Any) -> None:
        if not (before := self._before):
            return
        try:
            with full_precision(next(iter(before)).device), self._masters.following(optimizer, before):
                # One filter at a time, so that only one layer's change is ever held.
                for each in self._filters.values():
                    self._filter(each)
            mutation.allow(before)
            if self._watch:
                self._watch.follow()
        except BaseException:
            self.undo_step()
            raise
        self._before = {}

    @torch.no_grad()
    def undo_step(self) -> None:
        for parameter, value in self._before.items():
            parameter.copy_(value)
        mutation.allow(self._before)
        self._before, self._rounding = {}, {}

    def _filter(self, each: Filter | Pull) -> None:
        before = self._before
        assert not isinstance(each, Pull)
        if isinstance(each, DiagonalFilter):
            for parameter, gains in zip(each.parameters, each.gains, strict=True):
                if parameter.requires_grad and parameter.dtype == gains.dtype:
                    torch.lerp(before[parameter], parameter, gains, out=parameter)
                elif parameter.requires_grad:  # An embedding may be half of the model.
                    for rows in row_chunks(parameter.shape):
                        self._move(
                            parameter,
                            (at_least_float32(parameter[rows]) - before[parameter][rows]) * gains[rows],
                            rows,
                        )
            return
        changes = each([at_least_float32(parameter) - before[parameter] for parameter in each.parameters])
        for parameter, change in zip(each.parameters, changes, strict=True):
            if parameter.requires_grad:
                self._move(parameter, change)

    def _move(self, parameter: Tensor, change: Tensor, rows: Any = ...) -> None:
        before = self._before[parameter][rows]
        if parameter.element_size() >= 4:
            torch.add(before, change, out=parameter[rows])
            return
        # Rounding to 16 bits would move the weights in protected directions, so its error is carried on.
        if parameter not in self._rounding:
            self._rounding[parameter] = torch.zeros_like(parameter, dtype=torch.bfloat16)
        wanted = (before + change).add_(self._rounding[parameter][rows])
        self._rounding[parameter][rows] = wanted.sub_(parameter[rows].copy_(wanted))
