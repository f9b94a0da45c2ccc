import math

import pytest
import torch

from avalanche_subspace.core.tensors import flatten
from avalanche_subspace.paths.cylinder import cylinder_point, ensemble
from avalanche_subspace.paths.fourier import FourierPath

SHAPES = [(3, 4), (5,), ()]


def random_path(steps=20, dtype=torch.float64):
    start, end = ([torch.randn(shape, dtype=dtype) for shape in SHAPES] for _ in range(2))
    path = FourierPath(start, end)
    for _ in range(steps):
        path.step(torch.randn_like(path.coefficients), lr=0.1, weight_decay=0.01)
    return path, start, end


def by_the_formula(coefficients, start, end, position):
    omega = torch.tensor(
        [math.pi / 2, 5 * math.pi / 2, 9 * math.pi / 2, 13 * math.pi / 2], dtype=torch.float64
    )
    layers = zip(*coefficients, start, end, strict=True)
    return torch.cat(
        [
            (
                (1 - position + a @ (omega * position).cos()) * v
                + (position + b @ (omega * position).sin()) * w
            ).flatten()
            for a, b, v, w in layers
        ]
    )


def test_zero_coefficients_give_the_line():
    path, start, end = random_path(steps=0)
    torch.testing.assert_close(path.point(0.3), flatten(start).lerp(flatten(end), 0.3))


@pytest.mark.parametrize("seed", range(5))
def test_the_endpoints_are_exact_after_any_steps(seed):
    torch.manual_seed(seed)
    path, start, end = random_path(steps=200, dtype=torch.float32)
    assert torch.equal(path.point(0), flatten(start))
    assert torch.equal(path.point(1), flatten(end))


@pytest.mark.parametrize("position", [0.0, 0.21, 0.75, 1.0])
def test_point_tangent_and_gradient_match_independent_answers(position):
    path, start, end = random_path()
    coefficients = path.coefficients.clone().requires_grad_()
    expected = by_the_formula(coefficients, start, end, position)
    torch.testing.assert_close(path.point(position), expected)
    torch.testing.assert_close(
        path.tangent(position), (path.point(position + 1e-6) - path.point(position - 1e-6)) / 2e-6
    )
    gradient = torch.randn_like(expected)
    expected.backward(gradient)
    torch.testing.assert_close(path.coefficient_gradient(position, gradient), coefficients.grad)


def test_noise_is_across_the_path_and_has_the_radius():
    path, _, _ = random_path()
    noise = cylinder_point(path, 0.4, 6.0) - path.point(0.4)
    assert noise.norm().item() == pytest.approx(6)
    assert (noise @ path.tangent(0.4)).item() == pytest.approx(0, abs=1e-9)
    norms = torch.stack(
        [(cylinder_point(path, 0.4, 6.0, inside=True) - path.point(0.4)).norm() for _ in range(500)]
    )
    assert norms.max() <= 6
    assert norms.mean().item() == pytest.approx(3, abs=0.3)


def test_the_ensemble_is_the_mean_plus_noise_of_the_expected_norm():
    path, _, _ = random_path()
    positions = torch.linspace(0.7, 0.8, 10).tolist()
    mean = torch.stack([path.point(position) for position in positions]).mean(dim=0)
    torch.testing.assert_close(ensemble(path, positions, 0), mean)
    squares = torch.stack([(ensemble(path, positions, 6) - mean).square().sum() for _ in range(200)])
    assert squares.mean().sqrt().item() == pytest.approx(6 / math.sqrt(30), rel=0.1)
