import pytest
import torch
from avalanche.training import LwF, Replay

from avalanche_subspace import ConsolidationPlugin, GaussianHeadPlugin, SubspaceProtectionPlugin
from tests.experiments.helpers import result, run_here
from tests.experiments.test_load_model import POD, SHORT, assert_gives_the_reported_accuracy
from tests.helpers import Hooks, all_samples, network, seed_everything, split_blobs, strategy_for, weights

ACCURACY = "Top1_Acc_Stream/eval_phase/test_stream/Task000"


def trained(plugins, head="growing", *arguments, experiences=3, **options):
    seed_everything()
    strategy = strategy_for(network(head, width=16), plugins, *arguments, train_epochs=5, **options)
    strategy.train(split_blobs(order=(4, 1, 5, 0, 3, 2)).train_stream[:experiences])
    return strategy


@pytest.mark.parametrize("head", ["fixed", "growing", "cosine"])
@pytest.mark.parametrize("holder", [ConsolidationPlugin, SubspaceProtectionPlugin])
def test_new_classes_are_learned_in_either_order_of_the_plugins(head, holder, device):
    first, second = (
        trained([holder(), GaussianHeadPlugin()][::order], head, device=device, lr=1.0) for order in (1, -1)
    )
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), atol=0, rtol=0)
    test = split_blobs().test_stream
    assert first.eval(test)[ACCURACY] > 0.9 > 0.7 > trained([], head, lr=1.0).eval(test)[ACCURACY]


def test_only_seen_classes_are_predicted_and_old_rows_are_not_pushed_away():
    rows = []
    strategy = trained(
        [
            GaussianHeadPlugin(),
            Hooks(after_training_exp=lambda s: rows.append(s.model[-1].weight[4].clone())),
        ],
        "fixed",
        experiences=2,
    )
    x = torch.cat([all_samples(experience.dataset)[0] for experience in split_blobs().test_stream])
    assert set(strategy.model.eval()(x).argmax(dim=1).tolist()) == {4, 1, 5, 0}
    assert torch.equal(*rows)


def test_replay_trains_as_it_would_and_a_teacher_keeps_its_own_head():
    assert torch.equal(
        *(weights(trained(plugins, "growing", Replay).model) for plugins in ([], [GaussianHeadPlugin()]))
    )
    strategy = trained([GaussianHeadPlugin()], "growing", LwF, alpha=1, temperature=2)
    [teacher] = [plugin.lwf.prev_model for plugin in strategy.plugins if hasattr(plugin, "lwf")]
    assert not teacher[-1].gaussians.is_live and strategy.model[-1].gaussians.is_live


@pytest.mark.parametrize(
    "strategy", [{"type": "Naive"}, {"type": "ICaRL", "memory_size": 20}, {"type": "PODNet"} | SHORT], ids=str
)
def test_the_runner_and_load_model_give_its_predictions(tmp_path, strategy):
    method = {"strategy": strategy, "plugins": ["GaussianHeadPlugin", "ConsolidationPlugin"]}
    folder = run_here(tmp_path, methods={"a": method}, **POD if strategy["type"] == "PODNet" else {})
    assert_gives_the_reported_accuracy(folder, tmp_path / "config.yml")
    assert min(result(folder.path)["accuracy_matrix"][-1]) > 0.3
