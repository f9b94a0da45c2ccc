"""``penalty``, ``@`` and ``solve`` against dense matrices, in float64."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.func import functional_call, jacrev

from avalanche_subspace import Curvature
from tests.plain import in_batches, sentences, tiny_gpt2


def measured(model, x, **settings):
    curvature = Curvature(model, **settings)
    curvature.add(x.split(16))
    return curvature


def as_vector(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def as_tensors(vector, like):
    pieces = vector.split([tensor.numel() for tensor in like.values()])
    return {
        name: piece.view(tensor.shape) for (name, tensor), piece in zip(like.items(), pieces, strict=True)
    }


def random_like(model):
    return {name: torch.randn_like(parameter) for name, parameter in model.named_parameters()}


def moved(model, delta):
    other = copy.deepcopy(model)
    for name, change in delta.items():
        other.get_parameter(name).data += change
    return other


def mixed_model():
    convolution = nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 4, 2, groups=2), nn.Flatten()
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), *convolution, nn.Tanh(), nn.Linear(8, 3)).double()


MODELS = {
    "mixed": lambda: (mixed_model(), 5 * torch.randn(64, 4).double(), {}),
    "low-rank": lambda: (nn.Linear(1030, 1).double(), 5 * torch.randn(64, 1030).double(), {"rank": 4}),
}


def test_for_one_linear_output_it_is_the_dense_gauss_newton_matrix():
    model, x = nn.Linear(4, 1).double(), 7 * torch.randn(48, 4).double() + 2
    parameters = dict(model.named_parameters())
    jacobian = jacrev(lambda p: functional_call(model, p, x)[:, 0])(parameters)
    rows = torch.cat([each.flatten(1) for each in jacobian.values()], dim=1).detach()
    matrix, curvature, delta = rows.T @ rows / len(x), measured(model, x), random_like(model)
    vector = as_vector(delta)
    torch.testing.assert_close(as_vector(curvature @ delta), matrix @ vector)
    torch.testing.assert_close(curvature.penalty(moved(model, delta)), vector @ matrix @ vector)
    solution = torch.linalg.solve(matrix + 0.3 * torch.eye(5).double(), vector)
    torch.testing.assert_close(as_vector(curvature.solve(delta, damping=0.3)), solution)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("with_biases", [True, False])
def test_solve_inverts_the_dense_matrix_of_the_products(kind, with_biases):
    model, x, settings = MODELS[kind]()
    curvature = measured(model, x, **settings)
    curvature.add((x + 1).split(16))
    given = {name: value for name, value in random_like(model).items() if with_biases or "bias" not in name}
    identity = torch.eye(len(as_vector(given))).double()
    matrix = torch.stack([as_vector(curvature @ as_tensors(column, given)) for column in identity])
    torch.testing.assert_close(matrix, matrix.T)
    expected = torch.linalg.solve(matrix + 1e-3 * identity, as_vector(given))
    torch.testing.assert_close(as_vector(curvature.solve(given, damping=1e-3)), expected)


@pytest.mark.parametrize("kind", MODELS)
def test_the_penalty_is_the_sum_of_the_changes_and_has_twice_the_product_as_its_gradient(kind):
    model, x, settings = MODELS[kind]()
    curvature, delta = measured(model, x, **settings), random_like(model)
    other, product = moved(model, delta), curvature @ delta
    penalty = curvature.penalty(other)
    assert penalty.item() == pytest.approx(sum(curvature.change(other).values()))
    torch.testing.assert_close(penalty, as_vector(delta) @ as_vector(product))
    penalty.backward()
    gradients = {name: parameter.grad for name, parameter in other.named_parameters()}
    torch.testing.assert_close(gradients, {name: 2 * value for name, value in product.items()})
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_heads_new_rows_are_free():
    model, x = nn.Linear(4, 2).double(), torch.randn(32, 4).double()
    grown = nn.Linear(4, 5).double()
    measured(model, x).penalty(grown).backward()
    assert grown.weight.grad[:2].all() and not grown.weight.grad[2:].any()


def test_real_values_are_not_centred_as_logits_are():
    model, x = nn.Linear(4, 3).double(), torch.randn(4096, 4).double()
    shifted = moved(model, {"bias": torch.ones(3)})
    assert measured(model, x, samples=4096).penalty(shifted).item() == pytest.approx(0, abs=1e-12)
    as_values = measured(model, x, samples=4096, outputs="values")
    assert as_values.penalty(shifted).item() == pytest.approx(3, rel=0.05)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_the_penalty_reaches_lora_and_refuses_other_adapters():
    peft, base = pytest.importorskip("peft"), tiny_gpt2()
    curvature = Curvature(base)
    curvature.add(in_batches(sentences(1, 9)))

    def adapted(**options):
        config = peft.LoraConfig(r=2, target_modules=["c_fc"], init_lora_weights=False, **options)
        return peft.get_peft_model(copy.deepcopy(base), config)

    penalty = curvature.penalty(model := adapted())
    assert penalty.item() == pytest.approx(sum(curvature.change(model).values()), rel=1e-4)
    penalty.backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    with pytest.raises(ValueError, match="other than plain LoRA"):
        curvature.penalty(adapted(use_dora=True))


def test_a_pickle_holds_plain_data_and_gives_the_same_products():
    model, x, _ = MODELS["mixed"]()
    curvature, delta = measured(model, x), random_like(model)
    stored = pickle.dumps(curvature)
    assert stored.count(b"avalanche_subspace") == 1
    torch.testing.assert_close(pickle.loads(stored) @ delta, curvature @ delta, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda curvature, model: curvature.penalty(model), "compares two models"),
        (lambda curvature, model: curvature @ {"other": torch.zeros(2)}, "no parameter other"),
        (lambda curvature, model: curvature @ {"bias": torch.zeros(3)}, r"shape \(3,\)"),
        (lambda curvature, model: curvature.solve({"bias": None}, 1.0), "no tensor"),
        (lambda curvature, model: curvature.solve({"bias": torch.zeros(2)}, 0), "damping must be above 0"),
        (lambda curvature, model: Curvature(model) @ {"bias": torch.zeros(2)}, "a task has been added"),
        (lambda curvature, model: Curvature(model, outputs="scores"), "outputs must be one of"),
    ],
)
def test_misuse_is_named(call, message):
    model = nn.Linear(4, 2)
    with pytest.raises((ValueError, TypeError), match=message):
        call(measured(model, torch.randn(8, 4)), model)
