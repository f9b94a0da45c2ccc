import pytest
import torch
from torch import nn

from avalanche_subspace.core.endpoints import Endpoints
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.methods.eopc.budget import ALL_CANDIDATES
from avalanche_subspace.methods.eopc.selection import Selection, ValidationSet, clear_winner
from avalanche_subspace.paths.line import Line
from avalanche_subspace.paths.settings import PathSettings


def test_a_gain_within_its_standard_error_does_not_win():
    noisy, steady = torch.tensor([1.0] * 11 + [-1.0] * 9), torch.tensor([1.0] * 4 + [0.0] * 16)
    assert clear_winner("ab", [noisy, torch.zeros(20)]) is None
    assert clear_winner("ab", [noisy, steady]) == "b"


def rising(position):
    return 0.4 + 0.1 * position


@pytest.mark.parametrize(
    ("old", "new", "memorised", "switch_point"),
    [
        pytest.param(
            lambda position: 1 - position**2,
            lambda position: 0.8 * position,
            False,
            0.4,
            id="the best balance",
        ),
        pytest.param(
            lambda position: 1 - 0.1 * position, lambda position: position, False, 1, id="nothing to add"
        ),
        pytest.param(rising, lambda position: 0.95 + 0.05 * position, True, 0.6, id="a rise is not believed"),
        pytest.param(
            rising, lambda position: 0.88 + 0.12 * position, True, 0.8, id="new classes need longer"
        ),
        pytest.param(rising, lambda position: position, True, 1, id="new classes need all of it"),
        pytest.param(
            lambda position: 2 * (position - 0.42) ** 2,
            lambda position: 0.9,
            True,
            0.9,
            id="old ones need longer",
        ),
        pytest.param(rising, lambda position: 0.4 + 0.01 * position, True, 0.6, id="the rise hides a bias"),
    ],
)
@pytest.mark.parametrize("epochs", [0, 3])
def test_the_switch_point_for_known_scores(old, new, memorised, switch_point, epochs):
    model = nn.ParameterDict({"position": torch.ones(1)})

    def scores():
        return torch.tensor([old(model.position.item()), new(model.position.item())]).repeat_interleave(
            10_000
        )

    endpoints = Endpoints(Weights(model), start={"position": torch.zeros(1)})
    validation = ValidationSet(scores, torch.tensor([True, False]).repeat_interleave(10_000))
    assert not Selection(
        endpoints, {}, PathSettings(epochs=0), ValidationSet(scores, validation.is_old, True)
    ).is_memorised
    assert not Selection(
        endpoints, {}, PathSettings(epochs=0), ValidationSet(scores, validation.is_old, False, 0.6)
    ).is_memorised
    selection = Selection(endpoints, {}, PathSettings(epochs=epochs), validation)
    assert selection.is_memorised == memorised
    assert selection.choose_start().switch_point == 0.6 or not memorised
    assert selection.choose_switch_point(Line(endpoints)) == switch_point
    assert model.position.item() == pytest.approx(switch_point)


def test_classes_with_few_exemplars_do_not_look_more_accurate_for_their_weight():
    is_old, weight = torch.arange(20) < 10, torch.tensor([1.8, 0.2]).repeat_interleave(10)
    validation = ValidationSet(torch.zeros, is_old, weight=weight)
    assert validation.favours_new(weight * (torch.arange(20) >= 2))
    assert not validation.favours_new(weight * (torch.arange(20) < 18))


@pytest.mark.parametrize(
    ("gained", "lost", "new", "memorised"), [(22, 20, 0.5, False), (40, 20, 0.5, True), (22, 20, 1.0, True)]
)
def test_a_rise_within_its_standard_error_counts_only_with_a_bias(gained, lost, new, memorised):
    model = nn.ParameterDict({"position": torch.ones(1)})
    index = torch.arange(200)

    def scores():
        is_right = (index >= lost) & (index < 140 + gained) if model.position.item() else index < 140
        return torch.cat([is_right.float(), torch.full((200,), new)])

    validation = ValidationSet(scores, torch.arange(400) < 200)
    selection = Selection(
        Endpoints(Weights(model), start={"position": torch.zeros(1)}), {}, PathSettings(epochs=3), validation
    )
    assert selection.is_memorised == memorised


@pytest.mark.parametrize(
    ("epochs", "new", "candidates", "switch_point", "size", "lr"),
    [
        pytest.param(20, 0.9, ALL_CANDIDATES, 0.75, 1.25 * 0.04, "auto", id="a long fit and a bias"),
        pytest.param(20, 0.9, (0.85,), 0.85, 1.25 * 0.04, "auto", id="that with one candidate"),
        pytest.param(3, 0.9, ALL_CANDIDATES, 0.6, 0, 0.01, id="a short fit"),
        pytest.param(0, 0.9, (0.85,), 0.85, 0, 0.01, id="no fit and one candidate"),
        pytest.param(20, 0.3, ALL_CANDIDATES, 0.6, 0, 0.01, id="no bias"),
    ],
)
def test_memorised_exemplars_get_a_random_head_only_with_a_long_fit_and_a_bias(
    epochs, new, candidates, switch_point, size, lr
):
    torch.manual_seed(0)
    model = nn.ParameterDict({"position": torch.ones(1), "head": torch.full((2, 1000), 0.04)})
    endpoints = Endpoints(Weights(model), start={"position": torch.zeros(1), "head": torch.zeros(2, 1000)})
    validation = ValidationSet(
        lambda: torch.tensor([rising(model.position.item()), new]).repeat(100),
        torch.tensor([True, False]).repeat(100),
    )
    selection = Selection(
        endpoints, {"head": torch.tensor([False, True])}, PathSettings(epochs=epochs), validation, candidates
    )
    chosen = selection.choose_start()
    assert (chosen.switch_point, chosen.head_start, chosen.lr) == (
        switch_point,
        "normal" if size else "trained",
        lr,
    )
    assert endpoints.start["head"].std(dim=1).tolist() == pytest.approx([0, size], abs=0.003)
    assert selection.choose_switch_point(Line(endpoints)) == switch_point


def with_barrier(depth, cost, **settings):
    """Halfway, the old classes have 1 − depth of their final score. The new ones lose cost × (1 − λ)."""
    torch.manual_seed(0)
    model = nn.ParameterDict({"position": torch.ones(1), "head": torch.full((4, 500), 0.03)})

    def scores():
        position = model.position.item()
        return torch.tensor([1 - depth * max(1 - 5 * abs(position - 0.5), 0), 1 - 2 * cost * (1 - position)])

    endpoints = Endpoints(Weights(model), start={"position": torch.zeros(1), "head": torch.zeros(4, 500)})
    rows = {"head": torch.tensor([False, False, True, True])}
    validation = ValidationSet(scores, torch.tensor([True, False]))
    return Selection(endpoints, rows, PathSettings(**{"epochs": 20} | settings), validation), endpoints, model


@pytest.mark.parametrize(("cost", "switch_point"), [(0.1, 0.75), (0.16, 0.85), (0.25, 0.9), (0.4, 1)])
def test_across_a_barrier_validation_only_rejects_switch_points(cost, switch_point):
    selection, endpoints, model = with_barrier(0.5, cost)
    assert selection.has_barrier
    assert selection.choose_start().switch_point == 0.75
    assert selection.choose_switch_point(Line(endpoints)) == switch_point
    assert model.position.item() == pytest.approx(switch_point)


def test_across_a_barrier_the_new_rows_start_at_random_and_in_scale_with_the_trained_ones():
    selection, endpoints, _ = with_barrier(0.5, 0)
    selection.choose_start()
    old, new = endpoints.start["head"].chunk(2)
    assert not old.any()
    assert (new.mean().item(), new.std().item()) == pytest.approx((0, 1.25 * 0.03), abs=0.003)


def test_a_head_that_is_given_stays_across_a_barrier():
    selection, endpoints, _ = with_barrier(0.5, 0, head_start="previous")
    assert selection.has_barrier and selection.choose_start().head_start == "previous"
    assert not endpoints.start["head"].any()


@pytest.mark.parametrize(
    ("depth", "settings"),
    [(0.2, {}), (0.5, {"epochs": 3}), (0.5, {"family": "line"}), (0.5, {"switch_point": 0.6})],
)
def test_the_rule_for_barriers_needs_a_deep_one_a_long_fit_and_a_free_switch_point(depth, settings):
    selection, _, _ = with_barrier(depth, 0, **settings)
    assert not selection.has_barrier
    assert selection.choose_start().head_start in ("trained", "previous")


@pytest.mark.parametrize(("depth", "given", "lr"), [(0.5, "auto", "auto"), (0, "auto", 0.01), (0, 0.3, 0.3)])
def test_a_switch_point_that_was_chosen_on_the_line_gets_the_slow_rate(depth, given, lr):
    assert with_barrier(depth, 0, lr=given)[0].choose_start().lr == lr
