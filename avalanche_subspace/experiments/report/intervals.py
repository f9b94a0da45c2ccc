"""Means, standard deviations and paired confidence intervals over seeds and class orders."""

from collections.abc import Iterable
from statistics import fmean, stdev

from scipy.special import stdtrit

# A class order and a training seed. Runs of two methods are paired if they have the same replicate.
# The order is a label such as "benchmark.seed=1", or is empty if the comparison has only one.
Replicate = tuple[str, int]

# The upper quantile of a two-sided 95 % interval.
_QUANTILE = 0.975


def mean_and_deviation(values: Iterable[float]) -> tuple[float | None, float | None]:
    """Return the mean and the sample standard deviation. Each is None if there are too few values."""
    values = list(values)
    mean = fmean(values) if values else None
    deviation = stdev(values) if len(values) > 1 else None
    return mean, deviation


def paired_difference(
    values: dict[Replicate, float], baseline: dict[Replicate, float]
) -> tuple[float | None, float | None]:
    """Return the mean difference on the common replicates, and the half-width of its 95 % Student interval.

    The seeds of one order are not independent, so with several orders each order's mean counts once.
    """
    by_order: dict[str, list[float]] = {}
    for replicate in sorted(values.keys() & baseline.keys()):
        order, _ = replicate
        by_order.setdefault(order, []).append(values[replicate] - baseline[replicate])
    if len(by_order) > 1:
        differences = [fmean(of_order) for of_order in by_order.values()]
    else:
        differences = next(iter(by_order.values()), [])

    mean, deviation = mean_and_deviation(differences)
    if deviation is None:
        return mean, None
    count = len(differences)
    return mean, float(stdtrit(count - 1, _QUANTILE)) * deviation / count**0.5
