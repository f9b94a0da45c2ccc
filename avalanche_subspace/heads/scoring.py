"""Heads that a strategy predicts with, as modules. Stored models name these classes."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace.core.data.outputs import MASKED_LOGIT


class StatisticsHead(nn.Module):
    """Its buffers count among the bytes that a method stores."""


class Prototypes(StatisticsHead):
    """A class's score is the cosine of the features with its prototype, which has length 1."""

    vectors: Tensor
    class_ids: Tensor

    def __init__(self, vectors: Tensor, class_ids: Tensor) -> None:
        super().__init__()
        self.register_buffer("vectors", vectors)
        self.register_buffer("class_ids", class_ids)

    def forward(self, features: Tensor) -> Tensor:
        return by_class_id(
            F.normalize(features[:, : self.vectors.shape[1]], dim=1) @ self.vectors.T, self.class_ids
        )


class Rescored(nn.Module):
    """``head`` acts on the model's outputs, or ``on_features`` of one of our incremental networks."""

    def __init__(self, model: nn.Module, head: nn.Module, on_features: bool = False) -> None:
        super().__init__()
        self.model, self.head, self.on_features = model, head, on_features

    def forward(self, *inputs: Any) -> Tensor:
        return self.head(
            self.model(*inputs, details=True).features if self.on_features else self.model(*inputs)
        )


def by_class_id(scores: Tensor, class_ids: Tensor, width: int | None = None) -> Tensor:
    """Every other class scores below all of these, however low they are."""
    lowest = (2 * scores.detach().amin(dim=1, keepdim=True)).clamp(max=MASKED_LOGIT)
    return lowest.expand(-1, width or int(class_ids.max()) + 1).index_copy(1, class_ids, scores)
