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

# lr="auto" uses this rate when the choices were made on the straight line, to keep the path near that line.
SLOW_LR = 0.01
# With a random head it uses the rate of Wen et al.
FAST_LR = 0.1
# Without this bound on the norm of a step, their rate diverges on a linear head.
MAX_STEP_NORM = 0.05
# Whoever names another family wants it fitted, and not the straight line that a short budget would leave.
OTHER_FAMILY_EPOCHS = 3


@dataclass(frozen=True)
class PathSettings:
    """The settings of ``EOPCPlugin``. The defaults are our own recipe.

    The values in brackets are those of ``recipe="code"`` and then of ``recipe="paper"``, where they differ.
    Both are for PODNet on CIFAR-100. For other families than the Fourier path, both use the paper's weight
    decay and milestones, no noise, and the single point λ*.

    Attributes:
        family: the kind of path. A ``"chain"`` is two straight pieces that meet at λ*. ``"bezier"`` has one
            bend (a control point) and ``"bezier2"`` has two. A ``"simplex"`` is the set of chains through any
            point between two bends. Each bend is a full copy of the weights, starts on the straight line, and
            is trained by SGD with momentum 0.9. The ``"line"`` and the ``"curvature"`` path need no fit.
        switch_point: λ*, the position where the loss changes from the old classes to all, and where the final
            weights are taken (0.75).
        head_start: how the head's R × d weights that only new classes use are initialised at the start of the
            path (kaiming). They have their values after training (``"trained"``) or before it
            (``"previous"``). Or they are drawn, with a zero bias, from N(0, 1/R) for ``"kaiming"``,
            N(0, 2/(R + d)) for ``"xavier"``, U(−s, s) for ``"uniform"`` or N(0, s²) for ``"normal"``.
        head_scale: the scale s of ``"uniform"`` and ``"normal"``.
        frequencies: the number of Fourier terms.
        epochs: the passes over the memory (20). With 0, the path is the straight line. ``"auto"`` takes as
            many as the budget leaves, up to 20. The other families that are fitted take 3 by default.
        budget: the most that the ``"auto"`` choices may cost together, as a share of the experience's
            training (no limit). It does not cover epochs that you give, or figures.
        lr: the learning rate (0.1). ``"auto"`` is 0.01, which the other families take by default. When the
            plugin chooses a random head it is 0.1, with the norm of each step limited to 0.05.
        lr_milestones: the epochs at which the learning rate is divided by ten (none; 10 and 15).
        weight_decay: the weight decay on the path's coefficients (0; 5e-4).
        gradient_clamp: the bound on each weight's gradient (5; none).
        points: the number of values of λ in one step (10).
        sampling: whether those values are drawn from U(0, 1), or are a grid from 0.1 to 0.95 (grid; random).
        late_loss: the samples that the cross-entropy covers from λ* on (all; new). ``"old+new"`` adds the
            mean over the old samples to the mean over the new ones.
        feature_weight: the weight of the feature distillation in the loss (1; 0).
        area_weight: the simplex's reward for the area between its bends and each endpoint (0.1). The reward
            has no bound, so the published weight can cost accuracy.
        radius: the norm of the noise, orthogonal to the path, that is added to the weights during the fit
            (6, for half a million weights).
        noise: whether the noise has exactly that norm, or one drawn uniformly up to it (surface; inside).
        ensemble_points: the number of points around λ* that are averaged into the final weights.
        ensemble_width: the width of their interval of λ, which is narrowed if it would pass an endpoint.
        ensemble_sampling: how they are placed in that interval (grid; random).
        ensemble_radius: the largest norm of the noise that is added to each of them (6).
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
        check_range(0, 1, ensemble_width=self.ensemble_width)
        if self.switch_point != "auto":
            check_range(0, 1, switch_point=self.switch_point)
        if self.family in ("chain", "simplex") and self.switch_point in (0, 1):
            raise ValueError(f"switch_point is the corner of a {self.family}, and cannot be 0 or 1")
        check_range(
            0,
            head_scale=self.head_scale,
            weight_decay=self.weight_decay,
            gradient_clamp=self.gradient_clamp,
            feature_weight=self.feature_weight,
            area_weight=self.area_weight,
            radius=self.radius,
            ensemble_radius=self.ensemble_radius,
        )
        check_counts(frequencies=self.frequencies, points=self.points, ensemble_points=self.ensemble_points)
        if self.lr != "auto":
            check_range(0, lr=self.lr)
        if self.epochs != "auto":
            check_counts(0, epochs=self.epochs)
        check_range(0, budget=self.budget)
        if not self.budget:
            raise ValueError("budget must be above 0")
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), get_args(choices))

    def unused(self) -> dict[str, list[str]]:
        """The names of the settings that have no effect, keyed by the choice that disables them."""
        by_family = []
        if self.family != "fourier":
            by_family.append("frequencies")
        if self.family != "simplex":
            by_family.append("area_weight")
        if not self.is_fitted:
            by_family.extend(_FIT_SETTINGS)
        unused = {f"family={self.family!r}": by_family}
        if self.head_start not in ("uniform", "normal"):
            unused[f"head_start={self.head_start!r}"] = ["head_scale"]
        if self.radius == 0:
            unused["radius=0"] = ["noise"]
        return unused

    @property
    def is_fitted(self) -> bool:
        """Whether the family has coefficients to learn."""
        return self.family not in ("line", "curvature")

    def stays_on_line(self, epochs: int) -> bool:
        """Whether, after this many epochs, the average around any λ* equals the straight line's point."""
        is_deterministic = self.ensemble_radius == 0 and self.ensemble_sampling == "grid"
        return is_deterministic and not epochs and self.family != "curvature"

    @property
    def epoch_count(self) -> int:
        """The value of ``epochs``, once ``"auto"`` has been resolved."""
        assert self.epochs != "auto"
        return self.epochs

    @property
    def switch(self) -> float:
        """The value of ``switch_point``, once ``"auto"`` has been resolved."""
        assert self.switch_point != "auto"
        return self.switch_point


_FIT_SETTINGS = (
    "epochs",
    "lr",
    "lr_milestones",
    "weight_decay",
    "gradient_clamp",
    "points",
    "sampling",
    "late_loss",
    "feature_weight",
    "radius",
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
    """The settings of the recipe ``name`` for this family of paths.

    The published recipes fit families other than Fourier with weight decay and a learning-rate schedule, and
    keep the single point at λ* without noise.
    """
    if family == "fourier":
        return RECIPES[name]
    if name == "default":
        return replace(RECIPES[name], epochs=OTHER_FAMILY_EPOCHS, lr=SLOW_LR)
    return replace(
        RECIPES[name],
        lr_milestones=(10, 15),
        weight_decay=5e-4,
        radius=0,
        ensemble_radius=0,
        ensemble_width=0,
    )


def with_settings(signature: Signature) -> Signature:
    """Replace the final ``**settings`` of a signature with one keyword argument for each setting.

    Each defaults to None, which stands for the recipe's value.
    """
    settings = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=hint | None)
        for name, hint in get_type_hints(PathSettings).items()
    ]
    *named, _ = signature.parameters.values()
    return signature.replace(parameters=[*named, *settings])
