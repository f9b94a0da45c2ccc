"""The base class of the PODNet and DyTox networks, whose head gains a block of classes in each experience."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from avalanche.models import DynamicModule
from torch import Tensor, nn

from avalanche_subspace.core.data.outputs import MASKED_LOGIT


class Outputs(NamedTuple):
    """The results of a forward pass.

    Attributes:
        scores: one column for each learned class, in the order of learning and not by class id.
        features: the input of the head.
        maps: intermediate feature maps, for distillation.
    """

    scores: Tensor
    features: Tensor
    maps: Sequence[Tensor] = ()


class LastLayer(nn.Module):
    """Passes the logits through unchanged. A Gaussian head attaches here, to see the features beside them."""

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        return logits


class IncrementalNetwork(DynamicModule):
    """A network for class-incremental learning, whose head grows by a block for each experience's classes.

    The head grows in training mode only, so an evaluation on future classes changes no weight.

    Attributes:
        class_ids: the class id of each column of the scores.
    """

    class_ids: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("class_ids", torch.empty(0, dtype=torch.long))
        self._outputs = 0  # The number of logits, which also covers classes seen only in evaluation.

    def adaptation(self, experience: Any) -> None:
        classes = {int(label) for label in experience.classes_in_this_experience}
        self._outputs = max(self._outputs, max(classes) + 1)
        new = sorted(classes - set(self.class_ids.tolist()))
        if self.training and new:
            self._add_block(len(new))
            self.class_ids = torch.cat([self.class_ids, self.class_ids.new_tensor(new)])

    def forward(self, x: Tensor, *, details: bool = False) -> Any:
        """Return the logits, indexed by class id, or with ``details`` the ``Outputs``."""
        outputs = self._run(x)
        return outputs if details else self.logits(outputs)

    def logits(self, outputs: Outputs) -> Tensor:
        logits = self.by_class_id(outputs.scores)
        if hasattr(self, "last"):
            return self.last(F.normalize(outputs.features, dim=1), logits)
        return logits

    def with_last_layer(self) -> str:
        """Add a ``LastLayer`` for a Gaussian head to attach to, unless there is one, and return its name."""
        if not hasattr(self, "last"):
            self.last = LastLayer().train(self.training)
        return "last"

    def by_class_id(self, scores: Tensor) -> Tensor:
        """Reorder the columns of ``scores`` by class id. Classes that have not been learned are masked."""
        logits = scores.new_full((len(scores), self._outputs), MASKED_LOGIT)
        return logits.index_copy(1, self.class_ids, scores)

    def columns(self, labels: Tensor) -> Tensor:
        """The column of the scores for each label, which must be a learned class."""
        return (labels[:, None] == self.class_ids).byte().argmax(dim=1)

    def class_parameters(self) -> Iterable[Tensor]:
        """The parameters that each belong to the classes of one experience, and are not shared."""
        raise NotImplementedError

    def _run(self, x: Tensor) -> Outputs:
        """The forward pass."""
        raise NotImplementedError

    def _add_block(self, classes: int) -> None:
        """Grow the head by this many classes."""
        raise NotImplementedError
