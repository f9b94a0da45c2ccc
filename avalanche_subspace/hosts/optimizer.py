"""Running a method around each ``optimizer.step()``."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache, wraps
from types import MethodType
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from avalanche_subspace.core.weights import Patterns, Weights, as_patterns
from avalanche_subspace.methods.accounting import named
from avalanche_subspace.methods.optimizers import refuse_second_weights, tensors_of, with_inner


class Handle:
    """What ``attach`` returns. It is also a context manager, which removes itself at the end."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo

    def remove(self) -> None:
        """Let the optimiser step freely again."""
        self._undo.close()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class StepMethod:
    """A host calls ``before_step`` and ``after_step`` around each update. ``attach`` is the plain host."""

    def __init__(self, model: Any, parameters: Patterns) -> None:
        self.weights = Weights.of(model)
        self.weights.check_unsharded()
        self.parameters = as_patterns(parameters)
        self._optimizers: list[Any] = []
        self._in_step = False

    def attach(self, optimizer: Any) -> Handle:
        """Act on each later ``optimizer.step()``, until the handle's ``remove()``.

        Wrappers such as Lookahead and Accelerate's are welcome, and each update is treated once.
        """
        self.weights.check_unsharded()
        if not callable(getattr(optimizer, "step", None)) or not hasattr(optimizer, "param_groups"):
            raise TypeError(f"attach() takes an optimiser, not a {type(optimizer).__name__}")
        self._check_holds_weights(optimizer)
        refuse_second_weights(optimizer, type(self).__name__)
        _listen_to_every_optimizer()
        undo, optimizers = ExitStack(), list(with_inner(optimizer))
        self._optimizers += optimizers
        _attached.add(self)
        undo.callback(self._detach, optimizers)
        # torch's step hooks would miss what a wrapper does to the weights after its inner step.
        for each in optimizers:
            undo.callback(self._surround_step(each))
        self._attachments_changed()
        return Handle(undo)

    def before_step(self, optimizer: Any) -> None:
        raise NotImplementedError

    def after_step(self, optimizer: Any) -> None:
        raise NotImplementedError

    def undo_step(self) -> None:
        """Put the weights back to where ``before_step`` found them."""
        raise NotImplementedError

    def before_any_step(self, optimizer: Any) -> None:
        if self._optimizers and not self._in_step and optimizer not in self._optimizers:
            held = set(map(id, self._held()))
            stepped = {id(p) for p in tensors_of(optimizer) if id(p) in held and p.grad is not None}
            if names := stepped and [
                name for name, p in self.weights.parameters().items() if id(p) in stepped
            ]:
                raise ValueError(
                    f"This {type(optimizer).__name__} is not attached, and would move {named(names)} past "
                    f"{type(self).__name__}. Attach every optimiser, or remove the handles to train freely."
                )

    def _held(self) -> Iterable[Tensor]:
        raise NotImplementedError

    def _attachments_changed(self) -> None:
        pass

    def _detach(self, optimizers: list[Any]) -> None:
        for each in optimizers:
            self._optimizers.remove(each)
        self._attachments_changed()

    def _check_holds_weights(self, optimizer: Any) -> None:
        held = set(map(id, tensors_of(optimizer)))
        if held.isdisjoint(map(id, self.weights.chosen(self.parameters).values())):
            raise ValueError(
                f"This {type(optimizer).__name__} holds none of the weights that {type(self).__name__} "
                "covers, so its steps would go unchecked. It may belong to another copy of the model, or "
                "hold shards or master copies, as under FSDP and DeepSpeed."
            )

    def _surround_step(self, optimizer: Any) -> Callable[[], None]:
        """Returns the function that undoes this."""
        inner, had_own, active = optimizer.step, "step" in vars(optimizer), True

        @wraps(getattr(inner, "__func__", inner))
        def step(_: Any, *arguments: Any, **keywords: Any) -> Any:
            # GradScaler leaves it to a fused optimiser to skip the step.
            if not active or self._in_step or getattr(optimizer, "found_inf", None):
                return inner(*arguments, **keywords)
            self.before_step(optimizer)
            self._in_step = True
            try:
                result = inner(*arguments, **keywords)
                self.after_step(optimizer)
            except BaseException:
                self.undo_step()
                raise
            finally:
                self._in_step = False
            return result

        def undo() -> None:
            nonlocal active
            active = False  # A scheduler that was made later keeps calling our function.
            if vars(optimizer).get("step") is surrounded:
                del optimizer.step
                vars(optimizer).update({"step": inner} if had_own else {})

        # A method, because schedulers read step.__func__.
        optimizer.step = surrounded = MethodType(step, optimizer)
        return undo


_attached: weakref.WeakSet[StepMethod] = weakref.WeakSet()


@cache
def _listen_to_every_optimizer() -> None:
    def before_any_step(optimizer: Any, *_: Any) -> None:
        for method in list(_attached):
            method.before_any_step(optimizer)

    register_optimizer_step_pre_hook(before_any_step)
