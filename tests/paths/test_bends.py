from functools import partial

import pytest
import torch

from avalanche_subspace.paths.bends import BezierPath, ChainPath, SimplexPath

SIMPLEX = (partial(SimplexPath, area_weight=0.1), 0.6)
FAMILIES = [(BezierPath, 1), (BezierPath, 2), (ChainPath, 0.75), SIMPLEX]


def endpoints():
    return torch.randn(2, 9, dtype=torch.float64)


@pytest.mark.parametrize(("family", "argument"), FAMILIES)
def test_it_starts_as_the_line_keeps_its_endpoints_and_has_true_derivatives(family, argument):
    start, end = endpoints()
    path = family(start, end, argument)
    for position in (0.2, 0.8):
        torch.testing.assert_close(path.point(position), start.lerp(end, position))
    path.step(torch.randn_like(path.coefficients), 0.5, 0.1)
    assert torch.equal(path.point(0), start)
    assert torch.equal(path.point(1), end)
    path.coefficients.requires_grad_()
    for position in (0.2, 0.8):
        torch.testing.assert_close(
            path.tangent(position), (path.point(position + 1e-6) - path.point(position - 1e-6)) / 2e-6
        )
        [expected] = torch.autograd.grad(path.point(position) @ end, path.coefficients)
        torch.testing.assert_close(path.coefficient_gradient(position, end), expected)


def test_bends_follow_torchs_sgd_and_the_cubic_formula():
    start, end = endpoints()
    path = BezierPath(start, end, 2)
    bends = path.coefficients.clone()
    optimizer = torch.optim.SGD([bends], lr=0.1, momentum=0.9, weight_decay=0.01)
    for _ in range(3):
        bends.grad = torch.randn_like(bends)
        path.step(bends.grad, 0.1, 0.01)
        optimizer.step()
    torch.testing.assert_close(path.point(0.5), (start + 3 * bends[0] + 3 * bends[1] + end) / 8)


def test_the_simplexs_second_bend_alone_climbs_the_area():
    start, end = endpoints()
    path = SimplexPath(start, end, 0.75, area_weight=0.3)
    path.step(torch.randn_like(path.coefficients), 1.0)
    path.end_stage()
    first, second = path.coefficients.clone()
    torch.testing.assert_close(second, start.lerp(end, 0.75))
    second.requires_grad_()
    edges = [torch.stack([first - corner, second - corner]) for corner in (start, end)]
    sum((pair @ pair.T).det().sqrt() / 2 for pair in edges).backward()
    path.step(torch.zeros_like(path.coefficients), 1.0)
    torch.testing.assert_close(path.coefficients, torch.stack([first, second + 0.3 * second.grad]))
    torch.testing.assert_close(path.point(0.75), path.coefficients.mean(dim=0))
