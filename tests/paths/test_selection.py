import pytest
import torch
from torch import nn

from avalanche_subspace.paths.ends import Ends
from avalanche_subspace.paths.fitting import straight_line
from avalanche_subspace.paths.selection import Probes, Selection, clear_winner
from avalanche_subspace.paths.settings import PathSettings


def test_a_gain_within_its_standard_error_does_not_win():
    noisy, steady = torch.tensor([1.0] * 11 + [-1.0] * 9), torch.tensor([1.0] * 4 + [0.0] * 16)
    assert clear_winner("ab", [noisy, torch.zeros(20)]) is None
    assert clear_winner("ab", [noisy, steady]) == "b"


@pytest.mark.parametrize(
    ("old", "new", "memorised", "stop"),
    [
        pytest.param(lambda at: 1 - at**2, lambda at: 0.8 * at, False, 0.4, id="the best balance"),
        pytest.param(lambda at: 1 - 0.1 * at, lambda at: at, False, 1, id="nothing to add"),
        pytest.param(lambda at: at, lambda at: 0.01 * at, True, 0.6, id="a rise is not believed"),
        pytest.param(lambda at: at, lambda at: 0.12 * at, True, 0.8, id="new classes need longer"),
        pytest.param(lambda at: at, lambda at: at, True, 1, id="new classes need all of it"),
        pytest.param(lambda at: (at - 0.42) ** 2, lambda at: 0.0, True, 0.9, id="a ridge is passed"),
    ],
)
@pytest.mark.parametrize("epochs", [0, 3])
def test_the_stop_for_known_scores(old, new, memorised, stop, epochs):
    model = nn.ParameterDict({"at": torch.ones(1)})

    def scores():
        return torch.tensor([old(model.at.item()), new(model.at.item())]).repeat_interleave(10_000)

    ends = Ends(model, {"at": torch.zeros(1)})
    probes = Probes(scores, torch.tensor([True, False]).repeat_interleave(10_000))
    assert not Selection(ends, {}, PathSettings(), Probes(scores, probes.is_old, True)).memorised
    assert not Selection(ends, {}, PathSettings(), Probes(scores, probes.is_old, False, 0.6)).memorised
    selection = Selection(ends, {}, PathSettings(epochs=epochs), probes)
    assert selection.memorised == memorised
    assert selection.choose_start().switch_point == 0.6 or not memorised
    assert selection.choose_stop(straight_line(ends)) == stop
    assert model.at.item() == pytest.approx(stop)


@pytest.mark.parametrize(
    ("trained_per_exemplar", "lead", "head"),
    [(800, 0.01, "trained"), (800, 0.05, "previous"), (100, 0.01, "previous")],
)
def test_after_long_rehearsal_the_previous_head_needs_a_clear_lead(trained_per_exemplar, lead, head):
    model = nn.ParameterDict({"body": torch.ones(1), "row": torch.ones(1)})

    def scores():
        old = 0.9 - 0.05 * model.body.item()  # It falls, as in the first step of PODNet at full length.
        new = 0.5 + 0.1 * model.body.item() + (2 * lead if 0.85 < model.row.item() < 1 else 0)
        return torch.tensor([old, new])

    ends = Ends(model, {"body": torch.zeros(1), "row": torch.zeros(1)})
    probes = Probes(scores, torch.tensor([True, False]), False, 0.999, trained_per_exemplar)
    selection = Selection(ends, {"row": torch.tensor([True])}, PathSettings(epochs=3), probes)
    assert not selection.memorised
    assert selection.choose_start().head_start == head
