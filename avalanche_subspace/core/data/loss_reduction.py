"""Inferring how a loss reduces over its samples, so that it can be computed in chunks.

Let g(A) be the loss on the samples A and its gradient, as one vector. For a sum, g(A ∪ B) = g(A) + g(B).
For a weighted mean, g(A ∪ B) = s · g(A) + (1 − s) · g(B), where s is A's share of the total weight, and a
least-squares fit recovers s. This covers class weights, ignored labels and means over tokens, without a
look inside the loss.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

# The function g above, of a tensor of sample indices.
LossAndGradient = Callable[[Tensor], Tensor]
Kind = Literal["mean", "sum", "coupled"]

# The relative error allowed in either identity. One ReLU whose input rounds to the other side of 0 in a
# larger batch can change a gradient by 1e-3.
FIT_TOLERANCE = 0.02
# A fitted share this close to the share of the sample count is taken to equal it.
COUNT_TOLERANCE = 1e-3
# A fitted share below this is a rounding error: the chunk has no weight, as when all its labels are ignored.
ZERO_SHARE = 1e-6


def kind_of_loss(evaluate: LossAndGradient, first_rows: Tensor, second_rows: Tensor) -> Kind:
    """Classify a loss as a weighted ``"mean"``, a ``"sum"``, or ``"coupled"`` like a contrastive loss."""
    first = evaluate(first_rows)
    second = evaluate(second_rows)
    both = evaluate(torch.cat([first_rows, second_rows]))
    if not all(vector.isfinite().all() for vector in (first, second, both)):
        # Either this is a mean over no samples, or training has diverged, which the solver reports.
        return "mean"
    if torch.dist(first + second, both) < FIT_TOLERANCE * min(first.norm(), second.norm()):
        return "sum"
    if torch.allclose(first, both) or torch.allclose(second, both):
        return "mean"
    share, error = _fit_share(first, second, both)
    return "mean" if error < FIT_TOLERANCE and 0 < share < 1 else "coupled"


def chunk_weights(evaluate: LossAndGradient, chunks: Sequence[Tensor]) -> list[float]:
    """For a loss that is a weighted mean, the weight of each chunk's loss in the loss on all chunks.

    Each chunk is compared with a reference: the first chunk whose loss is neither NaN nor zero.
    """
    counts = [len(chunk) for chunk in chunks]
    by_count = [count / sum(counts) for count in counts]
    reference_rows = chunks[0]
    reference = None
    ratios: list[float] = []
    for chunk in chunks:
        value = evaluate(chunk)
        if value[0].isnan() or not value.any():
            ratios.append(math.nan)  # It is filled in below, once the reference is known.
        elif reference is None:
            reference_rows = chunk
            reference = value
            ratios.append(1.0)
        else:
            ratios.append(_weight_ratio(evaluate, chunk, value, reference_rows, reference))
    if reference is None:
        return by_count
    for index, chunk in enumerate(chunks):
        if math.isnan(ratios[index]):
            zero = torch.zeros_like(reference)
            ratios[index] = _weight_ratio(evaluate, chunk, zero, reference_rows, reference)
    if all(ratio == count / len(reference_rows) for ratio, count in zip(ratios, counts, strict=True)):
        return by_count
    return [ratio / sum(ratios) for ratio in ratios]


def _fit_share(first: Tensor, second: Tensor, both: Tensor) -> tuple[float, float]:
    """The least-squares s in both = s · first + (1 − s) · second, and the relative error of that fit."""
    direction = first - second
    offset = both - second
    share = (offset @ direction / (direction @ direction)).item()
    rounding = 100 * torch.finfo(both.dtype).eps * both.norm()
    error = (offset - share * direction).norm() / (direction.norm() + rounding / FIT_TOLERANCE)
    return share, error.item()


def _weight_ratio(
    evaluate: LossAndGradient, rows: Tensor, value: Tensor, reference_rows: Tensor, reference: Tensor
) -> float:
    """The total weight of ``rows`` divided by that of ``reference_rows``, which is s / (1 − s)."""
    count_ratio = len(rows) / len(reference_rows)
    both = evaluate(torch.cat([rows, reference_rows]))
    if not both.isfinite().all():
        raise FloatingPointError("the Hessian is not finite")
    share, _ = _fit_share(value, reference, both)
    if math.isnan(share) or abs(share - count_ratio / (1 + count_ratio)) < COUNT_TOLERANCE:
        return count_ratio
    return 0.0 if share < ZERO_SHARE else share / max(1 - share, 1e-9)
