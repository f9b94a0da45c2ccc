"""Choose how the new head starts and where on the path to stop."""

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
from avalanche_subspace.methods.eopc.budget import PLACES
from avalanche_subspace.methods.eopc.head_start import with_new_rows
from avalanche_subspace.paths import fitting
from avalanche_subspace.paths.base import Path
from avalanche_subspace.paths.settings import SLOW_LR, HeadStart, PathSettings

Option = TypeVar("Option")

HEAD_STARTS: tuple[HeadStart, ...] = ("trained", "previous")
# A model that gets fewer of its old exemplars right has not memorised them, let alone their probes.
MEMORISED_ACCURACY = 0.8
# A ridge: halfway along the line, the old classes have less than this share of their score at its end.
RIDGE_SCORE = 0.75
# The shortest fit that is trusted to cross one, or to start from a random head.
LONG_FIT = 5
# Where the probes can only guard: the stops to prefer, and the score that one may cost.
RANDOM_HEAD_STOPS, RANDOM_HEAD_ALLOWANCE = (0.75, 0.85, 0.9), 0.03
EARLIEST, ALLOWANCE = 0.6, 0.015
# The random head against the trained one. A larger one favours the old classes more.
RANDOM_HEAD_SIZE = 1.25


@dataclass(frozen=True)
class Probes:
    """``scores`` gives the live model's score on each of the same samples, at every call.

    A sample that it gets right scores its ``weight``, and any other 0.
    """

    scores: Callable[[], Tensor]
    is_old: Tensor
    by_nearest_mean: bool = False
    old_exemplar_accuracy: float = 1.0
    weight: Tensor | float = 1.0

    def shares(self, scores: Tensor) -> tuple[float, float]:
        """What the old and the new classes add to the mean score."""
        return (scores * self.is_old).mean().item(), (scores * ~self.is_old).mean().item()

    def favour_new(self, scores: Tensor) -> bool:
        """Whether the new classes have the higher accuracy."""
        (old, new), (all_old, all_new) = (
            self.shares(scores),
            self.shares(torch.ones_like(scores) * self.weight),
        )
        return new * all_old > old * all_new


class Selection:
    """Settles what ``settings`` leaves at ``"auto"``. Only new classes use the ``rows``."""

    def __init__(
        self,
        endpoints: Endpoints,
        rows: Mapping[str, Tensor],
        settings: PathSettings,
        probes: Probes,
        places: Sequence[float] = PLACES,
        progress: bool = False,
    ) -> None:
        self._places, self._progress = places, progress
        self._on_line: dict[float, Tensor] = {}
        self._endpoints, self._rows, self._settings, self._probes = endpoints, rows, settings, probes
        self._previous = dict(endpoints.start)
        self._halfway: dict[tuple[HeadStart, float], Tensor] = {}
        self._fits_long = settings.is_fitted and settings.epoch_count >= LONG_FIT
        self.crosses_ridge = self._finds_ridge()
        self.memorised = not self.crosses_ridge and self._finds_memorising()
        self._is_random = self.crosses_ridge or (
            self.memorised and self._fits_long and probes.favour_new(self._at_end)
        )
        stops, earliest = (RANDOM_HEAD_STOPS, min(places)) if self._is_random else (places, EARLIEST)
        self._stops = sorted(at for at in stops if at >= earliest)

    @cached_property
    def _at_end(self) -> Tensor:
        self._endpoints.load_end()
        return self._probes.scores()

    def _finds_ridge(self) -> bool:
        """Whether the straight line is too poor to say anything about the fitted path."""
        probes = self._probes
        if self._settings.switch_point != "auto" or not self._fits_long:
            return False
        self._start_head("trained")
        self._endpoints.load_on_line(0.5)
        self._halfway["trained", 0.5] = halfway = probes.scores()
        return probes.shares(halfway)[0] < RIDGE_SCORE * probes.shares(self._at_end)[0]

    @cached_property
    def _at_start(self) -> Tensor:
        self._start_head("trained")
        self._endpoints.load_start()
        return self._probes.scores()

    def _finds_memorising(self) -> bool:
        """Whether the probes hide what the old classes would gain from an earlier stop."""
        probes, is_free = self._probes, self._settings.switch_point == "auto"
        # The new classes' means take old probes from the start, which has not learned to keep them apart.
        if not is_free or probes.by_nearest_mean or probes.old_exemplar_accuracy < MEMORISED_ACCURACY:
            return False
        # Learning other classes does not improve the old ones. Rehearsal has taught their exemplars.
        rise = (self._at_end - self._at_start) * probes.is_old
        # Without a bias to the new classes, an early stop on a rise by chance would only cost them.
        return rise.mean().item() > (0 if probes.favour_new(self._at_end) else standard_error(rise))

    def choose_start(self) -> PathSettings:
        """The settings of the fit. The path's start gets that head."""
        if self._is_random:
            return self._random_start()
        # The line is a good start here, and what was chosen on it holds only near it.
        chosen = self._guarded_start() if self.memorised else self._start_judged_on_line()
        return replace(chosen, lr=SLOW_LR) if chosen.lr == "auto" else chosen

    def _random_start(self) -> PathSettings:
        """Wen et al.'s stop and random head. Their variance would swamp a linear head's trained rows."""
        trained = [self._endpoints.end[name][mask] for name, mask in self._rows.items()]
        matrices = [rows.flatten() for rows in trained if rows.ndim > 1]
        if self._settings.head_start == "auto" and matrices:
            size = RANDOM_HEAD_SIZE * torch.cat(matrices).square().mean().sqrt().item()
            self._settings = replace(self._settings, head_start="normal", head_scale=size)
        return self._guarded_start()

    def _guarded_start(self) -> PathSettings:
        head = "trained" if self._settings.head_start == "auto" else self._settings.head_start
        self._start_head(head)
        return replace(self._settings, head_start=head, switch_point=self._stops[0])

    def _start_judged_on_line(self) -> PathSettings:
        settings, endpoints = self._settings, self._endpoints
        heads = HEAD_STARTS[: 2 if self._rows else 1]
        heads = heads if settings.head_start == "auto" else (settings.head_start,)
        candidates = self._places if settings.switch_point == "auto" else (settings.switch_point,)
        if len(heads) * len(candidates) == 1:
            self._start_head(heads[0])
            return replace(settings, head_start=heads[0], switch_point=candidates[0])
        starts, scores = {}, {}
        for head in heads:
            self._start_head(head)
            starts[head] = endpoints.start
            for at in self._shown(candidates):
                endpoints.load_on_line(at)
                is_known = (head, at) in self._halfway
                scores[head, at] = self._halfway[head, at] if is_known else self._probes.scores()
        head, best = max(scores, key=lambda option: scores[option].mean().item())
        endpoints.start = starts[head]
        if settings.stays_on_line(settings.epoch_count):
            self._on_line = {at: scores[head, at] for at in candidates}
        return replace(settings, head_start=head, switch_point=best)

    def choose_stop(self, path: Path) -> float:
        """Give the model an average on the path, or else its end. Returns that λ."""

        def load(at: float) -> None:
            # The same noise again when the winner is loaded.
            with restored_randomness():
                fitting.load_ensemble(path, self._endpoints, replace(self._settings, switch_point=at))

        def scores(at: float) -> Tensor:
            if at in self._on_line:
                return self._on_line[at]
            load(at)
            return self._probes.scores()

        if self.crosses_ridge or self.memorised:
            allowance = RANDOM_HEAD_ALLOWANCE if self._is_random else ALLOWANCE
            best = next((at for at in self._shown(self._stops) if self._cost(scores(at)) <= allowance), None)
        else:
            gains = [scores(at) - self._at_end for at in self._shown(self._places)]
            best = clear_winner(self._places, gains)
        if best is None:
            self._endpoints.load_end()
            return 1.0
        load(best)
        return best

    def _cost(self, scores: Tensor) -> float:
        """Memorised old classes get no credit for more than they scored at the start."""
        shares = self._probes.shares
        (old, new), (old_at_end, new_at_end) = shares(scores), shares(self._at_end)
        old_cost = max(shares(self._at_start)[0] - old, 0) if self.memorised else old_at_end - old
        return new_at_end - new + old_cost

    def _shown(self, places: Iterable[Option]) -> Iterable[Option]:
        return with_progress(places, "EOPC probes", self._progress)

    def _start_head(self, rule: HeadStart) -> None:
        scale = self._settings.head_scale
        self._endpoints.start = with_new_rows(self._previous, self._endpoints, self._rows, rule, scale)


def clear_winner(options: Sequence[Option], gains: Sequence[Tensor]) -> Option | None:
    """The one with the largest mean gain, if that is more than its standard error."""
    option, gain = max(zip(options, gains, strict=True), key=lambda pair: pair[1].mean().item())
    return option if gain.mean() > standard_error(gain) else None


def standard_error(values: Tensor) -> float:
    return values.std().item() / math.sqrt(len(values))
