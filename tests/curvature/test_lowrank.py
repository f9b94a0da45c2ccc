"""Low-rank factors against the whole matrices that they stand for."""

import pytest
import torch
from torch import nn

from avalanche_subspace import Protection
from avalanche_subspace.curvature.estimation.second_moment import SecondMoment
from avalanche_subspace.curvature.layers import as_layer


@pytest.mark.parametrize("seed", range(3))
def test_the_sketch_finds_the_top_and_keeps_the_trace(seed):
    torch.manual_seed(seed)
    rows = (torch.randn(1, 600, 120) / torch.arange(1, 121)) @ torch.linalg.qr(torch.randn(120, 120)).Q
    halves = [SecondMoment(16) for _ in range(2)]
    for index, batch in enumerate(rows.split(50, dim=1)):
        halves[index % 2].add(batch)
    found, exact = (halves[0].factor() + halves[1].factor()).dense()[0], (rows.mT @ rows)[0]
    assert found.trace().item() == pytest.approx(exact.trace().item(), rel=0.01)
    assert torch.linalg.matrix_norm(found - exact, 2) < 2 * torch.linalg.eigvalsh(exact)[-17]


def test_picked_patches_are_rows_of_all_patches():
    for module, x in (
        (nn.Conv2d(4, 2, 3, 2, 1, groups=2), torch.randn(3, 4, 7, 6)),
        (nn.Linear(4, 2), torch.randn(3, 5, 4)),
    ):
        layer, places = as_layer(module, has_bias=True), torch.tensor([0, 4, 13])
        assert torch.equal(layer.input_rows(x, places), layer.input_rows(x)[:, places])


def test_a_layer_of_any_width_is_factored_in_less_memory_than_its_weights():
    model = nn.Linear(6000, 300)
    x = torch.randn(64, 6000)
    (guard := Protection(model, strength=1e3)).remember([x])
    kept = guard.state_dict()["kept"]["layers"][""]
    assert sum(kept[side]["roots"].numel() for side in ("inputs", "outputs")) < model.weight.numel()
    guard.attach(optimizer := torch.optim.SGD(model.parameters(), lr=1))
    before, weights = model(x), model.weight.detach().clone()
    model.weight.grad = torch.randn_like(model.weight)
    optimizer.step()
    assert (model.weight - weights).norm() > 0.9 * model.weight.grad.norm()
    # 64 samples show 64 directions of the outputs, and the others rightly pass.
    assert (model(x) - before).norm() < 0.95 * (x @ model.weight.grad.T).norm()
