import pytest
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import JointTraining
from avalanche.training.plugins import EvaluationPlugin

from avalanche_subspace.experiments.run.recording import figures_of
from avalanche_subspace.metrics import AverageIncrementalAccuracy, MaxForgetting
from tests.helpers import logged, network, split_blobs, strategy_for


def test_the_formulas_on_a_worked_example():
    matrix = [[0.8, 0.0, 0.0], [0.9, 0.6, 0.1], [0.5, 0.7, 1.0]]
    figures = figures_of(matrix, [50, 10, 10])
    assert figures["average_accuracy"] == pytest.approx(2.2 / 3)
    assert figures["average_incremental_accuracy"] == pytest.approx((0.8 + 51 / 60 + 42 / 70) / 3)
    assert figures["average_max_forgetting"] == pytest.approx((0.4 - 0.1) / 2)


@pytest.mark.parametrize("eval_every", [-1, 0, 2])
def test_the_metrics_follow_avalanches_own_accuracies(eval_every):
    benchmark = split_blobs(per_exp_classes={0: 4})
    evaluator = EvaluationPlugin(
        MaxForgetting(), AverageIncrementalAccuracy(), accuracy_metrics(experience=True)
    )
    strategy = strategy_for(network(), [], evaluator=evaluator, eval_every=eval_every, train_epochs=2, lr=0.3)
    rows = []
    for experience in benchmark.train_stream:
        strategy.train(experience, eval_streams=[benchmark.test_stream])
        strategy.eval(benchmark.train_stream)
        metrics = strategy.eval(benchmark.test_stream)
        rows.append([metrics[f"Top1_Acc_Exp/eval_phase/test_stream/Task000/Exp00{j}"] for j in range(3)])
    a, b, c = rows
    incremental = (a[0] + (4 * b[0] + b[1]) / 5 + (4 * c[0] + c[1] + c[2]) / 6) / 3
    forgetting = {1: a[0] - b[0], 2: (max(a[0], b[0]) - c[0] + max(a[1], b[1]) - c[1]) / 2}
    assert logged(strategy, "AverageIncrementalAccuracy/eval_phase/test_stream")[2] == pytest.approx(
        incremental
    )
    assert logged(strategy, "MaxForgetting/eval_phase/test_stream") == pytest.approx(forgetting)


def test_joint_training_has_neither():
    benchmark, evaluator = split_blobs(), EvaluationPlugin(MaxForgetting(), AverageIncrementalAccuracy())
    strategy = strategy_for(network(), [], JointTraining, evaluator=evaluator)
    strategy.train(benchmark.train_stream)
    assert strategy.eval(benchmark.test_stream) == {}
