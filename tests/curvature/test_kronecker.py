import pytest
import torch
from torch import nn
from torch.func import functional_call, jacrev

from avalanche_subspace.core.data.objective import Passes
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.curvature.blocks.layout import MatrixLayout
from avalanche_subspace.curvature.estimation.estimator import Estimator
from avalanche_subspace.curvature.layers import as_layer, factorable_layers


def moments_of(model, x, repeats=1):
    passes = Passes([lambda: [model(x)]] * repeats)
    return Estimator(Weights(model)).measure_parameters(passes, dict(model.named_parameters()))


def factors_of(moments, name):
    return moments.gradients["identity"].factors[name].dense()[0], moments.inputs[name].factor.dense()[0]


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (nn.Linear(4, 3), (2, 5, 4)),
        (nn.Linear(4, 3, bias=False), (2, 4)),
        (nn.Conv1d(2, 3, 3, padding="same", dilation=2), (2, 2, 9)),
        (nn.Conv2d(4, 6, (2, 3), stride=(2, 1), padding=1, groups=2, padding_mode="reflect"), (2, 4, 5, 6)),
        (nn.Conv3d(2, 2, 2, stride=2, bias=False), (2, 2, 4, 5, 4)),
    ],
)
def test_a_layer_is_its_matrix_times_its_input_rows(module, shape):
    layer, x = as_layer(module, module.bias is not None), torch.randn(shape)
    parameters = dict(module.named_parameters())
    layout = MatrixLayout("weight", "bias" if layer.has_bias else None, bias_input=0.5, groups=layer.groups)
    matrix, rows = (
        layout.join(parameters),
        nn.functional.pad(layer.input_rows(x), (int(layer.has_bias), 0), value=0.5),
    )
    torch.testing.assert_close(rows @ matrix.mT, layer.output_rows(module(x)))
    torch.testing.assert_close(layout.split(matrix, parameters), parameters, atol=0, rtol=0)


def test_the_factors_are_those_of_curvlinops():
    curvlinops = pytest.importorskip("curvlinops")
    # With one output, the random sign squares away and both are exact.
    layers = [nn.Conv2d(2, 3, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(48, 4), nn.Tanh()]
    model, x = nn.Sequential(*layers, nn.Linear(4, 1)).double(), torch.randn(7, 2, 4, 4).double()
    moments = moments_of(model, x)
    for name, positions in (("0", 16), ("3", 1), ("5", 1)):
        module = model.get_submodule(name)
        theirs = curvlinops.KFACLinearOperator(
            model,
            nn.MSELoss(reduction="sum"),
            [module.weight],
            [(x, torch.zeros(7, 1).double())],
            fisher_type="type-2",
        )
        outputs, inputs = factors_of(moments, name)
        ours = torch.kron(outputs, inputs[1:, 1:].contiguous())
        torch.testing.assert_close(2 * ours / (7 * positions), theirs @ torch.eye(len(ours)).double())


def test_on_one_sample_the_moments_approach_the_dense_matrix():
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True), nn.LayerNorm(4), nn.Linear(4, 2))
    model[0].bias.data.copy_(torch.tensor([-9.0, 1, 2, 3]))
    x = torch.randn(1, 3)
    jacobians = jacrev(lambda p: functional_call(model, p, x)[0])(dict(model.named_parameters()))
    moments = moments_of(model, x.expand(4000, 3))
    jacobian = torch.cat(
        [jacobians["0.bias"][:, :, None] * x.square().mean().sqrt(), jacobians["0.weight"]], dim=2
    ).flatten(1)
    dense, ours = (
        jacobian.T @ jacobian,
        torch.kron(*factors_of(moments, "0")) / 4000**2,
    )
    assert torch.dist(ours, dense) < 0.05 * dense.norm()
    diagonal = moments_of(model, x.expand(2, 3), 300).gradients["identity"].diagonals["2.weight"] / 600
    torch.testing.assert_close(diagonal, jacobians["2.weight"].square().sum(dim=0), rtol=0.25, atol=1e-6)


def test_tied_wide_and_reparametrised_layers_are_not_factored():
    model = nn.ModuleDict({name: nn.Linear(3, 3) for name in ("plain", "tied", "twin", "normed")})
    model["twin"].weight, model["wide"] = model["tied"].weight, nn.Linear(6000, 1)
    nn.utils.parametrizations.weight_norm(model["normed"])
    assert list(factorable_layers(Weights(model), dict(model.named_parameters()))) == ["plain"]
