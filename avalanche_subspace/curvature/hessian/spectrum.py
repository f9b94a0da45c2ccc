"""The top of the Hessian's spectrum, and how its subspace turns."""

import hessian_eigenthings
from matplotlib.figure import Figure
from torch import Tensor, nn

from avalanche_subspace.core.checks import check_counts, check_range
from avalanche_subspace.core.data.loaders import Criterion, Data, Forward, as_objective
from avalanche_subspace.core.isolation import derived_seed, private_randomness
from avalanche_subspace.core.precision import full_precision
from avalanche_subspace.core.weights import Patterns, Weights, as_patterns
from avalanche_subspace.curvature.hessian import krylov, sampling
from avalanche_subspace.curvature.hessian.operator import Hessian
from avalanche_subspace.curvature.hessian.solvers import warn_if_unconverged
from avalanche_subspace.curvature.hessian.subspace import Subspace


def hessian_spectrum(
    model: nn.Module,
    batches: Data,
    *,
    k: int = 10,
    samples: int = 2000,
    parameters: Patterns = None,
    tolerance: float = 0.01,
    forward: Forward | None = None,
    criterion: Criterion | None = None,
    fast_kernels: bool = True,
) -> Subspace:
    """The top k eigenpairs of the Hessian of a model's loss. The model stays as it was.

    Args:
        model: the model, whose Hessian is taken in evaluation mode.
        batches: any iterable of batches with labels, such as a ``DataLoader``.
        k: the number of eigenpairs.
        samples: the number of samples that the Hessian rests on.
        parameters: names or patterns of the parameters to cover. By default, all that the loss depends on.
        tolerance: the largest ‖Hv − λv‖ / |λ| to accept.
        forward: ``forward(model, batch)`` gives the outputs, for batches that need more than the default.
        criterion: ``criterion(outputs, targets)`` gives the loss. By default it is the output's own
            ``loss``, or else the cross-entropy.
        fast_kernels: whether to use our quicker second derivatives of common layers.

    Examples:
        >>> before = hessian_spectrum(model, tasks[0], k=3)
        >>> train(model, optimizer, tasks[1])
        >>> after = hessian_spectrum(model, tasks[0], k=3)
        >>> len(after.values), 0 < after.overlap(before) < 1
        (3, True)
    """
    check_counts(k=k, samples=samples)
    check_range(0, 1, tolerance=tolerance)
    weights, patterns, seed = Weights.of(model), as_patterns(parameters), derived_seed("spectrum")
    sampling.check_memory(weights, patterns, k, krylov.vectors_held(k) + k)
    with private_randomness(seed):
        objective = as_objective(batches, weights, samples, forward, criterion)
    sampler = sampling.ObjectiveSampler(
        objective, weights, patterns, k=k, samples=samples, seed=seed, fast_kernels=fast_kernels
    )
    return top_pairs(sampler, k, tolerance)


def top_pairs(
    sampler: sampling.ObjectiveSampler,
    count: int,
    tolerance: float,
    hint: Tensor | None = None,
    effort: int = 0,
) -> Subspace:
    """Of the sampler's fixed Hessian. The budget of products is that for ``effort`` pairs, or all."""
    hessian = sampler.fixed()
    with full_precision(hessian.device):
        pairs = krylov.solve(
            hessian,
            min(count, hessian.size),
            tolerance=tolerance,
            max_products=100 + 40 * (effort or count),
            generator=sampler.generator,
            hint=hint,
        ).subspace
    warn_if_unconverged(pairs, tolerance)
    return sampler.named(pairs)


def describe(pairs: Subspace, k: int, gradient: Tensor) -> dict[str, float]:
    """The figures to log for the top k pairs and those after them."""
    eigenvalues = pairs.values.tolist()
    share = (pairs.vectors[:k] @ gradient).square().sum() / gradient.square().sum()
    values = {"Hessian/dominant_share": share.nan_to_num().item(), "Hessian/residual": pairs.residual or 0.0}
    if len(eigenvalues) > k:
        values["Hessian/gap"] = eigenvalues[k - 1] - eigenvalues[k]
    for rank, value in enumerate(eigenvalues, start=1):
        values[f"Hessian_eigenvalues_{'top' if rank <= k else 'next'}/{rank:03}"] = value
    return values


def trace(hessian: Hessian) -> float:
    return hessian_eigenthings.trace(hessian, seed=0).estimate


def density_figure(hessian: Hessian) -> Figure:
    result = hessian_eigenthings.spectral_density(
        hessian, num_runs=3, lanczos_steps=min(50, hessian.size), num_grid_points=1000, seed=0
    )
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(result.grid.cpu(), result.density.cpu().clamp(min=1e-9))
    axes.set(xlabel="eigenvalue", ylabel="density")
    return figure
