"""Whatever the model and the optimiser, at a very high strength the old outputs stay put, or we raise."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from avalanche_subspace import Protection

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore")
WIDTH = 8


class Own(nn.Module):
    """A bare parameter, a layer that is also used outside its call, and statistics of its own."""

    def __init__(self):
        super().__init__()
        self.gate, self.inner = nn.Parameter(torch.ones(WIDTH)), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("centre", torch.zeros(WIDTH))

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.detach().mean(dim=0), 0.1)
        return self.gate * self.inner(x - self.centre) @ self.inner.weight


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(*[x.view(-1, 2, WIDTH // 2)] * 3)[0].flatten(1)


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x.view(-1, 2, WIDTH // 2))[0].flatten(1)


class Shifted(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros_like(weight))

    def forward(self, weight):
        return weight + self.shift


def linear():
    return nn.Linear(WIDTH, WIDTH)


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


LAYERS = [
    linear,
    tied,
    Own,
    nn.PReLU,
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: Attention(WIDTH // 2, 2, batch_first=True),
    lambda: Recurrent(WIDTH // 2, WIDTH // 2, batch_first=True),
    lambda: nn.Sequential(nn.Unflatten(1, (2, -1)), nn.Conv1d(2, 2, 3, padding=1), nn.Flatten()),
    lambda: nn.Sequential(nn.Unflatten(1, (2, -1)), nn.ConvTranspose1d(2, 2, 3, padding=1), nn.Flatten()),
    lambda: parametrizations.weight_norm(linear()),
    lambda: parametrizations.orthogonal(linear()),
]


def adapter(kind, **options):
    return lambda model: peft.get_peft_model(model, kind(target_modules=["first"], **options))


def in_place(change):
    return lambda model: (change(model), model)[1]


CHANGES = [
    lambda model: model,
    adapter(peft.LoraConfig, r=2),
    adapter(peft.LoraConfig, r=2, use_dora=True),
    adapter(peft.LoraConfig, r=2, modules_to_save=["last"]),
    adapter(peft.LoraConfig, r=2, lora_bias=True),
    adapter(peft.IA3Config, feedforward_modules=[]),
    adapter(peft.LoKrConfig, r=2),
    adapter(peft.VeraConfig, r=2),
    in_place(lambda m: parametrize.register_parametrization(m.first, "weight", Shifted(m.first.weight))),
    in_place(lambda m: parametrizations.weight_norm(m.first)),
    in_place(lambda m: prune.identity(m.first, "weight")),
    in_place(lambda m: setattr(m, "first", copy.deepcopy(m.first))),
    in_place(lambda m: setattr(m, "first", nn.Sequential(m.first, nn.PReLU(init=1.0)))),
]


class Lookahead(torch.optim.SGD):
    """It keeps slow weights, and pulls the model to them every other step."""

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p].setdefault("slow", p.clone())
        super().step()
        self.defaults["is_due"] = not self.defaults.get("is_due", True)
        for p in self.param_groups[0]["params"] if self.defaults["is_due"] else ():
            p.copy_(self.state[p]["slow"].lerp_(p, 0.5))


OPTIMIZERS = [
    lambda ps: [torch.optim.SGD(ps, lr=0.2, momentum=0.5, weight_decay=0.01)],
    lambda ps: [torch.optim.AdamW(ps, lr=0.02, fused=True)],
    lambda ps: [Lookahead(ps, lr=0.3)],
    lambda ps: [torch.optim.Adam(some, lr=0.02) for some in (ps[::2], ps[1::2]) if some],
]


def drift(seed, strength):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    model = nn.Sequential()
    model.first = linear()
    model.middle = nn.Sequential(*(m for make in choose.choices(LAYERS, k=2) for m in (make(), nn.Tanh())))
    model.last = nn.Linear(WIDTH, WIDTH)
    change, is_measured_first = CHANGES[seed % len(CHANGES)], choose.random() < 0.5
    old, new = torch.randn(256, WIDTH), torch.randn(32, WIDTH) + 1
    model = model if is_measured_first else change(model)
    guard = Protection(model, strength=strength)
    guard.remember(old.split(32))
    model = change(model) if is_measured_first else model
    before = model.eval()(old).detach()
    optimizers = choose.choice(OPTIMIZERS)([p for p in model.parameters() if p.requires_grad])
    for optimizer in optimizers[: choose.choice([1, 2])]:
        guard.attach(optimizer)
    for _ in range(6):
        model.train().zero_grad()
        F.cross_entropy(model(new), new.argmax(dim=1)).backward()
        for optimizer in optimizers:
            optimizer.step()
    return (model.eval()(old) - before).norm().item()


def test_the_old_outputs_stay_put_or_we_raise():
    held = 0
    for seed in range(5 * len(CHANGES)):
        try:
            moved = drift(seed, 1e9)
        except ValueError as error:
            assert "Protection" in str(error), seed
        else:
            assert moved < 0.02 * drift(seed, 0), seed
            held += 1
    assert held > 2 * len(CHANGES)
