import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avalanche_subspace import CurvaturePath
from tests.helpers import random_state
from tests.plain import flat, mlp, train, two_tasks


def fine_tuned(model):
    """The model after the first task, the model after the second, and the tasks."""
    tasks, optimizer = two_tasks(), torch.optim.SGD(model.parameters(), lr=0.3)
    train(model, optimizer, tasks[0], 10)
    start = copy.deepcopy(model)
    train(model, optimizer, [(x + x.roll(3, dims=1), (y + 1) % 3) for x, y in tasks[1]], 10)
    return start, model, tasks[0], [(x + x.roll(3, dims=1), (y + 1) % 3) for x, y in tasks[1]]


def dense_curvature(model, x, damping, unit):
    """Of the first layer, with the bias as column 0. With one output, the random signs drop out."""
    [slopes] = torch.autograd.grad(model[1:](hidden := model[0](x)).sum(), hidden)
    moments = (rows.T @ rows for rows in (slopes, F.pad(x, (1, 0), value=unit)))
    return torch.kron(*(m / m.diag().mean() + damping * torch.eye(len(m)).double() for m in moments))


@pytest.mark.parametrize("with_end_data", [True, False])
@pytest.mark.parametrize("position", [0.01, 0.3, 0.95])
def test_it_equals_the_dense_solve(position, with_end_data):
    start, end = (nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).double() for _ in range(2))
    old, new = torch.randn(2, 30, 4).double() * torch.tensor([[[3, 1, 0.1, 0]], [[0, 1, 2, 1]]])
    found = CurvaturePath(start, end, old.split(7), new.split(7) if with_end_data else None, damping=0.05).at(
        position
    )

    unit = old.square().mean().sqrt().item()

    def vector(state):
        return torch.cat([state["0.bias"][:, None] / unit, state["0.weight"]], dim=1).flatten()

    first = (1 - position) * dense_curvature(start, old, 0.05, unit)
    second = position * (dense_curvature(end, new, 0.05, unit) if with_end_data else torch.eye(25).double())
    pull = first @ vector(start.state_dict()) + second @ vector(end.state_dict())
    torch.testing.assert_close(vector(found), torch.linalg.solve(first + second, pull), rtol=1e-9, atol=1e-11)


def test_the_ends_are_exact_and_nothing_is_changed():
    start, end, old, new = fine_tuned(mlp(nn.BatchNorm1d(8), nn.Dropout()))
    start.requires_grad_(False)
    states, randomness = [copy.deepcopy(model.state_dict()) for model in (start, end)], random_state()
    path = CurvaturePath(start, end, old, new)
    path.tradeoff(old, new, [0.5])
    for position, (model, state) in enumerate(zip((start, end), states, strict=True)):
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        torch.testing.assert_close(path.at(position), state, rtol=0, atol=0)
    assert end.training and not start[0].weight.requires_grad and random_state() == randomness
    end.load_state_dict(path.at(0.25))
    torch.testing.assert_close(path.at(1), states[1], rtol=0, atol=0)


def test_the_tradeoff_and_the_position_for_a_tolerance():
    start, end, old, new = fine_tuned(mlp())
    path, x, y = CurvaturePath(start, end, old, new), *map(torch.cat, zip(*old, strict=True))
    curve = path.tradeoff(old, lambda model: flat(model).norm())
    assert curve.old_losses[0] == pytest.approx(F.cross_entropy(start(x), y).item(), rel=1e-5)
    assert curve.new_losses[-1] == pytest.approx(flat(end).norm().item())
    assert list(curve.figure().axes[0].lines[0].get_xdata()) == curve.old_losses
    position = path.position_for(old, 0.1)
    end.load_state_dict(path.at(position))
    assert 0.09 < F.cross_entropy(end(x), y) - curve.old_losses[0] <= 0.1001
    assert path.position_for(old, 100) == 1


def test_new_rows_stay_as_trained_and_other_models_are_refused():
    start, end, data = nn.Linear(6, 2), nn.Linear(6, 5), [torch.randn(9, 6)]
    found = CurvaturePath(start, end, data, data).at(0.2)
    assert torch.equal(found["weight"][2:], end.weight[2:]) and not torch.equal(found["weight"], end.weight)
    with pytest.raises(ValueError, match="two versions of one model"):
        CurvaturePath(end, start, data)
    with pytest.raises(ValueError, match="deepcopy"):
        CurvaturePath(end, end, data)


def test_the_state_dict_loads_into_a_compiled_model():
    start, end = (torch.compile(nn.Sequential(nn.Linear(3, 2)), backend="eager") for _ in range(2))
    end.load_state_dict(CurvaturePath(start, end, [torch.randn(8, 3)]).at(0))
    torch.testing.assert_close(end.state_dict(), start.state_dict())
