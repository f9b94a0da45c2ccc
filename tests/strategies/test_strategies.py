import copy
import math

import pytest
import torch
import torch.nn.functional as F
from avalanche.checkpointing import maybe_load_checkpoint, save_checkpoint

from avalanche_subspace import EOPCPlugin, HessianSpectrumPlugin, SubspaceProjectionPlugin
from avalanche_subspace.models import MLP
from avalanche_subspace.strategies import AANet, DyTox, PODNet, base, losses
from avalanche_subspace.strategies.herding import herd
from avalanche_subspace.strategies.loading import Batches
from tests.helpers import Hooks, all_samples, logged, seed_everything, weights
from tests.strategies.helpers import changed, make, pictures, state

every_strategy = pytest.mark.parametrize("kind", [PODNet, AANet, DyTox])
ACCURACY = "Top1_Acc_Stream/eval_phase/test_stream/Task000"


def eopc(**options):
    return EOPCPlugin(
        **{"epochs": 1, "progress": False, "switch_point": 0.75, "head_start": "trained"} | options
    )


@every_strategy
def test_it_learns_and_remembers(kind, device):
    benchmark, strategy = pictures(), make(kind, train_epochs=8, finetune_epochs=8, device=device)
    strategy.train(benchmark.train_stream)
    for strategy.evaluation in ("classifier", "nearest_mean"):
        assert strategy.eval(benchmark.test_stream)[ACCURACY] > 0.8
    assert sorted(strategy.replay_memory().targets) == sorted(list(range(6)) * 4)


def test_a_total_memory_keeps_each_class_s_earliest_picks():
    stream, strategy = pictures().train_stream, make(PODNet, mem_size=13)
    strategy.train(stream[0])
    first = all_samples(strategy.replay_memory())[0]
    strategy.train(stream[1])
    kept = all_samples(strategy.replay_memory())[0]
    assert (len(first), len(kept)) == (12, 12)
    assert torch.equal(kept[:6], first[[0, 1, 2, 6, 7, 8]])


def phases(kind, **options):
    """The tensors that the second experience's main phase changes, and those that its finetune does."""
    stream, begun = pictures().train_stream, []
    strategy = make(kind, [Hooks(before_training_exp=lambda s: begun.append(state(s.model)))], **options)
    strategy.train(stream[0])
    assert not strategy.train_for(stream[1], 2)
    trained = state(strategy.model)
    strategy.train(stream[1])
    return changed(begun[1], trained), changed(trained, state(strategy.model)), set(trained) - {"class_ids"}


def test_what_podnet_trains():
    main, finetune, names = phases(PODNet)
    assert names - main == {"proxies.0"}
    assert finetune == {
        name for name in names if any(part in name for part in ("proxies", "running", "tracked"))
    }


@pytest.mark.parametrize("aggregation_lr", [0, 0.1])
def test_what_aanet_trains(aggregation_lr):
    main, _, names = phases(AANet, aggregation_lr=aggregation_lr)
    kernels = {name.replace("factors", "weight") for name in names if name.endswith("factors")}
    assert len(kernels) == 13
    assert names - main == kernels | {"proxies.0"} | (set() if aggregation_lr else {"stable_share"})


def test_what_dytox_trains():
    main, finetune, names = phases(DyTox)
    assert names - main == {name for name in names if name.startswith(("tokens.0", "heads.0"))}
    assert finetune == {name for name in names if name.startswith(("tokens", "heads", "task_block"))}


@pytest.mark.parametrize("kind", [PODNet, DyTox])
def test_the_total_loss(kind):
    stream, compared = pictures().train_stream, []

    def compare(strategy):
        model, x, y = strategy.model, strategy.mb_x, strategy.mb_y
        ours, theirs = outputs[-1], previous(x, details=True)
        columns = torch.tensor([model.class_ids.tolist().index(label) for label in y.tolist()])
        if kind is PODNet:
            pod = losses.pod_flat(ours.features, theirs.features) + 3 * losses.pod_spatial(
                ours.maps, theirs.maps
            )
            expected = losses.nca(ours.scores, columns, model.scale) + math.sqrt(6 / 2) * pod
        else:
            divergence = model.divergence_head(ours.features[:, 16:])
            expected = (
                losses.one_hot_bce(ours.scores, columns) * 2 / 6
                + losses.softmax_distillation(ours.scores, theirs.scores) * 4 / 6
                + 0.1 * losses.one_hot_bce(divergence, torch.tensor([0, 0, 0, 0, 1, 2])[columns])
            )
        compared.append((strategy.loss.item(), expected.item()))

    strategy, outputs = make(kind, [eopc()]), []
    strategy.train([stream[0], stream[1]])
    previous = copy.deepcopy(strategy.model).eval()
    strategy.model.register_forward_hook(
        lambda module, _, out: outputs.append(out) if module.training else None
    )
    strategy.plugins.append(Hooks(before_backward=compare))
    strategy.train(stream[2])
    actual, expected = zip(*compared, strict=True)
    assert actual == pytest.approx(expected, rel=1e-5)


def test_each_experience_has_its_own_schedule():
    rates = []
    hook = Hooks(before_training_epoch=lambda s: rates.append(s.optimizer.param_groups[0]["lr"]))
    make(PODNet, [hook], first_epochs=3, finetune_lr=0.3).train(pictures(2).train_stream)
    assert rates == pytest.approx([0.05, 0.0375, 0.0125, 0.05, 0.025])
    rates.clear()
    make(DyTox, [hook], train_epochs=4, warmup_epochs=2, final_lr=0).train(pictures(2).train_stream[0])
    assert rates == pytest.approx([1e-6, 0.0100005, 0.01, 0.01 * (1 - 0.5**0.5)])


def test_imprinted_proxies_are_the_class_mean_at_the_old_proxies_norm():
    stream, imprinted = pictures().train_stream, []
    strategy = make(
        PODNet, [Hooks(before_training_exp=lambda s: imprinted.append(s.model.proxies[-1].clone()))]
    )
    strategy.model.proxies_per_class = 1
    strategy.train(stream[0])
    model, (x, y) = copy.deepcopy(strategy.model).eval(), all_samples(stream[1].dataset)
    strategy.train(stream[1])
    units = F.normalize(model(x, details=True).features, dim=1)
    means = torch.stack([units[y == label].mean(dim=0) for label in (0, 5)])
    torch.testing.assert_close(imprinted[1], means * model.proxies[0].norm(dim=1).mean())


def test_gradients_are_clamped():
    largest = []
    hook = Hooks(
        before_update=lambda s: largest.append(max(p.grad.abs().max() for p in s.model.parameters()))
    )
    make(PODNet, [hook], gradient_clamp=0.001).train(pictures().train_stream[0])
    assert largest == pytest.approx([0.001] * 4)


@every_strategy
def test_exemplars_means_and_evaluation_follow_eopc(kind):
    benchmark = pictures(2)
    strategy = make(kind, evaluation="nearest_mean", eval_every=1)
    strategy.plugins.append(eopc(switch_point=0.3, head_start="kaiming"))
    strategy.train(benchmark.train_stream, eval_streams=[benchmark.test_stream])
    assert logged(strategy, "EOPC/relative_weight_change")[1] > 0.01

    def units(x):
        return F.normalize(strategy.model.eval()(x, details=True).features, dim=1)

    (x, y), (kept, labels) = (
        all_samples(benchmark.train_stream[1].dataset),
        all_samples(strategy.replay_memory()),
    )
    for label in y.unique():
        assert torch.equal(kept[labels == label], x[y == label][herd(units(x[y == label]), 4)])
    both = units(kept) + units(kept.flip(-1))
    means = F.normalize(torch.stack([both[labels == label].sum(dim=0) for label in range(6)]), dim=1)
    torch.testing.assert_close(strategy._class_means, means[strategy.model.class_ids])
    x, y = map(torch.cat, zip(*(all_samples(e.dataset) for e in benchmark.test_stream), strict=True))
    accuracy = ((units(x) @ means.T).argmax(dim=1) == y).float().mean().item()
    assert strategy.evaluator.get_last_metrics()[ACCURACY] == pytest.approx(accuracy)


def test_a_random_head_start_draws_only_dytox_s_new_matrix():
    begun, plugin = [], eopc(head_start="kaiming", epochs=0, switch_point=0, ensemble_points=1)
    strategy = make(DyTox, [plugin, Hooks(before_training_exp=lambda s: begun.append(state(s.model)))])
    strategy.train(pictures(2).train_stream)
    assert changed(begun[1], state(strategy.model)) == {"heads.1.1.weight", "heads.1.1.bias"}


@every_strategy
def test_projection_constrains_the_steps_and_the_spectrum_changes_nothing(kind):
    def run(*others):
        projection, shares, before = SubspaceProjectionPlugin("bulk", k=1, samples=8), [], {}

        def check(strategy):
            if basis := projection.basis:
                step = weights(strategy.model, basis.names) - torch.cat(
                    [before[n].flatten() for n in basis.names]
                )
                shares.append((basis.project(step).norm() / step.norm()).item())

        hooks = Hooks(before_update=lambda s: before.update(state(s.model)), after_update=check)
        seed_everything()
        strategy = make(kind, [projection, hooks, *others], train_mb_size=24, **options)
        strategy.train(pictures(2).train_stream)
        assert 0 < max(shares) < 1e-3
        return state(strategy.model)

    options = {"warmup_epochs": 0} if kind is DyTox else {}
    spectrum = HessianSpectrumPlugin(k=1, samples=8, tolerance=0.1)
    assert not changed(run(), run(spectrum))
    assert spectrum.basis.values[0] > 0


@every_strategy
def test_an_avalanche_checkpoint_after_every_epoch_changes_nothing(kind, tmp_path):
    def new():
        seed_everything()
        plugins = [SubspaceProjectionPlugin("bulk", k=1, samples=8), eopc()]
        return make(kind, plugins, train_mb_size=24, **{"aggregation_lr": 0.1} if kind is AANet else {})

    stream, unbroken = pictures(2).train_stream, new()
    unbroken.train(stream)
    strategy, stops = new(), []
    for experience in stream:
        while not strategy.train_for(experience, 1):
            stops.append(strategy.epochs_done)
            save_checkpoint(strategy, tmp_path / "saved")
            strategy, _ = maybe_load_checkpoint(new(), tmp_path / "saved")
    assert stops == [1, 1, 2, 3]
    assert not changed(state(unbroken.model), state(strategy.model))


def test_early_stopping_goes_on_to_the_finetune():
    strategy = make(PODNet, [Hooks(after_training_epoch=lambda s: s.stop_training())], train_epochs=5)
    stream = pictures().train_stream
    assert strategy.train_for(stream[0], 1)
    assert [strategy.train_for(stream[1], 1) for _ in range(3)] == [False, False, True]


@every_strategy
def test_mixed_precision_leaves_weights_and_losses_in_float32(kind, monkeypatch):
    monkeypatch.setattr(base, "fast_dtype", lambda _: torch.bfloat16)
    results = []
    for mixed_precision in (True, False):
        seed_everything()
        hook = Hooks(after_backward=lambda s: results.append(s.loss.item()))
        strategy = make(kind, [eopc(), hook], mixed_precision=mixed_precision, train_mb_size=99)
        strategy.train(pictures(2).train_stream)
        assert {parameter.dtype for parameter in strategy.model.parameters()} == {torch.float32}
    assert results[:4] != results[4:]
    assert results[:4] == pytest.approx(results[4:], rel=0.1)


def test_repeated_augmentation_gives_a_third_of_the_samples_three_times():
    dataset = pictures().train_stream[0].dataset
    batches = list(Batches(dataset, 10, torch.device("cpu"), shuffle=True, repeats=3))
    assert [len(batch[0]) for batch in batches] == [10, 10, 4]
    assert torch.cat([batch[0] for batch in batches]).unique(dim=0, return_counts=True)[1].tolist() == [3] * 8


def test_misuse_is_named():
    stream, strategy = pictures().train_stream, make(PODNet)
    with pytest.raises(TypeError, match="PODNet needs a PODResNet, not a MLP"):
        PODNet(model=MLP(), optimizer=strategy.optimizer)
    with pytest.raises(ValueError, match="mem_size=1 cannot hold"):
        make(PODNet, mem_size=1).train(stream[0])
    with pytest.raises(ValueError, match="warmup_epochs=5 must be fewer"):
        make(DyTox, warmup_epochs=5)
    strategy.train_for(stream[0], 1)
    with pytest.raises(ValueError, match=r"classes \[1, 4\] is not finished"):
        strategy.train(stream[1])
    strategy.train(stream[0])
    with pytest.raises(ValueError, match="has learned class 1 before"):
        strategy.train(stream[0])
