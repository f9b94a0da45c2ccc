"""The settings of a path fit, and the published recipes."""

import math
from dataclasses import dataclass, replace
from typing import Literal, get_args

from avalanche_subspace._checks import check_choice, check_counts, check_range

Family = Literal["fourier", "line", "chain", "bezier", "bezier2", "simplex", "curvature"]
RadiusUnit = Literal["relative", "absolute"]
HeadStart = Literal["auto", "trained", "previous", "kaiming", "xavier", "uniform", "normal"]
LateLoss = Literal["all", "new", "old+new"]
Sampling = Literal["grid", "random"]
Noise = Literal["surface", "inside"]


@dataclass(frozen=True)
class PathSettings:
    """The defaults are our own recipe. docs/eopc.md explains each setting."""

    family: Family = "fourier"
    switch_point: float | Literal["auto"] = "auto"
    head_start: HeadStart = "auto"
    head_scale: float = 1.0
    frequencies: int = 4
    epochs: int = 3
    lr: float = 0.01
    lr_milestones: tuple[int, ...] = ()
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
        check_range(0, **named("head_scale", "lr", "weight_decay", "gradient_clamp", "feature_weight"))
        check_range(0, **named("area_weight", "radius", "ensemble_radius"))
        check_counts(**named("frequencies", "points", "ensemble_points"))
        check_counts(0, epochs=self.epochs)
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), get_args(choices))

    @property
    def switch(self) -> float:
        """``switch_point``, once it has been chosen."""
        assert self.switch_point != "auto"
        return self.switch_point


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
    if name == "default" or family == "fourier":
        return RECIPES[name]
    return replace(
        RECIPES[name],
        lr_milestones=(10, 15),
        weight_decay=5e-4,
        radius=0,
        ensemble_radius=0,
        ensemble_width=0,
    )
