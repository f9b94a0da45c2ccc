"""Choose how the new head starts and where on the path to stop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from avalanche_subspace.paths import fitting
from avalanche_subspace.paths.base import Path
from avalanche_subspace.paths.ends import Ends
from avalanche_subspace.paths.settings import HeadStart, PathSettings

# The live model's score on each of the same samples, at every call.
Scores = Callable[[], Tensor]
Option = TypeVar("Option")

PLACES = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)
HEAD_STARTS: tuple[HeadStart, ...] = ("trained", "previous")


def choose_start(
    ends: Ends, rows: Mapping[str, Tensor], settings: PathSettings, scores: Scores
) -> PathSettings:
    """Settle what is ``"auto"`` on the straight line, and start the new ``rows`` accordingly."""
    heads = HEAD_STARTS[: 2 if rows else 1] if settings.head_start == "auto" else (settings.head_start,)
    places = PLACES if settings.switch_point == "auto" else (settings.switch_point,)
    previous, starts, merits = dict(ends.start), {}, {}
    for head in heads:
        ends.start = {name: start.clone() if name in rows else start for name, start in previous.items()}
        ends.start_new_rows(rows, head, settings.head_scale)
        starts[head], line = ends.start, fitting.straight_line(ends)
        for at in places:
            ends.load(line.point(at), at)
            merits[head, at] = scores().mean().item() if len(heads) * len(places) > 1 else 0.0
    head, at = max(merits, key=merits.__getitem__)
    ends.start = starts[head]
    return replace(settings, head_start=head, switch_point=at)


def choose_stop(path: Path, ends: Ends, settings: PathSettings, scores: Scores) -> float:
    """Give the model the best average on the path, or else its end. Returns that λ."""

    def load(at: float) -> None:
        # The same noise again when the winner is loaded.
        with torch.random.fork_rng():
            fitting.load_ensemble(path, ends, replace(settings, switch_point=at))

    ends.load_end()
    at_end, gains = scores(), []
    for at in PLACES:
        load(at)
        gains.append(scores() - at_end)
    best = clear_winner(PLACES, gains)
    if best is None:
        ends.load_end()
        return 1.0
    load(best)
    return best


def clear_winner(options: Sequence[Option], gains: Sequence[Tensor]) -> Option | None:
    """The one with the largest mean gain, if that is more than its standard error."""
    option, gain = max(zip(options, gains, strict=True), key=lambda pair: pair[1].mean().item())
    return option if gain.mean() > gain.std() / len(gain) ** 0.5 else None
