"""Running a method around each ``optimizer.step()``."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import wraps
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from avalanche_subspace._weights import Patterns, Weights, as_patterns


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
        self.weights.check_whole()
        self.parameters = as_patterns(parameters)
        self._attachments = 0
        self._in_step = False

    def attach(self, optimizer: Any) -> Handle:
        """Act on each later ``optimizer.step()``, until the handle's ``remove()``.

        Wrappers such as Lookahead and Accelerate's are welcome, and each update is treated once.
        """
        self.weights.check_whole()
        if not callable(getattr(optimizer, "step", None)) or not hasattr(optimizer, "param_groups"):
            raise TypeError(f"attach() takes an optimiser, not a {type(optimizer).__name__}")
        self._check_holds_weights(optimizer)
        undo = ExitStack()
        self._attachments += 1
        undo.callback(self._detach)
        # torch's step hooks would miss what a wrapper does to the weights after its inner step.
        for each in _with_inner_optimizers(optimizer):
            undo.callback(self._surround_step(each))
        self._attachments_changed()
        return Handle(undo)

    def before_step(self) -> None:
        raise NotImplementedError

    def after_step(self) -> None:
        raise NotImplementedError

    def _attachments_changed(self) -> None:
        pass

    def _detach(self) -> None:
        self._attachments -= 1
        self._attachments_changed()

    def _check_holds_weights(self, optimizer: Any) -> None:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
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
            self.before_step()
            self._in_step = True
            try:
                return inner(*arguments, **keywords)
            finally:
                self._in_step = False
                self.after_step()

        def undo() -> None:
            nonlocal active
            active = False  # A scheduler that was made later keeps calling our function.
            if vars(optimizer).get("step") is surrounded:
                del optimizer.step
                vars(optimizer).update({"step": inner} if had_own else {})

        # A method, because schedulers read step.__func__.
        optimizer.step = surrounded = MethodType(step, optimizer)
        return undo


def _with_inner_optimizers(optimizer: Any) -> Iterator[Any]:
    """A wrapper such as SAM may step these without its own ``step``."""
    yield optimizer
    for value in list(vars(optimizer).values()):
        if isinstance(value, Optimizer) and value is not optimizer:
            yield from _with_inner_optimizers(value)
