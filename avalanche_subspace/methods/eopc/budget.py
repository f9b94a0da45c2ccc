"""Dividing EOPC's compute budget between validation and the epochs of the fit.

Costs are counted in forward passes of one sample, and not timed, so that a run can be repeated.
"""

from dataclasses import dataclass
from typing import NamedTuple

from avalanche_subspace.paths.settings import PathSettings


class _SwitchPointSearch(NamedTuple):
    """Candidate switch points, and the validation samples that it takes to tell them apart."""

    candidates: tuple[float, ...]
    min_samples: int


ALL_CANDIDATES = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)
_FULL_SEARCH = _SwitchPointSearch(ALL_CANDIDATES, min_samples=500)
_COARSE_SEARCH = _SwitchPointSearch((0.9, 0.8, 0.6), min_samples=200)
_SINGLE_CHECK = _SwitchPointSearch((0.85,), min_samples=32)

# This bounds the cost of validation when the budget is large or unlimited.
MAX_VALIDATION_SAMPLES = 2000
# A good switch point gains more than the fit, so the fit gets only what is left after this many samples.
_VALIDATION_SAMPLES_BEFORE_FIT = 700
# The number of epochs that Wen et al. use.
MAX_EPOCHS = 20
# Finding the head and its new rows takes a few passes over a small batch, and the weights are copied.
_SETUP_COST = 352
# A validation sample costs more than its pass: it is blended and scored, and each candidate is loaded.
_VALIDATION_SAMPLE_COST = 1.4
# The accuracy on the memory is only logged, so each of its two passes gets just this share of the budget.
_ACCURACY_SHARE = 1 / 8
# Even the smallest budget logs that accuracy on a few old and new samples.
_MIN_ACCURACY_SAMPLES = 8


@dataclass(frozen=True)
class BudgetPlan:
    """The work that the budget pays for.

    Attributes:
        candidates: the switch points to choose among. There are none if the budget allows no choice.
        validation_samples: the number of samples that the choices are made on.
        epochs: the epochs of the fit.
        accuracy_samples: the number of exemplars that the logged accuracies are measured on.
    """

    candidates: tuple[float, ...]
    validation_samples: int
    epochs: int
    accuracy_samples: int


def plan(
    settings: PathSettings,
    trained_samples: int,
    changed_share: float,
    memory_size: int,
    by_nearest_mean: bool,
) -> BudgetPlan:
    """Choose the epochs and the largest search for a switch point that ``settings.budget`` pays for.

    Args:
        settings: the settings, some of which may be ``"auto"``.
        trained_samples: the samples that the experience trained on, over all its epochs.
        changed_share: the share of the weights that this training changed.
        memory_size: the number of exemplars.
        by_nearest_mean: whether each validation pass also needs a pass over the memory, for the class means.
    """
    # A backward pass through all the weights costs two forward passes.
    step_cost = 1 + 2 * changed_share
    stages = 2 if settings.family == "simplex" else 1
    teacher_passes = 2 if settings.feature_weight else 0
    epoch_cost = stages * memory_size * (settings.points * step_cost + teacher_passes)
    class_means_cost = memory_size if by_nearest_mean else 0

    epochs = 0 if settings.epochs == "auto" or not settings.is_fitted else settings.epochs
    # A path that the user asked for is always built and searched, however short the training was.
    is_path_requested = epochs > 0 or settings.family == "curvature"
    available = settings.budget * max(trained_samples, 1) * step_cost - _SETUP_COST
    available = max(available, epochs * epoch_cost)

    has_auto_setting = "auto" in (settings.switch_point, settings.head_start, settings.epochs)
    if is_path_requested or not has_auto_setting:
        accuracy_samples = memory_size
    else:
        accuracy_samples = int(min(memory_size, max(available * _ACCURACY_SHARE, _MIN_ACCURACY_SAMPLES)))
    available -= 2 * accuracy_samples

    if settings.epochs == "auto" and settings.is_fitted:
        pass_cost = _VALIDATION_SAMPLES_BEFORE_FIT * _VALIDATION_SAMPLE_COST + class_means_cost
        spare = available - _validation_passes(settings, ALL_CANDIDATES, leaves_line=True) * pass_cost
        epochs = int(min(max(spare / epoch_cost, 0), MAX_EPOCHS))
        available -= epochs * epoch_cost

    for search in (_FULL_SEARCH, _COARSE_SEARCH, _SINGLE_CHECK):
        passes = _validation_passes(
            settings, search.candidates, leaves_line=not settings.stays_on_line(epochs)
        )
        affordable: float = MAX_VALIDATION_SAMPLES
        if passes:
            affordable = (available / passes - class_means_cost) / _VALIDATION_SAMPLE_COST
        if affordable >= search.min_samples:
            samples = int(min(affordable, MAX_VALIDATION_SAMPLES))
            return BudgetPlan(search.candidates, samples, epochs, accuracy_samples)
    if is_path_requested:
        return BudgetPlan(_COARSE_SEARCH.candidates, _COARSE_SEARCH.min_samples, epochs, accuracy_samples)
    return BudgetPlan((), 0, epochs, accuracy_samples)


def _validation_passes(settings: PathSettings, candidates: tuple[float, ...], *, leaves_line: bool) -> int:
    """The passes over the validation samples to reserve for the ``"auto"`` choices."""
    if settings.switch_point != "auto":
        return 3 if settings.head_start == "auto" else 0
    # Each candidate is scored on the line for each head, and again on the path if that leaves the line.
    passes_per_candidate = 2 if settings.head_start == "auto" else 1
    if leaves_line:
        passes_per_candidate += 1
    endpoint_passes = 2
    return endpoint_passes + len(candidates) * passes_per_candidate
