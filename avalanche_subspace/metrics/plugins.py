"""The summaries as Avalanche metrics, plotted against the experience."""

from statistics import fmean
from typing import Any

from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.training import JointTraining

from avalanche_subspace.core.state import PlainState, StateDict
from avalanche_subspace.metrics.formulas import Matrix, max_forgetting, seen_accuracies


class _MatrixMetric(PlainState, PluginMetric[float | None]):
    """Keeps an accuracy matrix for each stream. The last evaluation in an experience is its row."""

    NAME: str

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self._trained: list[int] = []
        # stream → row → experience → [correct, total]
        self._counts: dict[str, dict[int, dict[int, list[int]]]] = {}
        self._stream = ""

    def before_training_exp(self, strategy: Any) -> None:
        if not isinstance(strategy, JointTraining):
            self._trained.append(strategy.experience.current_experience)

    def before_eval_exp(self, strategy: Any) -> None:
        self._stream = strategy.experience.origin_stream.name
        self._row()[strategy.experience.current_experience] = [0, 0]

    def after_eval_iteration(self, strategy: Any) -> None:
        counts = self._row()[strategy.experience.current_experience]
        counts[0] += int((strategy.mb_output.argmax(dim=1) == strategy.mb_y).sum())
        counts[1] += len(strategy.mb_y)

    def after_eval(self, strategy: Any) -> list[MetricValue]:
        value = self.result()
        name = f"{self.NAME}/eval_phase/{self._stream}_stream"
        return [] if value is None else [MetricValue(self, name, value, len(self._trained) - 1)]

    def result(self) -> float | None:
        """None until every experience so far has been evaluated, after itself and each later one."""
        rows = [self._counts.get(self._stream, {}).get(i, {}) for i in range(len(self._trained))]
        if not rows or any(seen not in row for i, row in enumerate(rows) for seen in self._trained[: i + 1]):
            return None
        cells = [[row.get(experience, [0, 1]) for experience in self._trained] for row in rows]
        matrix = [[correct / total for correct, total in row] for row in cells]
        return self._summarise(matrix, [total for _, total in cells[-1]])

    def _summarise(self, matrix: Matrix, sizes: list[int]) -> float | None:
        raise NotImplementedError

    def _row(self) -> dict[int, list[int]]:
        return self._counts.setdefault(self._stream, {}).setdefault(len(self._trained) - 1, {})

    def _save(self) -> StateDict:
        return {"trained": self._trained, "counts": self._counts, "stream": self._stream}

    def _load(self, data: StateDict) -> None:
        self._trained, self._counts, self._stream = data["trained"], data["counts"], data["stream"]


class MaxForgetting(_MatrixMetric):
    """The mean, over all experiences but the latest, of the best earlier accuracy minus the current one.

    Avalanche's own forgetting starts from the accuracy just after learning, not from the best.
    """

    NAME = "MaxForgetting"

    def _summarise(self, matrix: Matrix, sizes: list[int]) -> float | None:
        return max_forgetting(matrix)


class AverageIncrementalAccuracy(_MatrixMetric):
    """The mean, over the experiences so far, of the accuracy on all samples seen by then."""

    NAME = "AverageIncrementalAccuracy"

    def _summarise(self, matrix: Matrix, sizes: list[int]) -> float | None:
        return fmean(seen_accuracies(matrix, sizes))
