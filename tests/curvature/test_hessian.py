import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avalanche_subspace.curvature import Hessian, HessianSampler, Subspace
from tests.helpers import dense_hessian, sampler_for


class Residual(nn.Module):
    """Functional calls, a shared weight, a skip connection and a view of a feature map."""

    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(2, 2, 3, padding=1), nn.Linear(18, 3)

    def forward(self, x):
        x = F.relu(self.convolution(torch.relu(self.convolution(x))) + x, inplace=True)
        return self.head(F.max_pool2d(x, kernel_size=2).view(len(x), -1))


def convolutional(*layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(3))


MODELS = {
    "dense": lambda: nn.Sequential(nn.Flatten(), nn.Linear(72, 3), nn.ReLU(), nn.Linear(3, 3, bias=False)),
    "pooled": lambda: convolutional(
        nn.Conv2d(2, 3, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(3, 2, 2), nn.ReLU(True)
    ),
    "strided": lambda: convolutional(
        nn.Conv2d(2, 4, (3, 2), stride=(2, 1), padding=(1, 2), dilation=2, groups=2, bias=False),
        nn.BatchNorm2d(4),
        nn.Tanh(),
        nn.Conv2d(4, 1, 3, padding="same"),
    ),
    "pointwise": lambda: convolutional(
        nn.Conv2d(2, 4, 1, stride=(2, 1)), nn.Tanh(), nn.Conv2d(4, 2, 1, stride=2, padding=1)
    ),
    "reflected": lambda: convolutional(nn.Conv2d(2, 1, 3, padding=1, padding_mode="reflect"), nn.GELU()),
    "residual": Residual,
}


def case(name, dtype=torch.float64, device="cpu", samples=11):
    model, x = MODELS[name]().eval(), torch.randn(samples, 2, 6, 6)
    model(x)
    return model.to(device, dtype), x.to(device, dtype), torch.randint(3, (samples,), device=device)


def hessian_of(model, x, y, parameters=None, **options):
    return Hessian(
        lambda b: F.cross_entropy(model(b[0]), b[1]), parameters or model.parameters(), (x, y), **options
    )


@pytest.mark.parametrize("name", MODELS)
def test_products_equal_the_dense_hessian(name, device):
    model, x, y = case(name, device=device)
    dense = dense_hessian(model, x, y)
    vectors = torch.randn_like(dense[:3])
    torch.testing.assert_close(hessian_of(model, x, y).multiply(vectors), vectors @ dense)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("names", [["0.bias"], ["3.weight", "6.bias"], ["0.weight", "3.bias"]])
def test_a_choice_of_parameters_gives_that_block(names):
    model, x, y = case("pooled")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in names)
    dense = dense_hessian(model, x, y, names)
    vector = torch.randn_like(dense[0])
    torch.testing.assert_close(
        hessian_of(model, x, y, [*map(model.get_parameter, names)]) @ vector, dense @ vector
    )


@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_products_are_within_two_percent(name):
    model, x, y = case(name, torch.float32)
    dense = dense_hessian(model, x, y)
    vectors = torch.randn_like(dense[:3])
    products = hessian_of(model, x, y, product_dtype=torch.bfloat16).multiply(vectors)
    assert products.dtype == torch.float32
    assert 0 < (products - vectors @ dense).norm() < 0.02 * products.norm()


@pytest.mark.parametrize("keep_graph", [True, False])
def test_uneven_chunks_give_the_same_product(keep_graph):
    model, x, y = case("dense", samples=500)
    whole, chunked = hessian_of(model, x, y), hessian_of(model, x, y, chunk_size=166, keep_graph=keep_graph)
    for vector in torch.randn(2, whole.size, dtype=torch.float64):
        torch.testing.assert_close(chunked @ vector, whole @ vector)


def test_least_squares_has_its_closed_form_even_under_no_grad():
    x, weight = torch.randn(20, 4), torch.randn(4, requires_grad=True)
    linear = torch.randn(2, requires_grad=True)
    hessian = Hessian(lambda b: (b[0] @ weight).square().mean() + linear.sum(), [weight, linear], (x,))
    with torch.no_grad():
        torch.testing.assert_close(
            hessian.multiply(torch.eye(6)), torch.block_diag(x.T @ x / 10, torch.zeros(2, 2))
        )


def test_fixed_samples_repeat_and_drawn_ones_do_not():
    model, x, y = case("dense", samples=40)
    sampler = sampler_for(model, x, y, samples=10)
    vector = torch.randn(sampler.fixed().size, dtype=torch.float64)
    assert torch.equal(sampler.fixed() @ vector, sampler.fixed() @ vector)
    assert not torch.allclose(sampler.draw(10) @ vector, sampler.draw(10) @ vector)


def test_draws_cover_the_data_before_repeating():
    drawn, weight = [], torch.ones(1, requires_grad=True)
    sampler = HessianSampler(
        lambda b: weight.square().sum(), {"w": weight}, lambda i: drawn.append(i) or (i,), 30
    )
    for _ in range(3):
        sampler.draw(10)
    assert sorted(torch.cat([indices for indices in drawn if len(indices) == 10]).tolist()) == list(range(30))


def test_overlap_is_the_mean_squared_cosine_of_the_principal_angles():
    angle, axes = torch.tensor(0.3), torch.eye(3)
    plane = Subspace(axes[:2], torch.ones(2))
    tilted = Subspace(torch.stack([axes[1] * angle.cos() + axes[2] * angle.sin(), axes[0]]), torch.ones(2))
    assert plane.overlap(tilted) == pytest.approx((1 + angle.cos().item() ** 2) / 2)


def test_overlap_matches_columns_by_name_when_a_tensor_grew():
    small = Subspace(torch.tensor([[0.6, 0, 0.8]]), torch.ones(1), ("head", "body"), ((1, 2), (1,)))
    grown = Subspace(torch.tensor([[0.6, 0, 0, 0, 0.8]]), torch.ones(1), ("head", "body"), ((2, 2), (1,)))
    assert small.overlap(grown) == grown.overlap(small) == pytest.approx(1)
