"""Joining consecutive tasks that train on much the same thing into one, which is called a window.

The Laplace approximation assumes that an earlier task was trained to a minimum, and one piece of a longer
training was not. If each piece counted as a task, the merge would keep 1 / (T + 1) of a piece's progress
after T of them, and learning would stop.

A window is *closed* while its curvature is among that of the earlier tasks, so that it is protected. It is
*open* while later tasks are allowed to go on with it. Its curvature then waits here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from avalanche_subspace.core.state import StateDict
from avalanche_subspace.curvature.task_sum import TaskSum

# After about this many steps, a window counts as trained to a minimum.
FULL_STEPS = 120
# A task continues a window of k steps if it has lost less than the share _TOLERANCE_STEPS / k of the window's
# progress. So the longer a window has trained, the smaller a shift ends it.
_TOLERANCE_STEPS = 10
# The losses on two samples of one distribution may differ by about this share.
_LOSS_NOISE = 0.05


@dataclass(frozen=True)
class Window:
    """One task, or several that have been joined. The attributes' names belong to the stored format.

    Attributes:
        first_loss: the loss of its first task, before that was trained.
        last_loss: the loss of its latest task, at the weights which that left.
        steps: the optimiser's steps in all its tasks.
        samples: the samples of all its tasks.
        parameters: the names of the parameters that it trains.
        earlier_windows: the number of windows before it.
        earlier_steps: their steps.
        curvature: the mean of its tasks' curvatures, while it is open.
        state_before: the method's state without this window, while it is closed and may open again.
    """

    first_loss: float
    last_loss: float
    steps: int
    samples: int
    parameters: list[str]
    earlier_windows: int = 0
    earlier_steps: int = 0
    curvature: TaskSum | None = None
    state_before: StateDict | None = None

    @property
    def is_open(self) -> bool:
        return self.curvature is not None

    @property
    def may_go_on(self) -> bool:
        return self.is_open or self.state_before is not None

    @property
    def is_short(self) -> bool:
        return self.steps < FULL_STEPS

    @property
    def total_steps(self) -> int:
        return self.earlier_steps + self.steps

    @property
    def mean_fullness(self) -> float:
        """The mean steps of the windows so far, as a share of those that reach a minimum, and at most 1."""
        return min(self.total_steps / (self.earlier_windows + 1) / FULL_STEPS, 1)

    def after(self, previous: "Window | None") -> "Window":
        """This window as the successor of the ``previous`` one."""
        if previous is None:
            return self
        return replace(self, earlier_windows=previous.earlier_windows + 1, earlier_steps=previous.total_steps)

    def is_continued_by(self, loss_before: float, parameters: Sequence[str]) -> bool:
        """Whether a task belongs to the window, given its loss before training and what it trains."""
        # A first loss far above chance, as an overconfident model has, must not hide the next shift.
        progress = min(max(self.first_loss - self.last_loss, 0), 2 * abs(self.last_loss))
        tolerance = min(_TOLERANCE_STEPS / max(self.steps, 1), 1) * progress + _LOSS_NOISE * abs(
            self.last_loss
        )
        return list(parameters) == self.parameters and loss_before - self.last_loss <= tolerance

    def joined(self, later: "Window", curvature: TaskSum, horizon: int) -> "Window":
        """With a ``later`` task and its ``curvature``. The mean is over about ``horizon`` recent samples."""
        samples = self.samples + later.samples
        share = later.samples / min(samples, horizon)
        if self.curvature is not None and self.curvature.tasks and share < 1:
            curvature = replace(self.curvature * (1 - share) + curvature * share, tasks=1)
        steps = self.steps + later.steps
        return replace(self, last_loss=later.last_loss, steps=steps, samples=samples, curvature=curvature)

    def state_dict(self) -> StateDict:
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return state | {"curvature": self.curvature and self.curvature.state_dict()}

    @staticmethod
    def from_state_dict(state: StateDict) -> "Window":
        curvature = state["curvature"] and TaskSum.from_state_dict(state["curvature"])
        return replace(Window(**state), curvature=curvature)
