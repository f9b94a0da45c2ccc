"""One Kronecker factor: a whole matrix, or its top eigenpairs and a flat rest.

A whole factor is a tensor of groups × side × side. A compact one is ``{"roots": R, "rest": ρ}`` and
stands for R·Rᵀ + ρ·I, with R of groups × side × rank and one ρ for each group.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_subspace.core.tensors import cast_like, to_float64, zero_padded

Factor = Tensor | dict[str, Tensor]

RANK = 128
# Up to this side, a whole factor of a small layer costs next to nothing, and is exact.
_WHOLE_SIDE, _SMALL_LAYER = 1024, 250_000


def rank_for(side: int, other_side: int, rank: int | None) -> int | None:
    """The number of eigenpairs to keep of a layer's factor, or None for the whole."""
    is_cheap = side <= _WHOLE_SIDE and side * other_side <= _SMALL_LAYER
    return None if rank is None or side <= 2 * rank or is_cheap else rank


def roots_or_whole(factor: Factor) -> Tensor:
    return factor if isinstance(factor, Tensor) else factor["roots"]


def side_of(factor: Factor) -> int:
    return roots_or_whole(factor).shape[1]


def traces(factor: Factor) -> Tensor:
    if isinstance(factor, Tensor):
        return factor.diagonal(dim1=1, dim2=2).sum(dim=1)
    return factor["roots"].square().sum(dim=(1, 2)) + side_of(factor) * factor["rest"]


def divided(factor: Factor, divisor: Any) -> Factor:
    if isinstance(factor, Tensor):
        return factor / divisor
    return {"roots": factor["roots"] / divisor**0.5, "rest": factor["rest"] / divisor}


def normalised(factor: Factor) -> Factor:
    """With a mean eigenvalue of 1, unless it is zero."""
    mean = traces(factor).mean() / side_of(factor)
    return divided(factor, mean) if mean > 0 else factor


def moved(factor: Factor, device: torch.device) -> Factor:
    return factor.to(device) if isinstance(factor, Tensor) else {k: v.to(device) for k, v in factor.items()}


def part(factor: Factor, indices: slice) -> Factor:
    if isinstance(factor, Tensor):
        return factor[:, indices, indices]
    return factor | {"roots": factor["roots"][:, indices]}


def with_leading_zero(factor: Factor) -> Factor:
    if isinstance(factor, Tensor):
        return F.pad(factor, (1, 0, 1, 0))
    return factor | {"roots": F.pad(factor["roots"], (0, 0, 1, 0))}


def with_leading_scaled(factor: Factor, ratio: float) -> Factor:
    """As if the first input were multiplied by ``ratio``."""
    scales = torch.ones_like(roots_or_whole(factor)[0, :, :1])
    scales[0] = ratio
    return (
        factor * scales * scales.T
        if isinstance(factor, Tensor)
        else factor | {"roots": factor["roots"] * scales}
    )


def whole(factor: Factor) -> Tensor:
    if isinstance(factor, Tensor):
        return factor
    matrix = factor["roots"] @ factor["roots"].mT
    matrix.diagonal(dim1=1, dim2=2).add_(factor["rest"][:, None])
    return matrix


def seen_through(factor: Factor, columns: Tensor) -> Tensor:
    """columnsᵀ · factor · columns."""
    if isinstance(factor, Tensor):
        return columns.mT @ factor @ columns
    inner = factor["roots"].mT @ columns
    return inner.mT @ inner + factor["rest"][:, None, None] * (columns.mT @ columns)


def squared_norm(matrix: Tensor, outputs: Factor, inputs: Factor) -> Tensor:
    """tr(Mᵀ · outputs · M · inputs), on the corner of M that the factors know."""

    def times(factor: Factor, columns: Tensor) -> Tensor:
        if isinstance(factor, Tensor):
            return factor @ columns
        return factor["roots"] @ (factor["roots"].mT @ columns) + factor["rest"][:, None, None] * columns

    matrix = matrix[:, : side_of(outputs), : side_of(inputs)].to(roots_or_whole(outputs))
    return (times(outputs, matrix) * times(inputs, matrix.mT).mT).sum()


def total(terms: Sequence[Factor]) -> Factor:
    """Their sum, in the size and form of the last. A smaller one has zeros for what it lacks."""
    *earlier, last = terms
    if isinstance(last, Tensor):
        return sum((zero_padded(whole(term), last.shape).to(last) for term in earlier), last)
    like = last["roots"]
    groups, side, rank = like.shape
    compact = [as_compact(moved(term, like.device), rank) for term in terms]
    roots = torch.cat(
        [zero_padded(c["roots"], (groups, side, c["roots"].shape[2])).to(like) for c in compact], 2
    )
    floor = sum(each["rest"] * side_of(each) / side for each in compact)
    return _truncated(roots, floor, torch.stack([traces(each) for each in compact]).sum(dim=0), rank)


def as_compact(factor: Factor, rank: int) -> dict[str, Tensor]:
    if not isinstance(factor, Tensor):
        return factor
    values, vectors = (cast_like(each, factor) for each in torch.linalg.eigh(to_float64(factor)))
    roots = vectors[:, :, -rank:] * values[:, None, -rank:].clamp(min=0).sqrt()
    return _truncated(roots, 0, traces(factor), rank)


def _truncated(roots: Tensor, floor: Any, trace: Tensor, rank: int) -> dict[str, Tensor]:
    """The top of roots·rootsᵀ + floor·I. The rest shares what is left of ``trace`` equally."""
    squares, turns = (
        cast_like(x[..., -rank:], roots) for x in torch.linalg.eigh(to_float64(roots.mT @ roots))
    )
    values = squares.clamp(min=0) + torch.as_tensor(floor).to(roots).reshape(-1, 1)
    rest = (trace - values.sum(dim=1)).clamp(min=0) / max(roots.shape[1] - rank, 1)
    lengths = (values - rest[:, None]).clamp(min=0).sqrt()
    return {"roots": F.normalize(roots @ turns, dim=1, eps=1e-30) * lengths[:, None], "rest": rest}


class SecondMoment:
    """The sum of rowsᵀ·rows over batches.

    With a ``rank`` the matrix is never formed. Only its product with a few test vectors is kept, from
    which the Nyström approximation gives the top eigenpairs.
    """

    def __init__(self, rank: int | None) -> None:
        self.rank = rank
        self.tests: Tensor | None = None
        # Those of two objects with the same tests can be added.
        self.sums: dict[str, Tensor] = {}

    def add(self, rows: Tensor, weight: float = 1.0) -> None:
        if self.rank is not None and self.tests is None:
            self.tests = _leaning_towards(rows, self.rank + self.rank // 4)
        product = rows.mT @ (rows if self.tests is None else rows @ self.tests.to(rows.device))
        squares = (
            traces(product)
            if self.tests is None
            else torch.linalg.vector_norm(rows, dim=2).square().sum(dim=1)
        )
        terms = {
            "product": product,
            "trace": squares,
            "sum": rows.sum(dim=1),
            "count": rows.new_full((), rows.shape[1]),
        }
        for key, term in terms.items():
            self.sums[key] = self.sums[key].add_(term, alpha=weight) if key in self.sums else weight * term

    def typical_size(self) -> float:
        """The root mean square of the rows' elements, or 1 if that is 0."""
        squares = self.sums["trace"].mean() / self.sums["count"].clamp(min=1) / self.sums["sum"].shape[1]
        return squares.item() ** 0.5 or 1.0

    def factor(self, constant: float | None = None) -> Factor:
        """As if every row began with this ``constant``, if there is one."""
        product, trace = self.sums["product"], self.sums["trace"]
        tests = None if self.tests is None else self.tests.to(product.device)
        if constant is not None:
            column, corner = constant * self.sums["sum"], constant**2 * self.sums["count"]
            product, trace = F.pad(product, (1, 0, 1, 0)), trace + corner
            product[:, 0, 0], product[:, 1:, 0] = corner, column
            product[:, :1, 1:] = column[:, None] if tests is None else column[:, None] @ tests
            if tests is not None:
                tests = F.pad(tests, (1, 0, 1, 0))
                tests[:, 0, 0] = 1
        if self.rank is None or tests is None:
            return product
        values, vectors = torch.linalg.eigh(to_float64(tests.mT @ product))
        is_real = values > 10 * torch.finfo(product.dtype).eps * values[:, -1:].abs()
        scales = torch.where(is_real, values, torch.inf).rsqrt()
        return _truncated(product @ cast_like(vectors * scales[:, None], product), 0, trace, self.rank)


def _leaning_towards(rows: Tensor, count: int) -> Tensor:
    """Orthonormal test vectors. The first batch shows roughly where the top eigenvectors lie."""
    groups, length, side = rows.shape
    guesses = F.normalize(rows.mT @ torch.randn(groups, length, count).to(rows), dim=1)
    noise = F.normalize(torch.randn(groups, side, count), dim=1).to(rows)
    return torch.linalg.qr(guesses + 1e-3 * noise).Q
