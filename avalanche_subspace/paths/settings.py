"""The settings of a path fit, and the published recipes."""

import math
from dataclasses import dataclass, replace
from typing import Literal, get_args

from avalanche_subspace._checks import check_choice, check_counts, check_range

HeadStart = Literal["trained", "previous", "kaiming", "xavier", "uniform", "normal"]
LateLoss = Literal["all", "new", "old+new"]
Sampling = Literal["grid", "random"]
Noise = Literal["surface", "inside"]


@dataclass(frozen=True)
class PathSettings:
    """The defaults are our own recipe. docs/eopc.md explains each setting."""

    switch_point: float = 0.75
    head_start: HeadStart = "trained"
    head_scale: float = 1.0
    frequencies: int = 4
    epochs: int = 10
    lr: float = 0.01
    lr_milestones: tuple[int, ...] = ()
    weight_decay: float = 0.0
    gradient_clamp: float = 5.0
    points: int = 2
    sampling: Sampling = "random"
    late_loss: LateLoss = "all"
    feature_weight: float = 1.0
    radius: float = 0.0
    noise: Noise = "surface"
    ensemble_points: int = 10
    ensemble_width: float = 0.1
    ensemble_sampling: Sampling = "grid"
    ensemble_radius: float = 0.0

    def __post_init__(self) -> None:
        def named(*names: str) -> dict[str, object]:
            return {name: getattr(self, name) for name in names}

        check_range(0, 1, **named("switch_point", "ensemble_width"))
        check_range(0, **named("head_scale", "lr", "weight_decay", "gradient_clamp", "feature_weight"))
        check_range(0, **named("radius", "ensemble_radius"))
        check_counts(**named("frequencies", "points", "ensemble_points"))
        check_counts(0, epochs=self.epochs)
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), get_args(choices))


_CHOICES = {
    "head_start": HeadStart,
    "late_loss": LateLoss,
    "sampling": Sampling,
    "ensemble_sampling": Sampling,
    "noise": Noise,
}

# Wen et al.'s settings for PODNet on CIFAR-100, as their code runs them and as their text gives them.
_CODE = PathSettings(
    head_start="kaiming", epochs=20, lr=0.1, points=10, sampling="grid", radius=6.0, ensemble_radius=6.0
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
