"""What the JSON files of an output folder hold. Accuracies are fractions."""

from typing import Any, NotRequired, TypedDict

# A grid's values at one point, by dotted key.
Point = dict[str, Any]


class Figures(TypedDict):
    """Those of one classifier on one stream.

    Attributes:
        accuracy_matrix: row i has each experience's accuracy after experience i. Joint training has one row.
        test_sizes: each experience's number of samples.
        average_accuracy: the plain mean of the last row.
        average_incremental_accuracy: the mean, over rows, of the accuracy on all samples seen so far. It is
            null for joint training.
        average_max_forgetting: the mean, over all experiences but the last, of the best accuracy before the
            last row minus the final one. It is 0 for joint training, and null with one test experience.
    """

    accuracy_matrix: list[list[float]]
    test_sizes: list[int]
    average_accuracy: float
    average_incremental_accuracy: float | None
    average_max_forgetting: float | None
    final_accuracy: NotRequired[float]
    learning_accuracy: NotRequired[float | None]


class Hardware(TypedDict):
    device: str
    processor: str
    threads: int
    processes: int
    precision: NotRequired[str]


class Origin(TypedDict):
    versions: dict[str, str]
    commit: str | None
    hardware: Hardware


class Result(Figures, Origin):
    """``result.json``: the figures on the test set, the ``versions``, ``commit`` and ``hardware``, and these.

    Attributes:
        method: the method's name.
        seed: the training seed.
        order: the value from ``orders``, or null.
        stored_bytes: what the method keeps after the last experience, besides the model and the optimiser.
            Images count one byte for each value.
        grid: this grid point's values.
        seconds: the time of training and evaluation, without loading data or saving.
        scenario: such as ``class-incremental``, ``task-incremental`` or ``domain-incremental``.
        forward_transfer: the mean, over all experiences but the first, of the accuracy just before it is
            trained minus the untrained model's. It is null unless it was asked for.
        other_classifiers: the figures of ``training_head`` for iCaRL, whose main ones are nearest-mean,
            and of ``nearest_mean`` or ``classifier`` for PODNet, AANet and DyTox.
        validation: the figures on the held-out samples, or null.
    """

    method: str
    seed: int
    order: int | None
    stored_bytes: int | None
    grid: Point
    seconds: float
    scenario: str | None
    forward_transfer: float | None
    other_classifiers: dict[str, Figures]
    validation: Figures | None


class Curve(TypedDict):
    steps: list[int]
    values: list[float]


class Scalars(TypedDict):
    """The losses and our plugins' tags, and the step at which each experience ended."""

    curves: dict[str, Curve]
    boundaries: list[int]


class Inputs(TypedDict, total=False):
    """Digests of the user's data files, of the streams, and of the user's Python files by module."""

    source: str | None
    data: str
    files: dict[str, str]


class About(TypedDict, total=False):
    """What the report says of the comparison as a whole."""

    name: str
    description: str
    notes: str
    baseline: list[str]
    rank_by: str
    methods: list[str]
    has_search: bool


def changed_files(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Of the modules that both have."""
    return [name for name, digest in now.items() if before.get(name, digest) != digest]
