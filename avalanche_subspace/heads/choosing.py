"""Choosing the shrinkage and the share of a class's own covariance, on samples that the statistics lack."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_subspace.heads.gaussians import Gaussians
from avalanche_subspace.heads.moments import Classes

# The first of each serves until the data has shown better.
SHRINKAGES, SHARES = (0.03, 0.001, 0.3, 0.8), (0.0, 0.1, 0.2, 0.4, 0.7)
_EVERY, _HELD_OF_A_CLASS, _CLASSES = 5, 100, 50


class Chooser:
    """It gathers one task. ``scores`` has each setting's held-out log loss, summed over the tasks so far."""

    def __init__(self, scores: Tensor | None = None) -> None:
        self.scores = torch.zeros(len(SHRINKAGES), len(SHARES)) if scores is None else scores.cpu()
        self.new, self._seen = Classes(), dict[int, int]()
        self._held: list[tuple[Tensor, Tensor]] = []
        self._tried: set[int] = set()

    def add(self, features: Tensor, labels: Tensor) -> None:
        is_held = torch.zeros(len(labels), dtype=torch.bool)
        for row, label in enumerate(labels.tolist()):
            self._seen[label] = count = self._seen.get(label, 0) + 1
            self._tried |= {label} if len(self._tried) < _CLASSES else set()
            is_held[row] = label in self._tried and count % _EVERY == 3 and count < _EVERY * _HELD_OF_A_CLASS
        self._held.append((features[is_held], labels[is_held]))
        self.new.add(features[~is_held], labels[~is_held])

    def finish(self, classes: Classes) -> tuple[float, float]:
        """Add the task to the earlier ``classes``, and give the best setting."""
        features, labels = map(torch.cat, zip(*self._held, strict=True))
        if len(labels) and len(self._tried) > 1:
            self.scores = self.scores + self._losses(classes, features, labels)
        self.new.add(features, labels)
        classes.scatter = classes.scatter + self.new.scatter
        for label, own in self.new.each.items():
            if label in classes.each:
                between = classes.each[label].join(own).double()
                classes.scatter += between.T @ between
            else:
                classes.each[label] = own
        row, column = divmod(int(self.scores.argmin()), len(SHARES))
        return SHRINKAGES[row], SHARES[column]

    def _losses(self, old: Classes, features: Tensor, labels: Tensor) -> Tensor:
        """Among the new classes. Against old ones, a setting would gain by favouring the new."""
        tried = {label: copy.copy(self.new.each[label]) for label in self._tried}
        counts = [sum(own.count for own in each.values()) for each in (tried, old.each, self.new.each)]
        classes = Classes(tried, (old.scatter + self.new.scatter) * counts[0] / sum(counts[1:]))
        trial, losses = Gaussians(), torch.zeros_like(self.scores)
        for row, shrinkage in enumerate(SHRINKAGES):
            trial.set(classes, shrinkage, 0.0, features.device)
            columns = torch.searchsorted(trial.class_ids, labels)
            for column, share in enumerate(SHARES):
                trial.settings[1] = share
                scores = torch.cat([trial(some) for some in features.split(500)])
                # Likelihoods are overconfident, so each setting gets its best temperature.
                losses[row, column] = min(
                    F.cross_entropy(scores / 2 ** (k / 2), columns, reduction="sum") for k in range(17)
                )
        return losses
