"""Protection, GPM and the projection in a loop of the user's own."""

import copy
import io
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avalanche_subspace import GPM, Protection, SubspaceProjection, hessian_spectrum
from tests.helpers import dense_hessian, random_state, top_pairs
from tests.plain import flat, mlp, train, two_tasks

each_method = pytest.mark.parametrize(
    "method",
    [Protection, partial(Protection, curvature="hessian", k=4), GPM],
    ids=["kronecker", "hessian", "gpm"],
)


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), lr=0.1, **options)


def protected(method=Protection, optimizer=sgd, model=None):
    """A model that remembers the first task, its attached optimiser, and the second task."""
    torch.manual_seed(0)
    model, (first, second) = model or mlp(), two_tasks()
    guard, optimizer = method(model), optimizer(model)
    guard.attach(optimizer)
    guard.remember(first)
    return model, optimizer, second


def test_nothing_plain_imports_avalanche():
    names = "Protection, GPM, SubspaceProjection, hessian_spectrum, CurvaturePath, load_results"
    code = f"from avalanche_subspace import {names}; import sys; sys.exit('avalanche' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("method", [partial(Protection, strength=100), partial(GPM, threshold=0.999)])
def test_the_first_task_is_kept_under_batch_norm_and_model_train(method):
    drifts = []
    for guarded in (False, True):
        torch.manual_seed(0)
        model, (first, second) = mlp(nn.BatchNorm1d(8)), two_tasks()
        guard, optimizer = method(model), sgd(model)
        handle = guard.attach(optimizer)
        train(model, optimizer, first)
        guard.remember(first) if guarded else handle.remove()
        before, mean = model.eval()(first[0][0]), model[1].running_mean.clone()
        train(model, optimizer, second)
        assert torch.equal(mean, model[1].running_mean) == guarded
        drifts.append((model.eval()(first[0][0]) - before).norm())
        handle.remove()
        assert model.train()[1].training
    assert drifts[1] < 0.2 * drifts[0]


@each_method
def test_remembering_changes_nothing(method):
    model, [first, _] = mlp(nn.BatchNorm1d(8), nn.Dropout()), two_tasks()
    train(model, sgd(model), first)
    loader = torch.utils.data.DataLoader(
        [s for x, y in first for s in zip(x, y, strict=True)], 8, shuffle=True
    )

    def state():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        return [t.tolist() for t in tensors], [m.training for m in model.modules()], random_state()

    before = state()
    method(model).remember(loader)
    assert state() == before


@each_method
def test_accumulation_gives_the_weights_of_the_whole_batch(method):
    outcomes = []
    for parts in (1, 4):
        model, optimizer, second = protected(method)
        for x, y in second:
            optimizer.zero_grad()
            for xs, ys in zip(x.chunk(parts), y.chunk(parts), strict=True):
                (F.cross_entropy(model(xs), ys) / parts).backward()
            optimizer.step()
        outcomes.append(flat(model))
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_changes_no_bit(fused):
    model, optimizer, [(x, y), *_] = protected(
        optimizer=lambda m: torch.optim.AdamW(m.parameters(), fused=fused)
    )
    scaler, before = torch.amp.GradScaler("cpu"), flat(model)
    scaler.scale(F.cross_entropy(model(x), y) * torch.inf).backward()
    scaler.step(optimizer)
    assert torch.equal(flat(model), before)


def test_bfloat16_weights_do_not_drift_along_protected_directions():
    model = nn.Linear(6, 40, bias=False).bfloat16()
    direction = F.normalize(torch.ones(6), dim=0)
    guard, optimizer = GPM(model), torch.optim.SGD(model.parameters(), lr=2e-3)
    guard.remember([torch.ones(4, 6).bfloat16()])
    guard.attach(optimizer)
    before = model.weight.detach().float()
    model.weight.grad = torch.randn(40, 6).bfloat16()
    for _ in range(200):
        optimizer.step()
    change = model.weight.detach().float() - before
    assert (change @ direction).norm() < 0.01 * change.norm()


class Subclass(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Wrapper:
    def __init__(self, inner):
        self.inner, self.param_groups, self.zero_grad = inner, inner.param_groups, inner.zero_grad

    def step(self):
        self.inner.step()


@pytest.mark.parametrize("make", [lambda m: Subclass(m.parameters(), lr=0.1), lambda m: Wrapper(sgd(m))])
def test_each_change_is_filtered_once(make):
    outcomes = []
    for each in (sgd, make):
        model, optimizer, second = protected(optimizer=each)
        train(model, optimizer, second)
        outcomes.append(flat(model))
    assert torch.equal(*outcomes)


@each_method
def test_the_state_moves_between_a_bare_and_a_wrapped_model(method):
    model, (first, second) = mlp(), two_tasks()
    twin, guard, file = copy.deepcopy(model), method(model), io.BytesIO()
    guard.remember(first)
    torch.save(guard.state_dict(), file)
    other = method(torch.compile(nn.DataParallel(twin)))
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for each, network in ((guard, model), (other, twin)):
        each.attach(optimizer := sgd(network))
        train(network, optimizer, second)
    assert torch.equal(flat(model), flat(twin))
    with pytest.raises(ValueError, match="which this model lacks"):
        method(nn.Sequential(nn.Identity(), mlp())).load_state_dict(guard.state_dict())


def test_training_is_never_unprotected_in_silence():
    model, (first, second) = mlp(), two_tasks()
    guard = Protection(model)
    with pytest.raises(ValueError, match="holds none of the weights"):
        guard.attach(sgd(copy.deepcopy(model)))
    guard.remember(first)
    train(model, sgd(model), second)
    with pytest.raises(ValueError, match="moved outside"):
        guard.remember(second)


def test_batches_may_be_tensors_tuples_mappings_or_anything_with_forward():
    class Keyed(nn.Sequential):
        def forward(self, x):
            return super().forward(x)

    model, [first, _], states = Keyed(*mlp()), two_tasks(), []
    odd = [{"deep": [x]} for x, _ in first], lambda model, batch: model(batch["deep"][0])
    for data, forward in (
        (first, None),
        ([x for x, _ in first], None),
        ([{"x": x} for x, _ in first], None),
        odd,
    ):
        (guard := Protection(model, forward=forward)).remember(data)
        states.append(guard.state_dict()["kept"]["layers"]["0"]["outputs"])
    assert all(torch.equal(states[0], state) for state in states)


def test_the_spectrum_and_the_projection_follow_the_dense_hessian():
    model, [first, _] = mlp().double(), two_tasks(torch.float64)
    values, vectors = top_pairs(dense_hessian(model, *map(torch.cat, zip(*first, strict=True))), 2)
    torch.testing.assert_close(hessian_spectrum(model, first, k=2, tolerance=1e-7).values, values)
    projection, before = SubspaceProjection(model, "bulk", k=2, solver="lanczos"), flat(model)
    projection.attach(optimizer := torch.optim.Adam(model.parameters()))
    projection.follow(first)
    train(model, optimizer, first[:1], epochs=1)
    change = flat(model) - before
    assert (vectors @ change).norm() < 0.02 * change.norm()
