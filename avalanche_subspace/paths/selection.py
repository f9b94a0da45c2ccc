"""Choose how the new head starts and where on the path to stop."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from torch import Tensor

from avalanche_subspace._isolation import restored_randomness
from avalanche_subspace._progress import with_progress
from avalanche_subspace.paths import fitting
from avalanche_subspace.paths.base import Path
from avalanche_subspace.paths.ends import Ends
from avalanche_subspace.paths.settings import HeadStart, PathSettings

Option = TypeVar("Option")

PLACES = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)
HEAD_STARTS: tuple[HeadStart, ...] = ("trained", "previous")
# Where memorised probes cannot say, the stops in order of preference, and the score that one may cost.
EARLY_PLACES = (0.6, 0.7, 0.8, 0.9)
EARLY_ALLOWANCE = 0.015
# A model that gets fewer of its old exemplars right has not memorised them, let alone their probes.
MEMORISED_ACCURACY = 0.8


@dataclass(frozen=True)
class Probes:
    """``scores`` gives the live model's score on each of the same samples, at every call."""

    scores: Callable[[], Tensor]
    is_old: Tensor
    by_nearest_mean: bool = False
    old_exemplar_accuracy: float = 1.0

    def shares(self) -> tuple[float, float]:
        """What the old and the new classes add to the mean score."""
        scores = self.scores()
        return (scores * self.is_old).mean().item(), (scores * ~self.is_old).mean().item()


class Selection:
    """Settles what ``settings`` leaves at ``"auto"``. Only new classes use the ``rows``."""

    def __init__(
        self,
        ends: Ends,
        rows: Mapping[str, Tensor],
        settings: PathSettings,
        probes: Probes,
        progress: bool = False,
    ) -> None:
        self._progress = progress
        self._ends, self._rows, self._settings, self._probes = ends, rows, settings, probes
        self._previous = dict(ends.start)
        self.memorised = False
        # The new classes' means take old probes from the start, which has not learned to keep them apart.
        may_be_memorised = not probes.by_nearest_mean and probes.old_exemplar_accuracy >= MEMORISED_ACCURACY
        if settings.switch_point == "auto" and may_be_memorised:
            self._start_head("trained")
            ends.load_start()
            self._old_at_start, _ = probes.shares()
            ends.load_end()
            old_at_end, self._new_at_end = probes.shares()
            # Learning other classes does not improve the old ones. Rehearsal has taught their exemplars.
            self.memorised = old_at_end > self._old_at_start

    def choose_start(self) -> PathSettings:
        """The settings of the fit, judged on the straight line. The path's start gets that head."""
        settings, ends = self._settings, self._ends
        heads = HEAD_STARTS[: 2 if self._rows and not self.memorised else 1]
        heads = heads if settings.head_start == "auto" else (settings.head_start,)
        places = EARLY_PLACES[:1] if self.memorised else PLACES
        candidates = places if settings.switch_point == "auto" else (settings.switch_point,)
        starts, merits, compared = {}, {}, len(heads) * len(candidates) > 1
        for head in heads:
            self._start_head(head)
            starts[head], line = ends.start, fitting.straight_line(ends)
            for at in self._shown(candidates):
                ends.load(line.point(at), at)
                merits[head, at] = self._probes.scores().mean().item() if compared else 0.0
        head, at = max(merits, key=merits.__getitem__)
        ends.start = starts[head]
        return replace(settings, head_start=head, switch_point=at)

    def choose_stop(self, path: Path) -> float:
        """Give the model an average on the path, or else its end. Returns that λ."""

        def load(at: float) -> None:
            # The same noise again when the winner is loaded.
            with restored_randomness():
                fitting.load_ensemble(path, self._ends, replace(self._settings, switch_point=at))

        best = self._earliest_affordable(load) if self.memorised else self._best_scoring(load)
        if best is None:
            self._ends.load_end()
            return 1.0
        load(best)
        return best

    def _best_scoring(self, load: Callable[[float], None]) -> float | None:
        self._ends.load_end()
        at_end, gains = self._probes.scores(), []
        for at in self._shown(PLACES):
            load(at)
            gains.append(self._probes.scores() - at_end)
        return clear_winner(PLACES, gains)

    def _earliest_affordable(self, load: Callable[[float], None]) -> float | None:
        """The old classes get no credit for more than they scored at the start."""
        for at in self._shown(EARLY_PLACES):
            load(at)
            old, new = self._probes.shares()
            if max(self._old_at_start - old, 0) + self._new_at_end - new <= EARLY_ALLOWANCE:
                return at
        return None

    def _shown(self, places: Iterable[Option]) -> Iterable[Option]:
        return with_progress(places, "EOPC probes", self._progress)

    def _start_head(self, rule: HeadStart) -> None:
        self._ends.start = {
            name: start.clone() if name in self._rows else start for name, start in self._previous.items()
        }
        self._ends.start_new_rows(self._rows, rule, self._settings.head_scale)


def clear_winner(options: Sequence[Option], gains: Sequence[Tensor]) -> Option | None:
    """The one with the largest mean gain, if that is more than its standard error."""
    option, gain = max(zip(options, gains, strict=True), key=lambda pair: pair[1].mean().item())
    return option if gain.mean() > gain.std() / len(gain) ** 0.5 else None
