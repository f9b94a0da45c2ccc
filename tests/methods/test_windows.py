"""Tasks without a shift are joined, and tasks with one are not."""

import copy
import io

import pytest
import torch
from avalanche.benchmarks import ni_benchmark
from sklearn.datasets import load_digits
from torch import nn

from avalanche_subspace import Consolidation, ConsolidationPlugin, Curvature
from avalanche_subspace.methods.window import Window
from tests.helpers import blobs, network, seed_everything, strategy_for
from tests.plain import flat, train

X, Y = (torch.tensor(array) for array in load_digits(return_X_y=True))


def pieces(domains, count):
    """Each domain permutes the pixels, and comes in ``count`` pieces. Also returns the test sets."""
    torch.manual_seed(0)
    seen, unseen = torch.randperm(len(Y)).split(1280)
    images = [(X / 16).float()[:, torch.randperm(64)] for _ in range(domains)]
    stream = [
        list(zip(x[rows].split(16), Y[rows].split(16), strict=True))
        for x in images
        for rows in seen.chunk(count)
    ]
    return stream, [(x[unseen], Y[unseen]) for x in images]


def learn(model, stream, method=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    method and method.attach(optimizer)
    for batches in stream:
        train(model, optimizer, batches, epochs=2)
        method and method.consolidate(batches)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


@pytest.mark.parametrize(("domains", "lead"), [(1, -0.015), (3, 0.05)])
def test_small_pieces_are_learned_and_their_domains_are_kept(domains, lead):
    stream, tests = pieces(domains, 20)
    accuracies = []
    for method in (None, Consolidation):
        learn(model := mlp(), stream, method and method(model))
        accuracies.append(sum((model(x).argmax(dim=1) == y).float().mean() for x, y in tests) / domains)
    assert accuracies[1] > max(accuracies[0] + lead, 0.85)


def test_the_plugin_trains_plainly_while_nothing_shifts():
    found = []
    for plugins in ([], [ConsolidationPlugin()]):
        seed_everything()
        stream = ni_benchmark(blobs(per_class=40), blobs(seed=1), 4, seed=0).train_stream
        strategy_for(model := network(), plugins).train(stream)
        found.append(flat(model))
    assert torch.equal(*found)


def test_short_tasks_that_differ_are_each_protected():
    stream, _ = pieces(3, 2)
    learn(model := mlp(), stream[::2], method := Consolidation(model))
    assert method.tasks == 3


@pytest.mark.parametrize("stop", [1, 3, 11, 13])
def test_a_state_dict_resumes_in_an_open_or_a_closed_window(stop):
    stream, _ = pieces(2, 10)
    learn(whole := mlp(), stream[:15], Consolidation(whole))
    learn(model := mlp(), stream[:stop], first := Consolidation(model))
    torch.save(first.state_dict(), file := io.BytesIO())
    second = Consolidation(model := copy.deepcopy(model))
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    learn(model, stream[stop:15], second)
    assert torch.equal(flat(model), flat(whole))


def test_a_windows_curvature_is_the_mean_over_its_samples():
    model, x = nn.Linear(3, 1, bias=False), torch.randn(40, 3).sign()
    measured = []
    for part in (x[:30], x[30:]):
        (curvature := Curvature(model, scaled=False)).add([part])
        measured.append(curvature.sum)
    window = Window(1.0, 1.0, 1, 30, [], [], curvature=measured[0])
    joined = window.joined(Window(1.0, 1.0, 1, 10, [], []), measured[1], horizon=2000).curvature
    block = joined.normalised.layers[""]
    assert joined.tasks == 1 and block.total_weight == pytest.approx(1)
    torch.testing.assert_close(block.input_factor.dense()[0], x.T @ x / 40)


def test_a_first_loss_far_above_chance_hides_no_shift():
    window = Window(first_loss=12.0, last_loss=0.9, steps=20, samples=100, parameters=[], labels=[])
    assert [window.is_continued_by(loss, [], []) for loss in (0.3, 0.7, 1.2, 4.9)] == [
        False,
        True,
        True,
        False,
    ]
    assert not window.is_continued_by(0.9, ["new_head.weight"], [])


@pytest.mark.parametrize("classes", [2, 10, 100, 1000])
def test_other_classes_are_a_shift_and_another_draw_of_the_same_is_none(classes):
    first, second = torch.randint(classes, (2, 256)).tolist()
    window = Window(1.0, 1.0, 1, 256, [], first)
    assert window.is_continued_by(1.0, [], second)
    assert not window.is_continued_by(1.0, [], [label + classes for label in second])
    assert not window.is_continued_by(1.0, [], [0] * 256)


def test_a_small_piece_does_not_replace_the_curvature_of_the_task_that_it_joins():
    [[*large, small]], _ = pieces(1, 1)
    method = Consolidation(model := mlp())
    method.attach(optimizer := torch.optim.SGD(model.parameters(), lr=1e-3))
    for batches in (large, [small]):
        train(model, optimizer, batches, epochs=1)
        method.consolidate(batches)
    factor = method.state_dict()["window"]["curvature"]["balanced"]["layers"]["0"]["inputs"]
    assert method.tasks == 0 and torch.linalg.matrix_rank(factor[0]) > 3 * len(small[0])
