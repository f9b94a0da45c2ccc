"""Each fault of Avalanche 0.6.0 that we work around, and that the way round it holds."""

import copy
import subprocess
import sys
import warnings

import pytest
import torch
from avalanche.benchmarks import benchmark_with_validation_stream
from avalanche.models import FeatureExtractorModel
from avalanche.training import JointTraining, Naive, Replay, SynapticIntelligence
from torch import nn

from avalanche_subspace.core.adapters import independent_copy
from avalanche_subspace.hosts.avalanche import faults
from avalanche_subspace.hosts.avalanche.weights import AvalancheWeights
from avalanche_subspace.models import MultiHeadMLP
from tests.helpers import SIZE, Hooks, network, split_blobs, strategy_for

SAVE = """
import io, torch
from avalanche.checkpointing import save_checkpoint
from avalanche.training import AGEM, MIR, Naive
from tests.helpers import network, split_blobs, strategy_for

def outcome(kind, **options):
    strategy = strategy_for(network(), [], kind, **options)
    strategy.train(split_blobs().train_stream[:2])
    try:
        save_checkpoint(strategy, io.BytesIO())
    except Exception:
        return "fails"
    return "saves"

def outcomes():
    print(outcome(Naive), outcome(AGEM, patterns_per_exp=10), outcome(MIR, mem_size=40, subsample=10))

outcomes()
from avalanche_subspace import EOPCPlugin
outcomes()
"""


def test_checkpoints_fail_until_a_plugin_is_imported():
    printed = subprocess.check_output([sys.executable, "-W", "ignore", "-c", SAVE], text=True)
    before, after = (line.split() for line in printed.splitlines())
    assert before[1:] == ["fails"] * 2
    assert after == ["saves"] * 3


def test_synaptic_intelligence_is_naive_until_repaired():
    def second_move(kind, **options):
        torch.manual_seed(0)
        strategy, weights = strategy_for(network(), [], kind, **options), []
        for experience in split_blobs().train_stream[:2]:
            strategy.train(experience)
            weights.append(nn.utils.parameters_to_vector(strategy.model.parameters()).detach())
        return torch.dist(*weights)

    free = second_move(Naive)
    assert second_move(SynapticIntelligence, si_lambda=5000) == free
    with faults.working_synaptic_intelligence():
        assert second_move(SynapticIntelligence, si_lambda=0) == free
        assert second_move(SynapticIntelligence, si_lambda=5000) < 0.8 * free


def test_a_model_that_keeps_its_features_can_be_copied():
    model = FeatureExtractorModel(nn.Linear(2, 2), nn.Linear(2, 2))
    logits = model(torch.ones(1, 2))
    with pytest.raises(RuntimeError):
        copy.deepcopy(model)
    assert torch.equal(independent_copy(model)(torch.ones(1, 2)), logits)


def test_the_copy_of_a_compiled_model_runs_on_its_own_weights():
    model, x = torch.compile(nn.Sequential(nn.Linear(2, 2)), backend="eager"), torch.ones(1, 2)
    copied, logits = independent_copy(model), model(x)
    nn.init.zeros_(next(model.parameters()))
    assert torch.equal(copied(x), logits)


@pytest.mark.parametrize(("requested", "evaluations"), [(False, 2), (True, 3)])
def test_the_final_evaluation_is_skipped_unless_requested(requested, evaluations):
    calls = []
    hooks = Hooks(
        after_eval=calls.append, after_training_exp=faults.request_final_evaluation if requested else id
    )
    strategy_for(network(), [hooks], eval_every=1).train(split_blobs().train_stream[0])
    assert len(calls) == evaluations


def test_a_plugin_moves_ahead_of_the_evaluation_and_no_hook_is_lost():
    calls = []
    first, last = (
        Hooks(before_training=lambda _, name=name: calls.append(name)) for name in ("first", "last")
    )
    late = Hooks(before_training=lambda strategy: faults.run_before_consumers(strategy, late))
    strategy = strategy_for(network(), [first])
    strategy.plugins += [late, last]
    strategy.train(split_blobs().train_stream[0])
    assert strategy.plugins[:3] == [first, late, strategy.evaluator]
    assert calls == ["first", "last"]


def test_a_cosine_head_keeps_one_name():
    strategy, names = strategy_for(network("cosine"), []), []
    for experience in split_blobs().train_stream[:2]:
        strategy.train(experience)
        blocks = {name: parameter[None] for name, parameter in strategy.model.named_parameters()}
        names.append((set(blocks), set(AvalancheWeights(strategy.model).by_group(blocks, dim=1))))
    assert names[0][0] != names[1][0]
    assert names[0][1] == names[1][1]


def test_task_heads_run_under_autocast():
    model, inputs = MultiHeadMLP(input_size=SIZE), (torch.ones(2, SIZE), torch.zeros(2, dtype=torch.long))
    with torch.autocast("cpu"):
        with pytest.raises(RuntimeError):
            model(*inputs)
        faults.keep_heads_in_float32(model)
        assert model(*inputs).dtype == torch.float32


def test_joint_training_keeps_its_loader_until_released():
    strategy = strategy_for(network(), [], JointTraining)
    strategy.train(split_blobs().train_stream)
    assert len(strategy.dataloader) > 0
    faults.release_training_data(strategy)
    assert len(strategy.dataloader) == 0


def test_a_smaller_experience_keeps_its_task_labels():
    benchmark = split_blobs(tasks=True)
    assert not hasattr(benchmark_with_validation_stream(benchmark, 0.5).train_stream[1], "task_labels")
    experience = benchmark.train_stream[1]
    smaller = faults.with_dataset(experience, experience.dataset.subset([0, 1]))
    assert (smaller.task_labels, len(smaller.dataset), len(experience.dataset)) == ([1], 2, 40)


def test_deprecation_notices_override_filters_and_are_dropped():
    def train():
        strategy_for(network(), [], Replay).train(split_blobs().train_stream[0])

    with warnings.catch_warnings():
        shown = []
        warnings.showwarning = lambda _, category, *__: shown.append(category)
        warnings.simplefilter("ignore", DeprecationWarning)
        with faults.without_deprecation_notices():
            train()
        assert DeprecationWarning not in shown
        train()
        assert DeprecationWarning in shown
