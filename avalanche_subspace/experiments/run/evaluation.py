"""One row of the accuracy matrix, measured without changing what is trained next."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.models import TrainEvalModel

from avalanche_subspace.core.isolation import private_randomness
from avalanche_subspace.core.parallel import SINGLE_PROCESS, ProcessGroup
from avalanche_subspace.hosts.avalanche.faults import copy_model
from avalanche_subspace.hosts.avalanche.splitting import split

MAIN = "main"


class _Tally(SupervisedPlugin):
    def __init__(self) -> None:
        super().__init__()
        self.rows: dict[str, list[float]] = {}
        self._correct: Counter[str] = Counter()
        self._total = 0

    def after_eval_iteration(self, strategy: Any, **kwargs: Any) -> None:
        scores, model = {MAIN: strategy.mb_output} | getattr(strategy, "other_outputs", {}), strategy.model
        if isinstance(model, TrainEvalModel):
            scores["training_head"] = model.train_classifier(model.feature_extractor(strategy.mb_x))
        for name, logits in scores.items():
            self._correct[name] += int((logits.argmax(dim=1) == strategy.mb_y).sum())
        self._total += len(strategy.mb_y)

    def after_eval_exp(self, strategy: Any, **kwargs: Any) -> None:
        for name, correct in self._correct.items():
            self.rows.setdefault(name, []).append(correct / self._total)
        self._correct, self._total = Counter(), 0


def evaluate(
    strategy: Any, experiences: Sequence[Any], *, logged: bool, process_group: ProcessGroup = SINGLE_PROCESS
) -> dict[str, list[float]]:
    """Each classifier's accuracy on each experience.

    It runs on a copy, since evaluating future experiences grows Avalanche's heads. Only one stream
    may be ``logged``: Avalanche's forgetting metric would mix two.
    """
    model, tally = strategy.model, _Tally()
    strategy.model, strategy.evaluator.active = copy_model(model), logged
    strategy.plugins.append(tally)
    try:
        with private_randomness(0), split(strategy, process_group):
            strategy.eval(experiences)
    finally:
        strategy.plugins.remove(tally)
        strategy.model, strategy.evaluator.active = model, True
    return tally.rows
