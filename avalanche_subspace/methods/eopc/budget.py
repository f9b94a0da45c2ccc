"""Fit EOPC's probes and epochs into a share of the training's cost.

Costs are counted in forward passes of one sample, and not timed, so that a run can be repeated.
"""

from dataclasses import dataclass

from avalanche_subspace.paths.settings import PathSettings

PLACES = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)
# Fewer stops to choose among, each with the number of probes that it takes to tell them apart.
_SEARCHES = ((PLACES, 500), ((0.9, 0.8, 0.6), 200), ((0.85,), 32))
MOST_PROBES = 2000
# The stop earns more than the fit, so the fit gets only what is left after this many probes.
_PROBES_BEFORE_THE_FIT = 700
MOST_EPOCHS = 20
# Finding the head and its new rows takes a few passes over a small batch, and the weights are copied.
_SETTING_UP = 352
_LEAST_MEASURED = 8
# A probe costs more than its pass, since it is blended and scored, and each stop's weights are loaded.
_PROBE = 1.4


@dataclass(frozen=True)
class BudgetPlan:
    """With no ``places``, nothing can be chosen. The memory's accuracy is that on ``measured`` samples."""

    places: tuple[float, ...]
    probes: int
    epochs: int
    measured: int


def plan(settings: PathSettings, trained: int, moving: float, size: int, by_nearest_mean: bool) -> BudgetPlan:
    """
    Args:
        trained: the samples that the experience trained on, counted each time.
        moving: the share of the weights that it changed. A backward pass through all costs two forward ones.
        size: the samples of the memory.
        by_nearest_mean: whether a pass over the probes needs one over the memory.
    """
    step = 1 + 2 * moving
    stages = 1 + (settings.family == "simplex")
    epoch = stages * size * (settings.points * step + 2 * bool(settings.feature_weight))
    epochs = 0 if settings.epochs == "auto" or not settings.is_fitted else settings.epochs
    # Whoever asks for a fit gets it, and a stop on it, however short the training was.
    is_asked_for = epochs > 0 or settings.family == "curvature"
    allowed = max(settings.budget * max(trained, 1) * step - _SETTING_UP, epochs * epoch)
    is_whole = is_asked_for or "auto" not in (settings.switch_point, settings.head_start, settings.epochs)
    measured = size if is_whole else int(min(size, max(allowed / 8, _LEAST_MEASURED)))
    allowed -= 2 * measured

    def passes(places: tuple[float, ...], is_bent: bool) -> int:
        heads = 2 if settings.head_start == "auto" else 1
        if settings.switch_point != "auto":
            return 3 * (heads - 1)
        return 2 + len(places) * (heads + is_bent)

    for_means = size * by_nearest_mean
    if settings.epochs == "auto" and settings.is_fitted:
        spare = allowed - passes(PLACES, True) * (_PROBES_BEFORE_THE_FIT * _PROBE + for_means)
        epochs = int(min(max(spare / epoch, 0), MOST_EPOCHS))
        allowed -= epochs * epoch
    for places, least in _SEARCHES:
        count = passes(places, not settings.stays_on_line(epochs))
        if (probes := (allowed / count - for_means) / _PROBE if count else MOST_PROBES) >= least:
            return BudgetPlan(places, int(min(probes, MOST_PROBES)), epochs, measured)
    return (
        BudgetPlan(*_SEARCHES[1], epochs, measured) if is_asked_for else BudgetPlan((), 0, epochs, measured)
    )
