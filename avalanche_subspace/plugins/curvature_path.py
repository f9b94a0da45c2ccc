"""End each experience on the curvature path from the previous model to the new one."""

from avalanche_subspace.hosts.avalanche.support import Need
from avalanche_subspace.methods.merge.sequential import SequentialMerge
from avalanche_subspace.plugins.method import MethodPlugin


class CurvaturePathPlugin(MethodPlugin[SequentialMerge]):
    """After each experience, move the weights part of the way back along the ``CurvaturePath``.

    They go back furthest in the directions where the earlier experiences' loss is steepest. Training is
    untouched, and no samples are stored. Task heads and new rows of a head stay as they were trained.
    BatchNorm's statistics are measured again, on the new experience.

    It logs ``CurvaturePath/position``, and as ``CurvaturePath/kept_share`` the length of the change that is
    left, as a share of the trained one. Its settings are listed below.

    Examples:
        >>> strategy = Naive(model=model, optimizer=optimizer, plugins=[CurvaturePathPlugin()], **options)
        >>> metrics = strategy.train(benchmark.train_stream[:2])
        >>> metrics["CurvaturePath/position"]
        0.5
    """

    METHOD = SequentialMerge
    MERGES = True
    NEEDS = (Need.SEVERAL_EXPERIENCES, Need.ONE_MODEL, Need.MOVABLE_WEIGHTS)
