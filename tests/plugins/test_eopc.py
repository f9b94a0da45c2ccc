import copy

import pytest
import torch
import torch.nn.functional as F
from avalanche.benchmarks import ni_benchmark
from avalanche.training import DER, ER_ACE, ICaRL, Naive, Replay
from avalanche.training.plugins import ReplayPlugin
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_subspace import EOPCPlugin
from avalanche_subspace.hosts.avalanche.exemplars import Exemplars, classes_of
from avalanche_subspace.hosts.avalanche.replay import find_forward, find_memory
from avalanche_subspace.hosts.avalanche.strategy import measuring
from avalanche_subspace.methods.eopc.connect import _refuse_ruined
from avalanche_subspace.models import MultiHeadMLP
from avalanche_subspace.paths.settings import RECIPES
from tests.helpers import (
    SIZE,
    Hooks,
    all_samples,
    blobs,
    logged,
    network,
    random_state,
    seed_everything,
    split_blobs,
    strategy_for,
    weights,
)


def eopc(**options):
    fit = {} if options.get("family") == "line" else {"epochs": 2}
    return EOPCPlugin(**fit | {"progress": False, "switch_point": 0.75, "head_start": "trained"} | options)


@pytest.mark.parametrize("kind", [Replay, ICaRL, DER, ER_ACE])
@pytest.mark.parametrize("recipe", ["default", "paper", "code"])
def test_avalanches_replay_strategies_work_as_they_are(kind, recipe, device):
    trained = []
    # The published radius of 6 is for ResNet-32. One draw of that noise in eight ruins this tiny network.
    noise = {} if recipe == "default" else {"radius": 0.5, "ensemble_radius": 0.5}
    plugins = [
        Hooks(after_training_exp=lambda s: trained.append(weights(s.model))),
        eopc(recipe=recipe, head_start=None, **noise),
    ]
    # After one epoch iCaRL is still at chance, where any change may halve its accuracy.
    options = {"device": device, "train_mb_size": 8, "train_epochs": 6 if kind is ICaRL else 1}
    strategy = strategy_for(network("fixed", nn.BatchNorm1d(8)), plugins, kind, **options)
    strategy.train(split_blobs().train_stream)
    change = torch.dist(weights(strategy.model), trained[-1]) / trained[-1].norm()
    assert logged(strategy, "EOPC/relative_weight_change")[2] == pytest.approx(change.item(), rel=1e-4)
    assert change > 1e-3
    assert list(logged(strategy, "EOPC/loss")) == [0, 1, 2, 3]
    assert list(logged(strategy, "EOPC/memory_accuracy_old_after")) == [1, 2]


def test_a_ruined_model_names_the_noise_as_a_cause_only_if_there_is_any():
    before, after = {"old": 0.8, "new": 0.9}, {"old": 0.1, "new": 0.2}
    with pytest.raises(FloatingPointError, match="ensemble_radius=6 is too large"):
        _refuse_ruined(before, after, RECIPES["code"])
    with pytest.raises(FloatingPointError, match=r"has diverged\. It has lost"):
        _refuse_ruined(before, after, RECIPES["default"])


@pytest.mark.parametrize("kind", [Replay, ICaRL, DER, ER_ACE])
def test_the_path_sees_old_and_new_classes_in_balance(kind):
    batches = []

    def collect(strategy):
        if strategy.clock.train_exp_counter == 1:
            current = classes_of(strategy.experience.dataset, False)
            batches.extend(Exemplars(strategy, {(0, 0), (0, 1)}, current, 1000, {}).shuffled())

    strategy_for(network(), [Hooks(after_training_exp=collect)], kind).train(split_blobs().train_stream[:2])
    [batch] = batches
    assert torch.equal(batch.is_old, batch.labels < 2)
    assert batch.is_old.sum() == (~batch.is_old).sum() >= 12
    assert batch.forward()[1].shape[1] == 4


@pytest.mark.parametrize("head", ["fixed", "growing", "cosine"])
@pytest.mark.parametrize("evaluate", [False, True])
@pytest.mark.parametrize("head_start", ["previous", "trained", "kaiming"])
def test_path_endpoints_stay_aligned_as_the_head_grows(head, evaluate, head_start):
    benchmark, plugin, models = split_blobs(order=(2, 0, 3, 1, 5, 4)), eopc(head_start=head_start), []
    keep = Hooks(after_training_exp=lambda strategy: models.append(copy.deepcopy(strategy.model)))
    strategy = strategy_for(network(head), [keep, plugin], Replay)
    x = torch.randn(5, SIZE)
    for experience in benchmark.train_stream:
        previous = copy.deepcopy(strategy.model)
        strategy.train(experience)
        if plugin.path is not None:
            start, end = copy.deepcopy(models[-1]), copy.deepcopy(models[-1])
            nn.utils.vector_to_parameters(plugin.path.point(0), start.parameters())
            nn.utils.vector_to_parameters(plugin.path.point(1), end.parameters())
            old, new = experience.previous_classes, experience.classes_in_this_experience
            torch.testing.assert_close(start(x)[:, old], previous(x)[:, old])
            torch.testing.assert_close(end(x), models[-1](x))
            # With the trained body, only the head's new rows can make these logits differ.
            start[0] = end[0]
            ratio = start(x)[:, new] / end(x)[:, new]
            assert torch.allclose(ratio, ratio[0, 0], rtol=1e-3) == (head_start == "trained")
        if evaluate:
            strategy.eval(benchmark.test_stream)


def test_without_fitting_the_result_is_a_point_on_the_line():
    states = []
    keep = Hooks(
        after_training_exp=lambda strategy: states.append(copy.deepcopy(strategy.model.state_dict()))
    )
    strategy = strategy_for(
        network("fixed", nn.BatchNorm1d(8)),
        [keep, eopc(epochs=0, switch_point=0.6, head_start="previous")],
        Replay,
    )
    strategy.train(split_blobs().train_stream[:2])
    for name, tensor in strategy.model.state_dict().items():
        expected = (
            states[0][name].lerp(states[1][name], 0.6) if tensor.is_floating_point() else states[1][name]
        )
        torch.testing.assert_close(tensor, expected)


def test_it_draws_nothing_from_the_global_generators_and_keeps_modes_and_frozen_layers():
    outcomes = []
    for plugins in ([], [eopc(recipe="paper", switch_point="auto", head_start="auto", plot_path=True)]):
        seed_everything()
        model = network("fixed", nn.Linear(8, 8), nn.Dropout(0.2))
        model[1].requires_grad_(False)
        strategy_for(model, plugins, Replay).train(split_blobs().train_stream)
        outcomes.append((random_state(), [m.training for m in model.modules()], model[1].weight.tolist()))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("appended", [False, True])
def test_icarl_follows_and_reports_the_final_weights(appended):
    benchmark, plugin = split_blobs(), eopc(switch_point=0.3)
    strategy = strategy_for(network(), [] if appended else [plugin], ICaRL, eval_every=1, lr=2.0)
    if appended:
        strategy.plugins.append(plugin)
    for experience in benchmark.train_stream:
        reported = strategy.train(experience, eval_streams=[benchmark.test_stream])
    memory = next(p for p in strategy.plugins if hasattr(p, "x_memory"))
    for x, y in zip(memory.x_memory, memory.y_memory, strict=True):
        mean = F.normalize(F.normalize(strategy.model.feature_extractor(x)).mean(dim=0), dim=0)
        torch.testing.assert_close(strategy.model.eval_classifier.class_means[y[0]], mean)
    assert torch.equal(weights(strategy._criterion.old_model), weights(strategy.model))
    assert reported == strategy.eval(benchmark.test_stream)


def test_the_memory_accuracy_counts_each_exemplar_once():
    strategy = strategy_for(network(), [eopc(budget=float("inf"))], Replay, train_mb_size=17)
    strategy.train(split_blobs().train_stream[:2])
    x, y = all_samples(find_memory(strategy)())
    classes = [each.classes_in_this_experience for each in split_blobs().train_stream[:2]]
    seen = torch.tensor(sorted(classes[0] + classes[1]))
    is_right = seen[strategy.model.eval()(x)[:, seen].argmax(dim=1)] == y
    is_old = torch.isin(y, torch.tensor(classes[0]))
    assert logged(strategy, "EOPC/memory_accuracy_old_after")[1] == pytest.approx(
        is_right[is_old].float().mean()
    )


def test_task_heads():
    model, plugin = MultiHeadMLP(input_size=SIZE, width=8), eopc(head_start="kaiming")
    strategy = strategy_for(model, [plugin], Replay, train_epochs=10)
    strategy.train(split_blobs(tasks=True).train_stream)
    assert logged(strategy, "EOPC/memory_accuracy_old_after")[2] > 0.9
    start = plugin.path.point(0)
    assert not start[-2:].any(), "the newest head's bias starts at zero"
    assert start[-20:-18].all(), "an older head's does not"


def test_experiences_that_bring_no_new_class():
    benchmark = ni_benchmark(blobs(per_class=30), blobs(seed=1), 3, balance_experiences=True, seed=0)
    strategy = strategy_for(network("growing"), [eopc(head_start="kaiming")], Replay, train_epochs=10)
    strategy.train(benchmark.train_stream)
    for side in ("old", "new"):
        assert logged(strategy, f"EOPC/memory_accuracy_{side}_after")[2] > 0.8
    assert logged(strategy, "EOPC/relative_weight_change")[2] > 0


def test_a_users_strategy_can_offer_the_interface():
    class Own(Naive):
        passes = 0

        def replay_memory(self):
            return TensorDataset(*all_samples(stream[0].dataset))

        def features_and_logits(self, x, task_labels):
            self.passes += 1
            return self.model[0](x), self.model(x)

    stream = split_blobs().train_stream
    strategy = strategy_for(network(), [eopc()], Own)
    strategy.train(stream[:2])
    assert strategy.passes > 0
    assert logged(strategy, "EOPC/relative_weight_change")[1] > 0


@pytest.mark.parametrize("head", ["fixed", "growing", "cosine"])
def test_the_features_are_the_heads_input(head):
    strategy = strategy_for(network(head), [], Replay)
    strategy.train(split_blobs().train_stream)
    x = torch.randn(4, SIZE)
    batch = [x, torch.zeros(4), torch.zeros(4)]
    features, logits = find_forward(strategy, [batch])(batch)
    assert torch.equal(features, strategy.model[:-1](x))
    assert torch.equal(logits, strategy.model(x))


def test_a_weight_normalised_head_is_found():
    model, x = network(), torch.randn(4, SIZE)
    nn.utils.parametrizations.weight_norm(model[-1])
    batch = [x, torch.zeros(4), torch.zeros(4)]
    features, _ = find_forward(strategy_for(model, []), [batch])(batch)
    assert torch.equal(features, model[:-1](x))


def test_a_missing_memory_is_an_error_before_any_step():
    with pytest.raises(ValueError, match="needs a replay memory, and Naive has none"):
        strategy_for(network(), [eopc(), Hooks(before_forward=pytest.fail)]).train(split_blobs().train_stream)


@pytest.mark.parametrize(("rate", "sign"), [(1e300, "is not finite"), (1e3, "has risen")])
def test_a_failed_fit_leaves_the_trained_weights(rate, sign):
    trained = []
    plugins = [
        Hooks(after_training_exp=lambda s: trained.append(weights(s.model))),
        ReplayPlugin(24),
        eopc(lr=rate),
    ]
    strategy = strategy_for(network(), plugins)
    with pytest.raises(FloatingPointError, match=rf"path loss {sign}.*after experience 1"):
        strategy.train(split_blobs().train_stream)
    assert torch.equal(weights(strategy.model), trained[-1])


@pytest.mark.parametrize("family", ["line", "chain", "bezier", "bezier2", "simplex"])
def test_every_family_serves(family):
    plugin = eopc(family=family, switch_point="auto", radius=None if family == "line" else 0.01)
    strategy = strategy_for(network("growing"), [plugin], Replay)
    strategy.train(split_blobs().train_stream[:2])
    losses = strategy.evaluator.get_all_metrics().get("EOPC/loss", [[]])[0]
    assert len(losses) == {"line": 0, "simplex": 4}.get(family, 2)


def test_a_relative_radius_is_a_share_of_the_weights_norm():
    outcomes, norms = [], []
    for unit in ("relative", "absolute"):
        seed_everything()
        radius = 0.05 * norms[-1] if norms else 0.05
        keep = Hooks(after_training_exp=lambda s: norms.append(weights(s.model).norm().item()))
        strategy = strategy_for(
            network(), [keep, eopc(radius=radius, ensemble_radius=radius, radius_unit=unit)], Replay
        )
        strategy.train(split_blobs().train_stream[:2])
        outcomes.append(weights(strategy.model))
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("biased", [False, True])
def test_by_default_it_goes_back_for_lost_classes_and_otherwise_stands_aside(biased, device):
    class Own(Naive):
        def replay_memory(self):
            return benchmark.train_stream[0].dataset

    def favour_the_new_classes(strategy):
        strategy.model[-1].bias.data[2:4] += 6 * biased * strategy.clock.train_exp_counter

    benchmark, accuracies, outcomes = split_blobs(), [], []
    for plugins in ([], [EOPCPlugin(epochs=2)]):
        seed_everything()
        plugins = [Hooks(after_training_exp=favour_the_new_classes), *plugins]
        strategy = strategy_for(network(), plugins, Own, train_epochs=10, device=device)
        strategy.train(benchmark.train_stream[:2])
        metrics = strategy.eval(benchmark.test_stream[:2])
        accuracies.append(metrics["Top1_Acc_Stream/eval_phase/test_stream/Task000"])
        outcomes.append(weights(strategy.model))
    assert (logged(strategy, "EOPC/switch_point")[1] < 1) == biased != torch.equal(*outcomes)
    assert accuracies[1] >= accuracies[0] + 0.2 * biased


@pytest.mark.parametrize("kind", [Replay, ICaRL])
def test_validation_samples_are_fixed_and_judged_by_the_classifier_that_is_evaluated(kind):
    scores, contributions, model = [], [], network()

    def validate(strategy):
        if strategy.clock.train_exp_counter == 1:
            with measuring(strategy.model):
                exemplars = Exemplars(
                    strategy, {(0, 0), (0, 1)}, classes_of(strategy.experience.dataset, False), 99, {}
                )
                validation = exemplars.validation_set(2000)
                scores.extend([validation.scores(), exemplars.validation_set(2000).scores()])
                model[-1].bias.data[0] = 1e3
                scores.append(validation.scores())
                contributions.extend(validation.contributions(scores[-1]))
                assert validation.by_nearest_mean == (kind is ICaRL)

    strategy_for(model, [Hooks(after_training_exp=validate)], kind).train(split_blobs().train_stream[:2])
    assert torch.equal(scores[0], scores[1])
    assert abs(scores[2].mean() - (scores[0].mean() if kind is ICaRL else 0.25)) < 0.01
    assert (contributions[1] == 0) == (kind is Replay)  # Its head now answers with an old class every time.


def test_figures_do_not_change_the_result():
    outcomes = []
    for plotted in (False, True):
        seed_everything()
        plugin = eopc(family="line", ensemble_radius=0.1, plot_path=plotted, plot_plane=plotted)
        strategy = strategy_for(network("fixed", nn.BatchNorm1d(8)), [plugin], Replay)
        strategy.train(split_blobs().train_stream[:2])
        outcomes.append([tensor.tolist() for tensor in strategy.model.state_dict().values()])
    assert outcomes[0] == outcomes[1]
    assert list(logged(strategy, "EOPC/plane")) == list(logged(strategy, "EOPC/path")) == [1]
    at_end = plugin.landscape.curves["path", "new", "accuracy"][-1]
    assert at_end == logged(strategy, "EOPC/memory_accuracy_new_before")[1]


def test_progress_is_shown(capsys):
    strategy_for(network(), [EOPCPlugin()], Replay).train(split_blobs().train_stream[:2])
    assert "EOPC" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        {"switch_point": 1.5},
        {"recipe": "mine"},
        {"head_start": "he"},
        {"epochs": -1},
        {"radius": -1},
        {"budget": 0},
    ],
)
def test_bad_settings_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        EOPCPlugin(**arguments)
