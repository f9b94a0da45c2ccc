"""Keep later experiences out of the directions in which earlier ones are sharp."""

from typing import Literal

from avalanche_subspace.curvature.lowrank import RANK
from avalanche_subspace.curvature.weights import Patterns
from avalanche_subspace.plugins.filtering import FilteringPlugin
from avalanche_subspace.steps.protection import Protection, check_settings


class SubspaceProtectionPlugin(FilteringPlugin):
    """Keep the curvature of past experiences, and take it out of each weight change.

    This is ``Protection`` for an Avalanche strategy: it remembers each experience when that ends.

    Args:
        strength: more keeps old experiences better, and learns new ones more slowly.
        projection: ``"soft"`` divides a change along an eigenvalue λ by 1 + strength · λ. ``"hard"``
            removes the directions with strength · λ > 1, and passes the rest whole.
        curvature: ``"kronecker"`` factors for each layer, or the ``"hessian"``'s top k eigenpairs.
        k: the number of those, for all past experiences together.
        samples: the number of an experience's samples that its curvature rests on.
        parameters: names or patterns of the parameters to protect. By default, all but the task heads.
        freeze_statistics: whether BatchNorm keeps, and trains with, the first experience's statistics.
        fast_kernels: for the Hessian, whether to use our quicker second derivatives of common layers.
        rank: the number of eigenpairs that are kept of a wide factor. None keeps every factor whole.

    Attributes:
        treatment: for each parameter, ``"kronecker"``, ``"diagonal"``, ``"hessian"`` or ``"free"``.
            It is filled at the end of each experience.

    Examples:
        >>> plugin = SubspaceProtectionPlugin()
        >>> strategy = Naive(model=model, optimizer=optimizer, plugins=[plugin], **options)
        >>> metrics = strategy.train(benchmark.train_stream)
        >>> metrics["Protection/free_share"] < 1
        True
    """

    _SETTINGS = (
        "strength",
        "projection",
        "curvature",
        "k",
        "samples",
        "parameters",
        "freeze_statistics",
        "fast_kernels",
        "rank",
    )
    _METHOD = Protection

    def __init__(
        self,
        *,
        strength: float = 5.0,
        projection: Literal["soft", "hard"] = "soft",
        curvature: Literal["kronecker", "hessian"] = "kronecker",
        k: int = 50,
        samples: int = 2000,
        parameters: Patterns = None,
        freeze_statistics: bool = True,
        fast_kernels: bool = True,
        rank: int | None = RANK,
    ) -> None:
        super().__init__(samples, parameters, freeze_statistics)
        check_settings(strength, projection, curvature, k, rank)
        self.strength = strength
        self.projection = projection
        self.curvature = curvature
        self.k = k
        self.fast_kernels = fast_kernels
        self.rank = rank
