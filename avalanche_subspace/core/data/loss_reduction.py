"""Finding out from a loss itself how it combines samples, so that cutting them into chunks changes nothing.

If the loss is a weighted mean, the gradient on two sets of samples together lies on the line between
their own gradients, and its place on that line gives the ratio of their weights. That covers class
weights, ignored labels and means over tokens, without a look inside the loss.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

# From rows to the loss on them and its gradient, as one vector.
Signature = Callable[[Tensor], Tensor]
Kind = Literal["mean", "sum", "coupled"]

# One ReLU that rounds to the other side of 0 in a larger batch can change a gradient by 1e-3.
FIT_TOLERANCE = 0.02
# A share this near to that of the counts is taken to be it.
COUNT_TOLERANCE = 1e-3


def _place(first: Tensor, second: Tensor, both: Tensor) -> tuple[float, float]:
    """The first's share in ``both``, and the relative distance of ``both`` from the line."""
    step, offset = first - second, both - second
    share = (offset @ step / (step @ step)).item()
    rounding = 100 * torch.finfo(both.dtype).eps * both.norm()
    return share, ((offset - share * step).norm() / (step.norm() + rounding / FIT_TOLERANCE)).item()


def kind_of_loss(signature: Signature, first_rows: Tensor, second_rows: Tensor) -> Kind:
    """``"coupled"`` is neither a weighted mean nor a sum, as when samples are contrasted with one another."""
    first, second, both = map(signature, (first_rows, second_rows, torch.cat([first_rows, second_rows])))
    if not all(vector.isfinite().all() for vector in (first, second, both)):
        return "mean"  # That of no samples, or training has diverged, which the solver reports.
    if torch.dist(first + second, both) < FIT_TOLERANCE * min(first.norm(), second.norm()):
        return "sum"
    if torch.allclose(first, both) or torch.allclose(second, both):
        return "mean"
    share, distance = _place(first, second, both)
    return "mean" if distance < FIT_TOLERANCE and 0 < share < 1 else "coupled"


def shares_in_mean(signature: Signature, chunks: Sequence[Tensor]) -> list[float]:
    """The weight of each chunk's loss in the loss on all of them, which is a weighted mean."""
    counts = [len(chunk) for chunk in chunks]
    ratios: list[float] = []
    anchor, anchored = chunks[0], None
    for chunk in chunks:
        own = signature(chunk)
        if own[0].isnan() or not own.any():
            ratios.append(math.nan)
        elif anchored is None:
            anchor, anchored = chunk, own
            ratios.append(1.0)
        else:
            ratios.append(_ratio(signature, chunk, own, anchor, anchored))
    if anchored is None:
        return [count / sum(counts) for count in counts]
    for index, chunk in enumerate(chunks):
        if math.isnan(ratios[index]):
            ratios[index] = _ratio(signature, chunk, torch.zeros_like(anchored), anchor, anchored)
    if all(ratio == count / len(anchor) for ratio, count in zip(ratios, counts, strict=True)):
        return [count / sum(counts) for count in counts]
    return [ratio / sum(ratios) for ratio in ratios]


def _ratio(signature: Signature, chunk: Tensor, own: Tensor, anchor: Tensor, anchored: Tensor) -> float:
    """The chunk's weight over the anchor's."""
    by_count = len(chunk) / len(anchor)
    both = signature(torch.cat([chunk, anchor]))
    if not both.isfinite().all():
        raise FloatingPointError("the Hessian is not finite")
    share, _ = _place(own, anchored, both)
    if math.isnan(share) or abs(share - by_count / (1 + by_count)) < COUNT_TOLERANCE:
        return by_count
    return 0.0 if share < 1e-6 else share / max(1 - share, 1e-9)
