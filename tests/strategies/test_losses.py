"""Each loss against a value worked out with plain loops."""

from math import exp, hypot, log

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from avalanche_subspace.strategies import losses
from avalanche_subspace.strategies.herding import class_means, cluster_centres, herd


def test_nca_is_cross_entropy_where_the_true_class_leads_and_more_elsewhere():
    scores = torch.tensor([[-1.0, -2.0, -4.0]])
    assert losses.nca(scores, torch.tensor([0]), 2.0) == pytest.approx(log(1 + exp(-2) + exp(-6)))
    assert losses.nca(scores, torch.tensor([1]), 2.0) == pytest.approx(log(2 * exp(-2) + exp(-8)) + 4)


def test_nca_margin_lowers_the_true_class_alone():
    value = losses.nca(torch.tensor([[-1.0, -2.0]]), torch.tensor([0]), 1.0, margin=0.6)
    assert value == pytest.approx(log(1 + exp(-0.4)))


def test_pod_flat():
    ours, theirs = torch.tensor([[3.0, 4.0], [1.0, 0.0]]), torch.tensor([[4.0, 3.0], [-2.0, 0.0]])
    assert losses.pod_flat(ours, theirs) == pytest.approx((1 - 24 / 25 + 2) / 2)


def test_pod_spatial():
    def pooled(image):
        rows = [sum(v * v for v in row) for channel in image.tolist() for row in channel]
        columns = [
            sum(v * v for v in column) for channel in image.tolist() for column in zip(*channel, strict=True)
        ]
        return np.array(rows + columns) / hypot(*rows, *columns)

    ours, theirs = ([torch.randn(2, 3, 4, 5), torch.randn(2, 6, 2, 3)] for _ in range(2))
    distances = [
        hypot(*(pooled(a[i]) - pooled(b[i]))) for a, b in zip(ours, theirs, strict=True) for i in range(2)
    ]
    assert losses.pod_spatial(ours, theirs) == pytest.approx(np.mean(distances))


def test_pod_spatial_has_a_finite_gradient_at_the_teacher():
    maps = torch.randn(2, 3, 4, 4, requires_grad=True)
    losses.pod_spatial([maps], [maps.detach()]).backward()
    assert maps.grad.eq(0).all()


def test_bce_averages_over_the_outputs():
    value = losses.one_hot_bce(torch.tensor([[2.0, -1.0, 0.0]]), torch.tensor([0]))
    assert value == pytest.approx((log(1 + exp(-2)) + log(1 + exp(-1)) + log(2)) / 3)


def test_distillation_covers_the_old_classes_and_is_divided_by_their_number():
    student, teacher = torch.tensor([[0.5, 0.5, 9.0]]), torch.tensor([[0.2, 0.8]]).log()
    assert losses.softmax_distillation(student, teacher) == pytest.approx(
        (0.2 * log(0.4) + 0.8 * log(1.6)) / 2
    )


def test_herding_by_hand():
    # The mean points at 40°. The pick at 30° leaves a target at 54°, so 60° comes before 20°.
    angles = torch.tensor([20.0, 90.0, 30.0, 0.0, 60.0]).deg2rad()
    features = torch.stack([angles.cos(), angles.sin()], dim=1) * torch.tensor([[5.0], [1], [2], [3], [1]])
    assert herd(features, 2) == [2, 4]


@pytest.mark.parametrize("seed", range(3))
def test_herded_samples_follow_the_mean_better_than_random_ones(seed):
    units = F.normalize(torch.randn(200, 8, generator=torch.Generator().manual_seed(seed)) + 0.5, dim=1)
    picks = herd(units, 20)
    assert len(set(picks)) == 20
    assert herd(units, 5) == picks[:5]
    errors = [
        (units[rows].mean(dim=0) - units.mean(dim=0)).norm() for rows in (picks, *torch.arange(200).split(20))
    ]
    assert errors[0] < min(errors[1:])


def test_herding_fills_a_shortfall_and_stops_at_the_class_size():
    assert herd(torch.ones(4, 2), 3) == [0, 1, 2]
    assert sorted(herd(torch.randn(4, 2), 9)) == [0, 1, 2, 3]


def test_class_means_are_of_unit_features():
    features, labels = torch.tensor([[9.0, 0], [0, 1], [0, -2]]), torch.tensor([7, 7, 3])
    expected = torch.tensor([[0.5**0.5, 0.5**0.5], [0, -1]])
    torch.testing.assert_close(class_means(features, labels, torch.tensor([7, 3])), expected)


def test_cluster_centres_are_not_renormalised_and_repeat_if_they_must():
    features = torch.tensor([[4.0, 3], [4, -3], [-1, 0]])
    torch.testing.assert_close(cluster_centres(features, 2)[:, 0].sort().values, torch.tensor([-1, 0.8]))
    assert cluster_centres(features[[2, 2]], 3).tolist() == [[-1, 0]] * 3
