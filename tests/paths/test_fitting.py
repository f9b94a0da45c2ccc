import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

from avalanche_subspace.core.endpoints import Endpoints, snapshot
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.methods.eopc.head_start import with_new_rows
from avalanche_subspace.paths.base import MemoryBatch
from avalanche_subspace.paths.fitting import fit, load_ensemble, make_path, split_cross_entropy
from avalanche_subspace.paths.settings import RECIPES, PathSettings
from tests.helpers import blobs, network


class Pair:
    """Two BatchNorm networks, and the path between them."""

    def __init__(self):
        self.x, self.y = blobs(dtype=torch.float64).tensors
        self.start, self.end = (network("fixed", nn.BatchNorm1d(8)).double() for _ in range(2))
        for model in (self.start, self.end):
            nn.init.normal_(model[1].weight), nn.init.normal_(model[1].bias)
            model(self.x)
            model.eval()
        self.model = copy.deepcopy(self.end)
        self.endpoints = Endpoints(Weights(self.model), start=snapshot(Weights(self.start)))
        self.path = make_path(self.endpoints, PathSettings())

    def fit(self, settings):
        batch = MemoryBatch(lambda: (self.model[:-1](self.x), self.model(self.x)), self.y, self.y < 4)
        return list(fit(self.path, self.endpoints, lambda: [batch], settings))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_fitted_path_has_the_logits_of_its_end_models(recipe):
    pair = Pair()
    pair.fit(replace(RECIPES[recipe], switch_point=0.75, epochs=3))
    assert pair.path.coefficients.abs().max() > 1e-4
    for position, expected in ((0.0, pair.start), (1.0, pair.end)):
        pair.endpoints.load_point(pair.path.point(position), position)
        torch.testing.assert_close(pair.model(pair.x), expected(pair.x))


def test_one_step_equals_the_specification_written_out():
    pair = Pair()
    v, w = pair.start.state_dict(), pair.end.state_dict()
    names = [name for name, _ in pair.end.named_parameters()]
    omega = (4 * torch.arange(4, dtype=torch.float64) + 1) * torch.pi / 2
    gradient, total = torch.zeros(2, len(names), 4, dtype=torch.float64), 0
    for position in torch.linspace(0.1, 0.95, 10, dtype=torch.float64):
        point = {
            name: (1 - position) * v[name] + position * w[name] for name in v if v[name].is_floating_point()
        }
        leaves = [point[name].requires_grad_() for name in names]
        body = {name: tensor for name, tensor in point.items() if not name.startswith("3.")}
        features = functional_call(pair.end[:-1], body, pair.x)
        logits = F.linear(features, point["3.weight"], point["3.bias"])
        teacher, rows = (pair.start, pair.y < 4) if position < 0.75 else (pair.end, pair.y >= 0)
        loss = ((position - 0.5).abs() + 0.1) * F.cross_entropy(logits[rows], pair.y[rows])
        loss = loss + (1 - F.cosine_similarity(features, teacher[:-1](pair.x).detach())).mean()
        total += loss.item() / 10
        for layer, (name, g) in enumerate(zip(names, torch.autograd.grad(loss, leaves), strict=True)):
            gradient[0, layer] += (g.clamp(-0.05, 0.05) * v[name]).sum() * (omega * position).cos() / 10
            gradient[1, layer] += (g.clamp(-0.05, 0.05) * w[name]).sum() * (omega * position).sin() / 10

    losses = pair.fit(replace(RECIPES["code"], epochs=1, radius=0, gradient_clamp=0.05))
    assert losses == pytest.approx([total])
    torch.testing.assert_close(pair.path.coefficients, -0.1 * (gradient - gradient.mean(dim=2, keepdim=True)))


def test_fitting_lowers_the_loss_and_a_milestone_shortens_the_steps():
    settings = PathSettings(switch_point=0.75, epochs=8, sampling="grid", points=10, lr=0.02)
    losses = Pair().fit(settings)
    assert losses == sorted(losses, reverse=True)
    torch.manual_seed(0)
    assert Pair().fit(replace(settings, lr=0.2, lr_milestones=(0,))) == pytest.approx(losses)


@pytest.mark.parametrize(("logit_scale", "is_bounded"), [(0.01, False), (100, True)])
def test_the_automatic_rate_is_the_authors_until_a_step_would_be_long(logit_scale, is_bounded):
    steps = []
    for lr in ("auto", 0.1):
        torch.manual_seed(0)
        pair = Pair()
        pair.model.register_forward_hook(lambda _, __, logits: logit_scale * logits)
        pair.fit(PathSettings(switch_point=0.75, epochs=1, feature_weight=0, lr=lr))
        steps.append(pair.path.coefficients.flatten())
    automatic, plain = steps
    torch.testing.assert_close(F.normalize(automatic, dim=0), F.normalize(plain, dim=0))
    assert 0.025 < automatic.norm() <= 0.05 < plain.norm() if is_bounded else torch.equal(automatic, plain)


@pytest.mark.parametrize(("late_loss", "expected"), [("all", 2.0), ("new", 3.0), ("old+new", 4.5)])
def test_the_loss_is_split_at_the_switch_point(late_loss, expected):
    probabilities = torch.tensor([-1.0, -2.0, -3.0]).exp()
    logits = torch.stack([probabilities, 1 - probabilities], dim=1).log()
    batch = MemoryBatch(None, torch.zeros(3, dtype=torch.long), torch.tensor([True, True, False]))
    settings = PathSettings(late_loss=late_loss, switch_point=0.75)
    assert split_cross_entropy(logits, batch, 0.2, settings).item() == pytest.approx(0.4 * 1.5)
    assert split_cross_entropy(logits, batch, 0.75, settings).item() == pytest.approx(0.35 * expected)
    assert split_cross_entropy(logits, replace(batch, is_old=batch.is_old & False), 0.2, settings) == 0


def test_the_ensemble_interpolates_running_statistics():
    pair = Pair()
    load_ensemble(pair.path, pair.endpoints, PathSettings(switch_point=0.6))
    for name in ("1.running_mean", "1.running_var", "0.weight"):
        start, end, kept = (model.state_dict()[name] for model in (pair.start, pair.end, pair.model))
        torch.testing.assert_close(kept, start.lerp(end, 0.6))


@pytest.mark.parametrize(
    ("rule", "deviation"),
    [("kaiming", 0.1), ("xavier", (2 / 400) ** 0.5), ("normal", 2), ("uniform", 2 / 3**0.5)],
)
def test_random_head_starts_have_their_scale(rule, deviation):
    head = nn.Linear(300, 150)
    earlier = nn.Linear(300, 50)
    endpoints, new = Endpoints(Weights(head), start=snapshot(Weights(earlier))), torch.arange(150) >= 50
    endpoints.start = with_new_rows(endpoints.start, endpoints, {"weight": new, "bias": new}, rule, scale=2)
    assert torch.equal(endpoints.start["weight"][:50], earlier.weight)
    assert endpoints.start["weight"][50:].std().item() == pytest.approx(deviation, rel=0.03)
    assert not endpoints.start["bias"][50:].any()
