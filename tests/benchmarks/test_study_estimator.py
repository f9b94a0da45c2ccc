import pytest
import torch
import torch.nn.functional as F

from avalanche_subspace.curvature import HessianSampler, Lanczos
from avalanche_subspace.models import MLP
from benchmarks.studies.study_estimator import StudyEstimator, mlp_product


def problem(depth):
    torch.manual_seed(depth)
    model, x, y = MLP(input_size=6, width=5, depth=depth, classes=4), torch.randn(64, 6), torch.arange(64) % 4
    sampler = HessianSampler(
        lambda batch: F.cross_entropy(model(batch[0]), batch[1]),
        dict(model.named_parameters()),
        lambda rows: (x[rows], y[rows]),
        len(y),
    )
    return list(model.parameters()), x, y, sampler


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_the_derived_product_equals_autograds(depth):
    parameters, x, y, sampler = problem(depth)
    hessian = sampler.fixed()
    vector = torch.randn(hessian.size)
    torch.testing.assert_close(mlp_product(parameters, x, y, vector), hessian @ vector)


def test_it_is_exact_only_if_every_product_sees_all_samples():
    *_, sampler = problem(2)
    truth = Lanczos().solve(sampler, 2)
    assert StudyEstimator(batch_size=64).solve(sampler, 2).overlap(truth) > 0.999
    assert StudyEstimator(batch_size=4).solve(sampler, 2).overlap(truth) < 0.9
