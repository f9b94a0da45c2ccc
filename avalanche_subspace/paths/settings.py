"""The settings of a path fit, and the published recipes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from inspect import Parameter, Signature
from typing import Literal, get_args, get_type_hints

from avalanche_subspace.core.checks import check_choice, check_counts, check_range

Family = Literal["fourier", "line", "chain", "bezier", "bezier2", "simplex", "curvature"]
RadiusUnit = Literal["relative", "absolute"]
HeadStart = Literal["auto", "trained", "previous", "kaiming", "xavier", "uniform", "normal"]
LateLoss = Literal["all", "new", "old+new"]
Sampling = Literal["grid", "random"]
Noise = Literal["surface", "inside"]

# The two rates of lr="auto". Without a bound on its steps, the authors' rate diverges on a linear head.
SLOW_LR, FAST_LR, LONGEST_STEP = 0.01, 0.1, 0.05


@dataclass(frozen=True)
class PathSettings:
    """The settings of ``EOPCPlugin``. The defaults are our own recipe.

    In brackets are the values of ``recipe="code"`` and then of ``recipe="paper"``, where they differ. Both
    are for PODNet on CIFAR-100. For other families than the Fourier path, both use the paper's weight decay
    and milestones, no noise, and the single point λ*.

    Attributes:
        family: the kind of path. A ``"chain"`` is two straight pieces that meet at λ*. ``"bezier"`` has one
            bend and ``"bezier2"`` two. A ``"simplex"`` holds the chains through any point between two bends.
            Each bend is a whole set of weights, starts on the line, and moves by SGD with momentum 0.9.
            The ``"line"`` and the ``"curvature"`` path need no fit.
        switch_point: λ*, where the loss changes from the old classes to all, and the path stops (0.75).
        head_start: the R rows of d columns that only new classes use, at the start of the path (kaiming).
            They are as ``"trained"``, as they were before (``"previous"``), or drawn with a zero bias from
            N(0, 1/R) for ``"kaiming"``, N(0, 2/(R + d)) for ``"xavier"``, U(−s, s) or N(0, s²).
        head_scale: that s.
        frequencies: the number of Fourier terms.
        epochs: the passes over the memory (20). With 0, the path is the straight line. ``"auto"`` takes
            what the budget leaves, up to 20. The other families that are fitted take 3 by default.
        budget: the most that the ``"auto"`` choices may cost together, as a share of the experience's
            training (no limit). It does not cover epochs that you give, or figures.
        lr: the step size (0.1). ``"auto"`` is 0.01, which the other families take by default. With the
            default's random head it is 0.1, but no step is longer than 0.05.
        lr_milestones: the epochs at which it is divided by ten (none; 10 and 15).
        weight_decay: that of the coefficients (0; 5e-4).
        gradient_clamp: the bound on each weight's gradient (5; none).
        points: the values of λ in one step (10).
        sampling: whether they are uniform on [0, 1], or a grid from 0.1 to 0.95 (grid; random).
        late_loss: the samples that count from λ* on (all; new). ``"old+new"`` adds the two means.
        feature_weight: the weight of the distillation of the features (1; 0).
        area_weight: the simplex's reward for the area between its bends and each end (0.1). The reward has
            no bound, so the published weight can cost accuracy.
        radius: the norm of the noise across the path during the fit (6, for half a million weights).
        noise: whether it has that norm exactly, or uniformly up to it (surface; inside).
        ensemble_points: the number of points that are averaged.
        ensemble_width: their interval of λ, which is narrowed if it would pass an end.
        ensemble_sampling: how they are placed in it (grid; random).
        ensemble_radius: the largest norm of each one's noise (6).
        radius_unit: with ``"relative"``, both radii are shares of the weights' norm, and suit any model.
    """

    family: Family = "fourier"
    switch_point: float | Literal["auto"] = "auto"
    head_start: HeadStart = "auto"
    head_scale: float = 1.0
    frequencies: int = 4
    epochs: int | Literal["auto"] = "auto"
    budget: float = 1 / 3
    lr: float | Literal["auto"] = "auto"
    lr_milestones: Sequence[int] = ()
    weight_decay: float = 0.0
    gradient_clamp: float = 5.0
    points: int = 2
    sampling: Sampling = "random"
    late_loss: LateLoss = "all"
    feature_weight: float = 1.0
    area_weight: float = 0.001
    radius: float = 0.0
    noise: Noise = "surface"
    ensemble_points: int = 10
    ensemble_width: float = 0.1
    ensemble_sampling: Sampling = "grid"
    ensemble_radius: float = 0.0
    radius_unit: RadiusUnit = "absolute"

    def __post_init__(self) -> None:
        def named(*names: str) -> dict[str, object]:
            return {name: getattr(self, name) for name in names}

        check_range(0, 1, ensemble_width=self.ensemble_width)
        if self.switch_point != "auto":
            check_range(0, 1, switch_point=self.switch_point)
        if self.family in ("chain", "simplex") and self.switch_point in (0, 1):
            raise ValueError(f"switch_point is the corner of a {self.family}, and cannot be at an end")
        check_range(0, **named("head_scale", "weight_decay", "gradient_clamp", "feature_weight"))
        check_range(0, **named("area_weight", "radius", "ensemble_radius"))
        check_counts(**named("frequencies", "points", "ensemble_points"))
        if self.lr != "auto":
            check_range(0, lr=self.lr)
        if self.epochs != "auto":
            check_counts(0, epochs=self.epochs)
        check_range(0, budget=self.budget)
        if not self.budget:
            raise ValueError("budget must be above 0")
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), get_args(choices))

    def unused(self) -> dict[str, tuple[str, ...]]:
        """The settings that have no effect, by the setting that is the reason."""
        by_family: tuple[str, ...] = ("frequencies",) * (self.family != "fourier") + ("area_weight",) * (
            self.family != "simplex"
        )
        return {
            f"family={self.family!r}": by_family + _OF_THE_FIT * (not self.is_fitted),
            f"head_start={self.head_start!r}": ("head_scale",)
            * (self.head_start not in ("uniform", "normal")),
            "radius=0": ("noise",) * (self.radius == 0),
        }

    @property
    def is_fitted(self) -> bool:
        return self.family not in ("line", "curvature")

    def stays_on_line(self, epochs: int) -> bool:
        """Whether the average around any stop is that point of the straight line."""
        is_exact = self.ensemble_radius == 0 and self.ensemble_sampling == "grid"
        return is_exact and not epochs and self.family != "curvature"

    @property
    def epoch_count(self) -> int:
        """``epochs``, once they have been chosen."""
        assert self.epochs != "auto"
        return self.epochs

    @property
    def switch(self) -> float:
        """``switch_point``, once it has been chosen."""
        assert self.switch_point != "auto"
        return self.switch_point


_OF_THE_FIT = (
    *("epochs", "lr", "lr_milestones", "weight_decay", "gradient_clamp", "points", "sampling"),
    *("late_loss", "feature_weight", "radius"),
)
_CHOICES = {
    "family": Family,
    "radius_unit": RadiusUnit,
    "head_start": HeadStart,
    "late_loss": LateLoss,
    "sampling": Sampling,
    "ensemble_sampling": Sampling,
    "noise": Noise,
}

# Wen et al.'s settings for PODNet on CIFAR-100, as their code runs them and as their text gives them.
_CODE = PathSettings(
    switch_point=0.75,
    head_start="kaiming",
    epochs=20,
    budget=math.inf,
    lr=0.1,
    points=10,
    sampling="grid",
    area_weight=0.1,
    radius=6.0,
    ensemble_radius=6.0,
)
_PAPER = replace(
    _CODE,
    lr_milestones=(10, 15),
    weight_decay=5e-4,
    gradient_clamp=math.inf,
    sampling="random",
    late_loss="new",
    feature_weight=0.0,
    noise="inside",
    ensemble_sampling="random",
)
RECIPES = {"default": PathSettings(), "code": _CODE, "paper": _PAPER}


def recipe_for(name: str, family: Family) -> PathSettings:
    """The published recipes fit the other families with decay and a schedule, and keep one exact point."""
    if family == "fourier":
        return RECIPES[name]
    if name == "default":
        # Whoever names a family wants to see it, and not the line that a short budget would leave.
        return replace(RECIPES[name], epochs=3, lr=SLOW_LR)
    return replace(
        RECIPES[name],
        lr_milestones=(10, 15),
        weight_decay=5e-4,
        radius=0,
        ensemble_radius=0,
        ensemble_width=0,
    )


def with_settings(signature: Signature) -> Signature:
    """``signature`` with an argument for each setting in place of its last. None leaves it to the recipe."""
    settings = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=hint | None)
        for name, hint in get_type_hints(PathSettings).items()
    ]
    return signature.replace(parameters=[*list(signature.parameters.values())[:-1], *settings])
