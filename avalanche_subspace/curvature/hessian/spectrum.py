"""Solving for the top eigenpairs of the Hessian on a fixed set of samples."""

from torch import Tensor

from avalanche_subspace.core.precision import full_precision
from avalanche_subspace.curvature.hessian import krylov, sampling
from avalanche_subspace.curvature.hessian.solvers import warn_if_unconverged
from avalanche_subspace.curvature.hessian.subspace import Subspace


def top_pairs(
    sampler: sampling.ObjectiveSampler,
    count: int,
    tolerance: float,
    hint: Tensor | None = None,
    effort: int = 0,
) -> Subspace:
    """Compute the top ``count`` eigenpairs of the Hessian on the sampler's fixed samples.

    ``hint`` holds rough eigenvectors to start from. If ``effort`` is given, the solve gets only as many
    Hessian-vector products as one for that many eigenpairs would.
    """
    hessian = sampler.fixed()
    with full_precision(hessian.device):
        pairs = krylov.solve(
            hessian,
            min(count, hessian.size),
            tolerance=tolerance,
            max_products=krylov.default_max_products(effort or count),
            generator=sampler.generator,
            hint=hint,
        ).subspace
    warn_if_unconverged(pairs, tolerance)
    return sampler.named(pairs)
