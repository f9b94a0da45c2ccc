"""A block Krylov eigensolver that can start from vectors found earlier."""

from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from avalanche_subspace.core.progress import with_progress
from avalanche_subspace.core.tensors import cast_like, to_float64
from avalanche_subspace.curvature.hessian.operator import Hessian
from avalanche_subspace.curvature.hessian.subspace import Subspace

# An eigenvalue under this share of the largest is judged against that share, not against itself.
NEGLIGIBLE = 1e-3
COLD_BLOCK = 2


@dataclass(frozen=True)
class Solution:
    subspace: Subspace
    lowest_value: float


def capacity(k: int) -> int:
    """The most vectors that ``solve`` holds, each with its product."""
    return 2 * k + max(k // 2, 30)


def descending_eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues, and eigenvectors as rows, of a small and nearly symmetric matrix."""
    small = to_float64(matrix)
    if not small.isfinite().all():
        raise FloatingPointError("the Hessian is not finite")
    values, vectors = torch.linalg.eigh((small + small.T) / 2)
    return cast_like(values.flip(0), matrix), cast_like(vectors.T.flip(0), matrix)


def scales(values: Tensor) -> Tensor:
    """What each eigenvalue's residual is measured against."""
    floor = (NEGLIGIBLE * values.abs().max()).clamp(min=torch.finfo(values.dtype).tiny ** 0.25)
    return values.abs().maximum(floor)


def new_directions(candidates: Tensor, basis: Tensor) -> Tensor:
    """Orthonormal rows for what ``candidates`` add to the span of ``basis``; there may be fewer."""
    block = torch.nn.functional.normalize(candidates, dim=1, eps=torch.finfo(basis.dtype).tiny)
    # The first pass leaves rounding errors as large as its smallest direction; the second clears them.
    for threshold in (torch.finfo(basis.dtype).eps ** 0.5, 0.25):
        block = block.addmm_(block @ basis.T, basis, alpha=-1)
        energies, rotation = descending_eigh(block @ block.T)
        kept = energies > threshold
        block = (rotation[kept] / energies[kept, None].sqrt()) @ block
    return block


def solve(
    hessian: Hessian,
    k: int,
    *,
    tolerance: float,
    max_products: int,
    generator: torch.Generator,
    start: Tensor | None = None,
    hint: Tensor | None = None,
) -> Solution:
    """The k algebraically largest eigenpairs, to a relative residual of ``tolerance`` if it can.

    It always returns k orthonormal vectors. ``start`` holds nearly converged vectors, which are
    checked and polished. ``hint`` holds rough ones, to mix into the random start.
    """
    if start is None:
        # Narrow blocks reach a higher Krylov degree for the same number of products.
        start = _noise(COLD_BLOCK, hessian.size, hessian, generator) / hessian.size**0.5
        if hint is not None:
            start += _noise(COLD_BLOCK, len(hint), hessian, generator) @ hint
    solution = _search(hessian, k, start, tolerance, max_products, generator)
    values = solution.subspace.values
    repeated = (-values.diff() < 1e-5 * values[1:].abs()) & (values[1:].abs() >= scales(values)[1:])
    if repeated.any():
        # A narrow block finds only as many copies of an eigenvalue as it is wide.
        start = _noise(k, hessian.size, hessian, generator)
        solution = _search(hessian, k, start, tolerance, max_products, generator)
    return solution


def _noise(rows: int, columns: int, like: Hessian, generator: torch.Generator) -> Tensor:
    return torch.randn(rows, columns, generator=generator, dtype=like.dtype).to(like.device)


def _search(
    hessian: Hessian,
    k: int,
    candidates: Tensor,
    tolerance: float,
    max_products: int,
    generator: torch.Generator,
) -> Solution:
    """Grow a space by the Ritz pairs' residuals, and shrink it to the leading pairs when it is full."""
    limit = min(capacity(k), hessian.size)
    basis = torch.empty(limit, hessian.size, dtype=hessian.dtype, device=hessian.device)
    images, reduced = torch.empty_like(basis), basis.new_zeros(limit, limit)
    used = products = 0
    lowest = 0.0
    narrow = len(candidates) <= COLD_BLOCK
    width = max(COLD_BLOCK, len(candidates) // 4)
    for _ in with_progress(count(), "Eigenvectors"):
        block = new_directions(candidates, basis[:used])[: limit - used]
        while not len(block):
            block = new_directions(_noise(1, hessian.size, hessian, generator), basis[:used])
        fresh = slice(used, used + len(block))
        basis[fresh], images[fresh] = block, hessian.multiply(block)
        used, products = fresh.stop, products + len(block)
        reduced[fresh, :used] = images[fresh] @ basis[:used].T
        reduced[:used, fresh] = reduced[fresh, :used].T.clone()
        if narrow:
            candidates = images[fresh].addmm(reduced[fresh, :used], basis[:used], alpha=-1)
        if used < k:
            candidates = candidates if narrow else images[fresh]
            continue

        values, rotation = descending_eigh(reduced[:used, :used])
        lowest = min(lowest, values[-1].item())
        exhausted = products >= max_products or used == hessian.size
        if narrow:
            # In a Krylov space every residual is a mixture of the last block's, which is cheap to measure.
            mixing = rotation[:k, fresh]
            squares = (mixing @ (candidates @ candidates.T) * mixing).sum(dim=1)
            narrow = not exhausted and bool((squares > (tolerance * scales(values)[:k]) ** 2).any())
        if not narrow:
            residuals = rotation[:k] @ images[:used]
            residuals.addmm_(values[:k, None] * rotation[:k], basis[:used], alpha=-1)
            errors = residuals.norm(dim=1) / scales(values)[:k]
            candidates = residuals[(errors > tolerance).nonzero()[:width, 0]]
            del residuals
            if exhausted or not len(candidates):
                vectors = rotation[:k] @ basis[:used]
                return Solution(Subspace(vectors, values[:k].clone(), residual=errors.max().item()), lowest)
        if used + width > limit and limit < hessian.size:
            kept = k + (limit - k) // 3
            basis[:kept] = rotation[:kept] @ basis[:used]
            images[:kept] = rotation[:kept] @ images[:used]
            reduced[:kept, :kept], used = values[:kept].diag(), kept
    raise AssertionError("The count has no end")


def vectors_held(k: int) -> int:
    """The most weight-sized vectors that ``solve`` has in memory at once."""
    return 2 * capacity(k) + 3 * k
