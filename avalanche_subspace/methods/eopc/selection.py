"""Choosing the new head's initialisation and the switch point on validation samples.

Usually the choice with the best validation accuracy wins. That accuracy cannot rank the choices if a loss
barrier lies on the straight line, or if the model has memorised the exemplars. Then a fixed list of switch
points is tried in order, and validation only rejects those that cost too much accuracy.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from avalanche_subspace.core.endpoints import Endpoints
from avalanche_subspace.core.isolation import restored_randomness
from avalanche_subspace.core.progress import with_progress
from avalanche_subspace.methods.eopc.budget import ALL_CANDIDATES
from avalanche_subspace.methods.eopc.head_start import with_new_rows
from avalanche_subspace.paths import fitting
from avalanche_subspace.paths.base import Path
from avalanche_subspace.paths.settings import SLOW_LR, HeadStart, PathSettings

Option = TypeVar("Option")

# Below this accuracy on the old exemplars, the model is assumed not to have memorised them.
MEMORISED_ACCURACY = 0.8
# There is a loss barrier if the old classes keep less than this share of their final accuracy at λ = 0.5.
BARRIER_ACCURACY_RATIO = 0.75
# The shortest fit that is trusted to get round a barrier, or to start from a random head.
LONG_FIT_EPOCHS = 5
# The switch points to try in order with a random head. These are the three that Wen et al. use.
RANDOM_HEAD_SWITCH_POINTS = (0.75, 0.85, 0.9)
# The most validation accuracy that one of them may cost.
RANDOM_HEAD_MAX_COST = 0.03
# The scale of the random rows relative to the trained ones. A larger one favours the old classes more.
RANDOM_HEAD_SCALE = 1.25
# Memorised exemplars hide what the old classes gain, so the candidates are tried in order from this one on.
MEMORISED_MIN_SWITCH_POINT = 0.6
# The most validation accuracy that one of those may cost.
MEMORISED_MAX_COST = 0.015


@dataclass(frozen=True)
class ValidationSet:
    """A fixed set of samples on which the live model is scored.

    Attributes:
        scores: scores the live model on each sample: its ``weight`` if it is classified correctly, else 0.
        is_old: whether each sample comes from an earlier task.
        by_nearest_mean: whether the predictions come from the nearest class mean, and not from the head.
        old_exemplar_accuracy: the trained model's accuracy on the old exemplars themselves.
        weight: the weight of each sample, which makes all classes count equally.
    """

    scores: Callable[[], Tensor]
    is_old: Tensor
    by_nearest_mean: bool = False
    old_exemplar_accuracy: float = 1.0
    weight: Tensor | float = 1.0

    def contributions(self, scores: Tensor) -> tuple[float, float]:
        """The parts of the mean score that come from the old and from the new classes."""
        old = (scores * self.is_old).mean().item()
        new = (scores * ~self.is_old).mean().item()
        return old, new

    def favours_new(self, scores: Tensor) -> bool:
        """Whether the new classes have a higher accuracy than the old ones."""
        old, new = self.contributions(scores)
        perfect_old, perfect_new = self.contributions(torch.ones_like(scores) * self.weight)
        return new * perfect_old > old * perfect_new


class Selection:
    """Resolves the settings that are ``"auto"``.

    Call ``choose_start`` before the fit and ``choose_switch_point`` after it. ``new_rows`` holds, for each
    parameter, a mask of the rows that only the new classes use.

    Attributes:
        has_barrier: whether the old classes lose much accuracy in the middle of the straight line.
        is_memorised: whether the validation accuracy of the old classes is inflated by rehearsal.
    """

    def __init__(
        self,
        endpoints: Endpoints,
        new_rows: Mapping[str, Tensor],
        settings: PathSettings,
        validation: ValidationSet,
        candidates: Sequence[float] = ALL_CANDIDATES,
        progress: bool = False,
    ) -> None:
        self._endpoints = endpoints
        self._new_rows = new_rows
        self._settings = settings
        self._validation = validation
        self._candidates = candidates
        self._progress = progress
        self._previous_model = dict(endpoints.start)
        # These caches save validation passes.
        self._line_scores: dict[tuple[HeadStart, float], Tensor] = {}
        self._path_scores: dict[float, Tensor] = {}

        self._is_long_fit = settings.is_fitted and settings.epoch_count >= LONG_FIT_EPOCHS
        self.has_barrier = self._detect_barrier()
        self.is_memorised = not self.has_barrier and self._detect_memorisation()
        self._uses_random_head = self.has_barrier or (
            self.is_memorised and self._is_long_fit and validation.favours_new(self._end_scores)
        )
        if self._uses_random_head:
            fallbacks = [point for point in RANDOM_HEAD_SWITCH_POINTS if point >= min(candidates)]
        else:
            fallbacks = [point for point in candidates if point >= MEMORISED_MIN_SWITCH_POINT]
        # The switch points to try in order when validation cannot rank them.
        self._fallbacks = sorted(fallbacks)

    @cached_property
    def _start_scores(self) -> Tensor:
        self._initialise_head("trained")
        self._endpoints.load_start()
        return self._validation.scores()

    @cached_property
    def _end_scores(self) -> Tensor:
        self._endpoints.load_end()
        return self._validation.scores()

    def _scores_on_line(self, head: HeadStart, position: float) -> Tensor:
        """Load and score a point of the straight line, whose start must already have this ``head``."""
        self._endpoints.load_on_line(position)
        if (head, position) not in self._line_scores:
            self._line_scores[head, position] = self._validation.scores()
        return self._line_scores[head, position]

    def _detect_barrier(self) -> bool:
        """Whether the straight line is too poor to say anything about the fitted path."""
        if self._settings.switch_point != "auto" or not self._is_long_fit:
            return False
        self._initialise_head("trained")
        old_halfway, _ = self._validation.contributions(self._scores_on_line("trained", 0.5))
        old_at_end, _ = self._validation.contributions(self._end_scores)
        return old_halfway < BARRIER_ACCURACY_RATIO * old_at_end

    def _detect_memorisation(self) -> bool:
        """Whether validation hides what the old classes would gain from an earlier switch point."""
        validation = self._validation
        if self._settings.switch_point != "auto" or validation.old_exemplar_accuracy < MEMORISED_ACCURACY:
            return False
        # At the start, the new classes' means attract old samples, so a rise would prove nothing.
        if validation.by_nearest_mean:
            return False
        # Learning other classes does not improve the old ones, so a rise comes from rehearsing the exemplars.
        rise = (self._end_scores - self._start_scores) * validation.is_old
        # Without a bias to the new classes, switching early on a rise by chance would only hurt them.
        threshold = 0 if validation.favours_new(self._end_scores) else standard_error(rise)
        return rise.mean().item() > threshold

    def choose_start(self) -> PathSettings:
        """Initialise the head at the start of the path, and return the settings for the fit."""
        if self._uses_random_head:
            return self._start_with_random_head()
        chosen = self._start_without_search() if self.is_memorised else self._search_on_line()
        # The line is a good initial path here, and what was chosen on it holds only near it.
        return replace(chosen, lr=SLOW_LR) if chosen.lr == "auto" else chosen

    def _start_with_random_head(self) -> PathSettings:
        """Draw the new rows in scale with the trained ones. Wen et al.'s variance swamps a linear head."""
        trained = [self._endpoints.end[name][mask] for name, mask in self._new_rows.items()]
        matrices = [rows.flatten() for rows in trained if rows.ndim > 1]
        if self._settings.head_start == "auto" and matrices:
            root_mean_square = torch.cat(matrices).square().mean().sqrt().item()
            scale = RANDOM_HEAD_SCALE * root_mean_square
            self._settings = replace(self._settings, head_start="normal", head_scale=scale)
        return self._start_without_search()

    def _start_without_search(self) -> PathSettings:
        head = "trained" if self._settings.head_start == "auto" else self._settings.head_start
        self._initialise_head(head)
        return replace(self._settings, head_start=head, switch_point=self._fallbacks[0])

    def _search_on_line(self) -> PathSettings:
        """Choose the head and the switch point with the best validation accuracy on the straight line."""
        settings = self._settings
        heads: list[HeadStart]
        if settings.head_start != "auto":
            heads = [settings.head_start]
        elif self._new_rows:
            heads = ["trained", "previous"]
        else:
            heads = ["trained"]
        candidates = self._candidates if settings.switch_point == "auto" else (settings.switch_point,)
        if len(heads) == 1 and len(candidates) == 1:
            self._initialise_head(heads[0])
            return replace(settings, head_start=heads[0], switch_point=candidates[0])

        starts = {}
        scores = {}
        for head in heads:
            self._initialise_head(head)
            starts[head] = self._endpoints.start
            for position in self._with_progress(candidates):
                scores[head, position] = self._scores_on_line(head, position)
        best_head, best_position = max(scores, key=lambda option: scores[option].mean().item())
        self._endpoints.start = starts[best_head]
        if settings.stays_on_line(settings.epoch_count):
            self._path_scores = {position: scores[best_head, position] for position in candidates}
        return replace(settings, head_start=best_head, switch_point=best_position)

    def choose_switch_point(self, path: Path) -> float:
        """Choose λ* on the fitted path, load the average of the points around it, and return it.

        If no candidate is good enough, the trained weights are loaded and the result is 1.
        """
        if self.has_barrier or self.is_memorised:
            best = self._first_acceptable_fallback(path)
        else:
            gains = [
                self._scores_on_path(path, position) - self._end_scores
                for position in self._with_progress(self._candidates)
            ]
            best = clear_winner(self._candidates, gains)
        if best is None:
            self._endpoints.load_end()
            return 1.0
        self._load_ensemble(path, best)
        return best

    def _first_acceptable_fallback(self, path: Path) -> float | None:
        max_cost = RANDOM_HEAD_MAX_COST if self._uses_random_head else MEMORISED_MAX_COST
        for position in self._with_progress(self._fallbacks):
            if self._accuracy_cost(self._scores_on_path(path, position)) <= max_cost:
                return position
        return None

    def _accuracy_cost(self, scores: Tensor) -> float:
        """The validation accuracy that is lost against the trained model."""
        old, new = self._validation.contributions(scores)
        old_at_end, new_at_end = self._validation.contributions(self._end_scores)
        if self.is_memorised:
            # Memorised old classes get no credit for more than they scored at the start.
            old_at_start, _ = self._validation.contributions(self._start_scores)
            old_cost = max(old_at_start - old, 0)
        else:
            old_cost = old_at_end - old
        return new_at_end - new + old_cost

    def _scores_on_path(self, path: Path, position: float) -> Tensor:
        if position in self._path_scores:
            return self._path_scores[position]
        self._load_ensemble(path, position)
        return self._validation.scores()

    def _load_ensemble(self, path: Path, position: float) -> None:
        # The winner must be loaded with the same noise that it was scored with.
        with restored_randomness():
            fitting.load_ensemble(path, self._endpoints, replace(self._settings, switch_point=position))

    def _initialise_head(self, rule: HeadStart) -> None:
        self._endpoints.start = with_new_rows(
            self._previous_model, self._endpoints, self._new_rows, rule, self._settings.head_scale
        )

    def _with_progress(self, positions: Iterable[float]) -> Iterable[float]:
        return with_progress(positions, "EOPC validation", self._progress)


def clear_winner(options: Sequence[Option], gains: Sequence[Tensor]) -> Option | None:
    """The option with the largest mean gain, or None if that gain is within its standard error."""
    option, gain = max(zip(options, gains, strict=True), key=lambda pair: pair[1].mean().item())
    return option if gain.mean() > standard_error(gain) else None


def standard_error(values: Tensor) -> float:
    """The standard error of the mean of ``values``."""
    return values.std().item() / math.sqrt(len(values))
