"""Choosing the Gaussian head's shrinkage, covariance share and temperature on validation samples.

``Gaussians`` defines these hyperparameters.
"""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_subspace.heads.gaussians import Gaussians, radius
from avalanche_subspace.heads.mixing import MixtureLosses
from avalanche_subspace.heads.moments import Classes
from avalanche_subspace.heads.random_features import MAX_CLASSES, RandomFeatures

# The grid to search. The first value of each is used until the data has shown a better one.
SHRINKAGES = (0.03, 0.001, 0.3, 0.8)
SHARES = (0.0, 0.1, 0.2, 0.4, 0.7)
# One sample in this many of a class is held out, which leaves most of them for the statistics.
_VALIDATION_PERIOD = 5
# The first to be held out is the third, so that the class already has a covariance.
_FIRST_VALIDATION_SAMPLE = 3
# These two bound the memory and the time of the search.
_MAX_VALIDATION_SAMPLES_PER_CLASS = 100
_MAX_VALIDATION_CLASSES = 50
# This bounds the samples × classes × rank tensor that scoring builds.
_SCORING_BATCH_SIZE = 500
# Likelihoods are overconfident, so each setting is judged at the best of these temperatures, from 1 to 256.
_TEMPERATURES = tuple(2 ** (k / 2) for k in range(17))
# The fraction of the chosen temperature that is proportional to a sample's radius.
_RADIAL_SHARE = 0.75


def is_validation_sample(count: int) -> bool:
    """Whether the ``count``-th sample of a class, counted from 1, is held out."""
    earlier_periods, place_in_period = divmod(count, _VALIDATION_PERIOD)
    return place_in_period == _FIRST_VALIDATION_SAMPLE and earlier_periods < _MAX_VALIDATION_SAMPLES_PER_CLASS


class Choice(NamedTuple):
    shrinkage: float
    share: float
    temperature: tuple[float, float]

    def fitted(self, classes: Classes, device: torch.device) -> Gaussians:
        gaussians = Gaussians()
        gaussians.fit(classes, self.shrinkage, self.share, device)
        gaussians.temperature = gaussians.means.new_tensor(self.temperature)
        return gaussians


class Chooser:
    """Collects one task's class statistics, and chooses the hyperparameters on samples that it holds out.

    Attributes:
        scores: the validation log loss of each shrinkage and share, summed over the tasks so far.
        by_temperature: that loss at each temperature, where the temperature grows with a sample's radius.
        mixture: the validation losses with the random features.
        new: the statistics of this task. They lack the validation samples until ``finish``.
        random_features: the random features of all tasks, if this one is to be added to them.
        random_features_gain: the validation accuracy that they have added in this task, or 0.
    """

    def __init__(
        self,
        scores: Tensor | None = None,
        by_temperature: Tensor | None = None,
        mixture: MixtureLosses | None = None,
    ) -> None:
        grid = torch.zeros(len(SHRINKAGES), len(SHARES), len(_TEMPERATURES), device="cpu")
        self.scores = grid[:, :, 0].clone() if scores is None else scores.cpu()
        self.by_temperature = grid if by_temperature is None else by_temperature.cpu()
        self.mixture = mixture or MixtureLosses()
        self.new = Classes()
        self.random_features: RandomFeatures | None = None
        self.random_features_gain = 0.0
        self._seen: dict[int, int] = {}  # The number of samples of each class so far.
        self._held: list[tuple[Tensor, Tensor]] = []  # The held-out features and labels of each batch.
        self._tried: set[int] = set()  # The classes that have validation samples.

    def for_next_task(self) -> "Chooser":
        """A chooser with these scores, and without any samples."""
        return Chooser(self.scores, self.by_temperature, self.mixture)

    @property
    def sample_count(self) -> int:
        return sum(self._seen.values())

    def add(self, features: Tensor, labels: Tensor) -> None:
        """Divide one batch between the statistics and the validation samples."""
        is_held_out = torch.zeros(len(labels), dtype=torch.bool, device="cpu")
        for row, label in enumerate(labels.tolist()):
            count = self._seen.get(label, 0) + 1
            self._seen[label] = count
            if len(self._tried) < _MAX_VALIDATION_CLASSES:
                self._tried.add(label)
            is_held_out[row] = label in self._tried and is_validation_sample(count)
        self._held.append((features[is_held_out], labels[is_held_out]))
        self._add_to_statistics(features[~is_held_out], labels[~is_held_out])

    def finish(self, classes: Classes, device: torch.device, max_share: float = 1.0) -> Gaussians:
        """Add all the task's samples to the earlier ``classes``, and return the best Gaussians for them."""
        features, labels = map(torch.cat, zip(*self._held, strict=True))
        if len(labels) and len(self._tried) > 1:
            plain, radial = self._validation_losses(classes, features, labels)
            self.scores = self.scores + plain.amin(dim=2)
            self.by_temperature = self.by_temperature + radial
        choice = self._best_choice(max_share)
        if self.random_features is not None and len(labels):
            self._validate_random_features(choice, classes, features, labels)
        self._add_to_statistics(features, labels)
        classes.merge(self.new)
        gaussians = choice.fitted(classes, device)
        if self.random_features is not None and self.random_features.fit():
            gaussians.random_features = self.random_features.to(device)
        return gaussians

    def accuracy(self, gaussians: Gaussians) -> float:
        """The accuracy of these Gaussians on the validation samples, among all classes, or 0 without any.

        The random features have been fitted on these samples, so their gain is that measured beforehand.
        """
        features, labels = map(torch.cat, zip(*self._held, strict=True))
        if not len(labels):
            return 0.0
        best = _in_batches(gaussians.own_logits, features).argmax(dim=1)
        return (gaussians.class_ids[best].cpu() == labels).float().mean().item() + self.random_features_gain

    def _add_to_statistics(self, features: Tensor, labels: Tensor) -> None:
        self.new.add(features, labels)
        if self.random_features is not None:
            self.random_features.add(features, labels)
            if self.random_features.class_count > MAX_CLASSES:
                self.random_features = None

    def _best_choice(self, max_share: float) -> Choice:
        allowed = sum(share <= max_share for share in SHARES)
        row, column = divmod(int(self.scores[:, :allowed].argmin()), allowed)
        temperature = (1.0, 0.0)
        if self.by_temperature.any():
            best = _best_temperature(self.by_temperature[row, column])
            temperature = (1 - _RADIAL_SHARE) * best, _RADIAL_SHARE * best
        return Choice(SHRINKAGES[row], SHARES[column], temperature)

    def _validate_random_features(
        self, choice: Choice, old: Classes, features: Tensor, labels: Tensor
    ) -> None:
        """Choose their mixture, or drop them. Nothing has drifted, so the old classes compete fairly."""
        random_features, self.random_features = self.random_features, None
        if random_features is None or not random_features.fit():
            return
        classes = old.copy()
        classes.merge(self.new.copy())
        gaussians = choice.fitted(classes, features.device)
        own, random = _in_batches(gaussians.own_logits, features), _in_batches(random_features, features)
        targets = torch.searchsorted(gaussians.class_ids, labels)
        self.mixture = self.mixture.with_task(own, random, targets)
        if factors := self.mixture.best_factors():
            random_features.mixture = torch.tensor(factors, device="cpu")
            self.random_features = random_features
            mixed = factors[0] * own + factors[1] * random
            with_them, without = ((each.argmax(dim=1) == targets).float().mean() for each in (mixed, own))
            self.random_features_gain = max((with_them - without).item(), 0.0)

    def _validation_losses(self, old: Classes, features: Tensor, labels: Tensor) -> Tensor:
        """The log loss of each setting at each temperature, among the new classes only.

        The first grid has constant temperatures, and the second those that grow with a sample's radius.
        The old classes have no validation samples, so a setting would gain just by favouring the new ones.
        """
        classes = Classes({label: copy.copy(self.new.each[label]) for label in self._tried})
        # The scatter is rescaled so that the shared covariance is that of all classes, old and new.
        all_samples = old.total_count() + self.new.total_count()
        classes.scatter = (old.scatter + self.new.scatter) * classes.total_count() / all_samples

        gaussians = Gaussians()
        losses = torch.zeros(2, *self.by_temperature.shape, device="cpu")
        for row, shrinkage in enumerate(SHRINKAGES):
            gaussians.fit(classes, shrinkage, 0.0, features.device)
            targets = torch.searchsorted(gaussians.class_ids, labels)
            for column, share in enumerate(SHARES):
                gaussians.settings[1] = share  # No other buffer depends on the share.
                parts = map(gaussians.log_likelihoods, features.split(_SCORING_BATCH_SIZE))
                logits, whitened = map(torch.cat, zip(*parts, strict=True))
                radial = logits / (1 - _RADIAL_SHARE + _RADIAL_SHARE * radius(whitened))
                for grid, each in zip(losses, (logits, radial), strict=True):
                    grid[row, column] = _log_losses(each, targets)
        return losses


def _in_batches(classifier: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    return torch.cat([classifier(batch) for batch in features.split(_SCORING_BATCH_SIZE)])


def _log_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """The summed log loss at each temperature."""
    tempered = logits[:, :, None] / torch.tensor(_TEMPERATURES, device="cpu")
    return F.cross_entropy(tempered, targets[:, None].expand(-1, len(_TEMPERATURES)), reduction="none").sum(
        dim=0
    )


def _best_temperature(losses: Tensor) -> float:
    """The minimum of a parabola, in log temperature, through the lowest loss and its neighbours."""
    best = int(losses.argmin())
    if best in (0, len(losses) - 1):
        return _TEMPERATURES[best]
    left, middle, right = losses[best - 1 : best + 2].tolist()
    offset = (left - right) / (2 * (left - 2 * middle + right))
    return _TEMPERATURES[best] * (_TEMPERATURES[1] / _TEMPERATURES[0]) ** offset
