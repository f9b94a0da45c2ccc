import math
import pickle

import pytest
import torch
from avalanche.training import DER, ER_ACE, ICaRL, Replay

from avalanche_subspace import EOPCPlugin
from tests.helpers import Hooks, logged, network, split_blobs, strategy_for, weights


def costs(kind, epochs, **options):
    """Of the second experience's training and of EOPC, as a hook on the first layer counts them."""
    model, counts, plugin = network(), [0], EOPCPlugin(progress=False, **options)

    def count(module, inputs, output):
        counts[-1] += len(output)
        if output.requires_grad:
            output.register_hook(lambda gradient: counts.__setitem__(-1, counts[-1] + 2 * len(gradient)))

    def counted(*arguments, own=plugin.after_training_exp, **kwargs):
        counts.append(0)
        own(*arguments, **kwargs)
        counts.append(0)

    plugin.after_training_exp = counted
    model[0].register_forward_hook(count)
    strategy = strategy_for(model, [plugin], kind, train_epochs=epochs)
    strategy.train(split_blobs().train_stream[:2])
    return counts[2], counts[3], strategy


@pytest.mark.parametrize("kind", [Replay, DER, ER_ACE, ICaRL])
@pytest.mark.parametrize("epochs", [15, 80])
def test_it_costs_at_most_a_third_of_the_training(kind, epochs):
    training, eopc, strategy = costs(kind, epochs)
    assert 0 < eopc <= training / 3
    assert logged(strategy, "EOPC/probes")[1] > 0


def test_a_larger_budget_pays_for_a_fit():
    training, eopc, strategy = costs(Replay, 15, budget=8)
    assert training < eopc <= 8 * training
    assert logged(strategy, "EOPC/epochs")[1] == len(logged(strategy, "EOPC/loss")) > 0


def test_after_too_short_a_training_it_says_that_it_stands_aside():
    trained = []
    keep = Hooks(after_training_exp=lambda strategy: trained.append(weights(strategy.model)))
    strategy = strategy_for(network(), [keep, EOPCPlugin(progress=False)], Replay, train_epochs=1)
    with pytest.warns(UserWarning, match="left the strategy's weights as they were"):
        strategy.train(split_blobs().train_stream[:2])
    assert torch.equal(weights(strategy.model), trained[-1])
    assert logged(strategy, "EOPC/switch_point")[1] == 1


@pytest.mark.parametrize("options", [{"switch_point": 0.5}, {"family": "chain"}, {"budget": math.inf}])
def test_what_is_asked_for_happens_after_any_training(options):
    _, _, strategy = costs(Replay, 1, **options)
    moved = logged(strategy, "EOPC/relative_weight_change")[1] > 0
    assert moved if "switch_point" in options else logged(strategy, "EOPC/probes")[1] > 0
    assert ("EOPC/loss" in strategy.evaluator.get_all_metrics()) == ("switch_point" not in options)


def test_a_checkpoint_within_an_experience_keeps_the_count():
    plugin, copies = EOPCPlugin(progress=False), []
    copy = Hooks(after_training_epoch=lambda _: copies.append(pickle.loads(pickle.dumps(plugin))))
    stream = split_blobs().train_stream
    strategy_for(network(), [plugin, copy], Replay, train_epochs=2).train(stream[0])
    assert [each._trained for each in copies] == [len(stream[0].dataset), 2 * len(stream[0].dataset)]


def test_a_plugin_stored_before_there_was_a_budget_has_no_limit():
    state = EOPCPlugin(epochs=3).__getstate__()
    del state["settings"]["budget"], state["data"]["trained"]
    (plugin := EOPCPlugin()).__setstate__(state)
    assert (plugin.budget, plugin.epochs) == (math.inf, 3)
