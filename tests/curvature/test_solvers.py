import subprocess
import sys

import pytest
import torch
from torch import nn

from avalanche_subspace.curvature import ConvergenceWarning, Hessian, HessianSampler, Lanczos, Tracker
from avalanche_subspace.curvature.hessian import krylov
from tests.helpers import assert_orthonormal, blobs, dense_hessian, overlap, sampler_for, top_pairs


class Quadratic:
    """A loss whose Hessian has the given eigenvalues, and can be changed between steps."""

    def __init__(self, values, dtype=torch.float64):
        self.values = torch.as_tensor(values, dtype=dtype)
        self.axes = torch.linalg.qr(torch.randn(len(values), len(values), dtype=dtype)).Q
        weight = torch.zeros(len(values), dtype=dtype, requires_grad=True)
        self.sampler = HessianSampler(
            lambda _: (self.values * (self.axes @ weight).square()).sum() / 2,
            {"w": weight},
            lambda i: (i,),
            8,
        )

    def turn(self, angle, first, second):
        pair = self.axes[[first, second]]
        self.axes = self.axes.clone()
        self.axes[first] = pair[0] * torch.tensor(angle).cos() + pair[1] * torch.tensor(angle).sin()
        self.axes[second] = pair[1] * torch.tensor(angle).cos() - pair[0] * torch.tensor(angle).sin()


class Krylov:
    def solve(self, sampler, k):
        options = {"tolerance": 1e-3, "max_products": 2000, "generator": sampler.generator}
        return krylov.solve(sampler.fixed(), k, **options).subspace


CONVERGED = [Lanczos, Krylov]


@pytest.mark.parametrize("solver", CONVERGED)
@pytest.mark.parametrize("k", [1, 10, 30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_untrained_network_agrees_with_dense_eigh(solver, k, dtype, device):
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 6)).to(device, dtype)
    x, y = (tensor.to(device) for tensor in blobs(dtype=dtype).tensors)
    values, vectors = top_pairs(dense_hessian(model, x, y), k)
    found = solver().solve(sampler_for(model, x, y), k)
    assert found.vectors.dtype == dtype
    assert_orthonormal(found.vectors)
    torch.testing.assert_close(found.values, values, rtol=1e-3, atol=0)
    assert overlap(found.vectors, vectors) > 0.999


@pytest.mark.parametrize("solver", [*CONVERGED, Tracker])
def test_large_negative_eigenvalues_stay_out(solver):
    problem = Quadratic([5, 4, 3, *torch.linspace(1, 0, 60), -20, -40, -60, -80, -100, -500])
    solver = solver()
    for _ in range(100 if isinstance(solver, Tracker) else 1):
        found = solver.solve(problem.sampler, 3)
        assert overlap(found.vectors, problem.axes[:3]) > 0.99
    torch.testing.assert_close(found.values, problem.values[:3], rtol=1e-2, atol=0)


@pytest.mark.parametrize("solver", [*CONVERGED, Tracker])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "values",
    [[3, 2, *[0] * 40], [0] * 20, [5, 4, 3, 2, 1], [4] * 5 + torch.linspace(2, 0, 200).tolist()],
    ids=["low rank", "zero", "the whole space", "repeated"],
)
def test_degenerate_spectra_give_k_orthonormal_vectors(solver, values, dtype):
    problem, solver = Quadratic(values, dtype), solver()
    for _ in range(3):
        found = solver.solve(problem.sampler, 5)
    assert_orthonormal(found.vectors)
    torch.testing.assert_close(found.values, problem.values[:5], atol=0.02, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_the_reported_residual_is_the_true_one(seed):
    torch.manual_seed(seed)
    problem = Quadratic(torch.randn(150) * 3)
    found = Lanczos().solve(problem.sampler, 4)
    residuals = problem.sampler.fixed().multiply(found.vectors) - found.values[:, None] * found.vectors
    assert found.residual == pytest.approx((residuals.norm(dim=1) / found.values).max().item(), abs=1e-9)
    assert found.residual <= 1e-3
    torch.testing.assert_close(found.values, problem.values.topk(4).values, rtol=1e-4, atol=0)


def test_a_solve_that_did_not_converge_says_so():
    with pytest.warns(ConvergenceWarning, match="max_products"):
        found = Lanczos(max_products=12).solve(Quadratic(torch.linspace(1, 0, 300)).sampler, 5)
    assert found.residual > 1e-3
    assert_orthonormal(found.vectors)


@pytest.mark.parametrize("solver", [Lanczos, Tracker])
def test_a_nan_hessian_is_an_error(solver):
    with pytest.raises(FloatingPointError, match="Hessian is not finite"):
        solver().solve(Quadratic([1, 2, torch.nan, 3]).sampler, 2)


def test_the_trackers_effort_follows_the_drift(monkeypatch):
    calls, multiply = [], Hessian.multiply
    monkeypatch.setattr(Hessian, "multiply", lambda self, v: calls.append(1) or multiply(self, v))
    effort = {}
    for speed in (0.0, 0.1):
        problem, tracker = Quadratic([9, 7, 5, *torch.linspace(1, -1, 50)]), Tracker()
        tracker.solve(problem.sampler, 3)
        calls.clear()
        for _ in range(100):
            problem.turn(speed, 0, 25)
            assert overlap(tracker.solve(problem.sampler, 3).vectors, problem.axes[:3]) > 0.95
        effort[speed] = len(calls)
    assert effort[0.1] > 4 * effort[0.0]


def test_the_tracker_follows_training_on_fresh_samples(device):
    model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 6)).to(device)
    x, y = (tensor.to(device) for tensor in blobs(per_class=1000).tensors)
    sampler, tracker, optimizer = (
        sampler_for(model, x, y),
        Tracker(),
        torch.optim.SGD(model.parameters(), 0.05),
    )
    overlaps, errors = [], []
    for step in range(200):
        found = tracker.solve(sampler, 5)
        if step % 20 == 0:
            values, vectors = top_pairs(dense_hessian(model, x, y), 5)
            assert_orthonormal(found.vectors)
            overlaps.append(overlap(found.vectors, vectors))
            errors.append((found.values / values - 1).abs().mean().item())
        batch = torch.randint(len(x), (64,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    assert sum(overlaps) / len(overlaps) > 0.95
    assert sum(errors) / len(errors) < 0.1


def test_the_mathematics_does_not_import_avalanche():
    code = "import sys, avalanche_subspace.curvature, avalanche_subspace.paths.fitting"
    code += "; print('avalanche' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
