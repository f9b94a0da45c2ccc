"""The interface of eigensolvers, and a Lanczos solver that runs to convergence at every call."""

import warnings
from typing import Protocol, runtime_checkable

import torch
from hessian_eigenthings import lanczos

from avalanche_subspace.core.checks import check_counts, check_range
from avalanche_subspace.core.state import PlainState
from avalanche_subspace.curvature.hessian import krylov
from avalanche_subspace.curvature.hessian.operator import HessianSampler
from avalanche_subspace.curvature.hessian.subspace import Subspace


class ConvergenceWarning(UserWarning):
    """An eigensolve stopped above its tolerance."""


@runtime_checkable
class Solver(Protocol):
    """The interface of an eigensolver that supplies the Hessian's top eigenpairs during training."""

    def solve(self, sampler: HessianSampler, k: int) -> Subspace:
        """Return the k algebraically largest eigenpairs at the current weights.

        It is called once in each training step. Each experience brings a new ``sampler`` object, whose
        ``draw(count)`` and ``fixed()`` return operators for the hessian-eigenthings library.
        """


def warn_if_unconverged(subspace: Subspace, tolerance: float) -> None:
    if subspace.residual is not None and subspace.residual > tolerance:
        # The message leaves out the residual, so that Python shows it once and not at every step.
        warnings.warn(
            f"A Hessian eigensolve did not converge to a relative residual of {tolerance}. "
            "Raise max_products or tolerance; basis.residual has the figure reached.",
            ConvergenceWarning,
            stacklevel=3,
        )


def _lanczos_steps(k: int) -> int:
    return 4 * k + 10


class Lanczos(PlainState):
    """An eigensolver that starts afresh at every call, and converges on the sampler's fixed samples.

    The Lanczos solver of hessian-eigenthings runs first. Its residuals are then checked with real
    Hessian-vector products, and its vectors are refined until they pass.

    Args:
        tolerance: the largest ‖Hv − λv‖ / |λ| to accept.
        max_products: the Hessian-vector products to spend before giving up with a ``ConvergenceWarning``;
            by default 100 + 40 k.
    """

    def __init__(self, *, tolerance: float = 1e-3, max_products: int | None = None) -> None:
        check_range(0, 1, tolerance=tolerance)
        if max_products is not None:
            check_counts(max_products=max_products)
        self.tolerance = tolerance
        self.max_products = max_products

    def solve(self, sampler: HessianSampler, k: int) -> Subspace:
        hessian = sampler.fixed()
        budget = self.max_products or krylov.default_max_products(k)
        steps = max(k, min(_lanczos_steps(k), budget - k, hessian.size))
        try:
            # The library's defaults rank by magnitude, and stop reorthogonalising beyond 50 steps.
            first = lanczos(hessian, k=k, max_iter=steps, which="LA", reorthogonalize=True, seed=0)
        except torch.linalg.LinAlgError as error:
            raise FloatingPointError("the Hessian is not finite") from error
        subspace = krylov.solve(
            hessian,
            k,
            tolerance=self.tolerance,
            max_products=budget - first.iterations,
            generator=sampler.generator,
            start=first.eigenvectors,
        ).subspace
        warn_if_unconverged(subspace, self.tolerance)
        return subspace

    def vectors_held(self, k: int) -> int:
        """The largest number of parameter-sized vectors in memory at once."""
        return max(_lanczos_steps(k) + 2 * k, krylov.vectors_held(k) + k)
