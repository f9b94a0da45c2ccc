"""What the PODNet and DyTox networks share: a head that gains a block of classes in each experience."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from avalanche.models import DynamicModule
from torch import Tensor, nn

from avalanche_subspace.core.data.outputs import MASKED_LOGIT


class Outputs(NamedTuple):
    """``scores`` has a column for each class, in the order learned. ``maps`` are for distillation."""

    scores: Tensor
    features: Tensor
    maps: Sequence[Tensor] = ()


class LastLayer(nn.Module):
    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        return logits


class IncrementalNetwork(DynamicModule):
    """Only training adds classes, so an evaluation on future ones changes no weight.

    Attributes:
        class_ids: the id behind each column of the scores.
    """

    class_ids: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("class_ids", torch.empty(0, dtype=torch.long))
        self._outputs = 0

    def adaptation(self, experience: Any) -> None:
        classes = {int(label) for label in experience.classes_in_this_experience}
        self._outputs = max(self._outputs, max(classes) + 1)
        if self.training and (new := sorted(classes - set(self.class_ids.tolist()))):
            self._add_block(len(new))
            self.class_ids = torch.cat([self.class_ids, self.class_ids.new_tensor(new)])

    def forward(self, x: Tensor, *, details: bool = False) -> Any:
        """The logits by class id or, with ``details``, the ``Outputs``."""
        outputs = self._run(x)
        return outputs if details else self.logits(outputs)

    def logits(self, outputs: Outputs) -> Tensor:
        logits = self.by_class_id(outputs.scores)
        return self.last(F.normalize(outputs.features, dim=1), logits) if hasattr(self, "last") else logits

    def with_last_layer(self) -> str:
        """Add a module that sees the features and logits, for a Gaussian head. Returns its name."""
        if not hasattr(self, "last"):
            self.last = LastLayer().train(self.training)
        return "last"

    def by_class_id(self, scores: Tensor) -> Tensor:
        return scores.new_full((len(scores), self._outputs), MASKED_LOGIT).index_copy(
            1, self.class_ids, scores
        )

    def columns(self, labels: Tensor) -> Tensor:
        """Where these learned classes are in the scores."""
        return (labels[:, None] == self.class_ids).byte().argmax(dim=1)

    def class_parameters(self) -> Iterable[Tensor]:
        """Those that each serve the classes of one experience."""
        raise NotImplementedError

    def _run(self, x: Tensor) -> Outputs:
        raise NotImplementedError

    def _add_block(self, classes: int) -> None:
        raise NotImplementedError
