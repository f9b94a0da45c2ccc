import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

from avalanche_subspace import GPM, Consolidation, Curvature
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.curvature.layers.fused import unfused, with_inner_layers


def assert_unfused_agrees(module, *inputs, **options):
    def run():
        outputs = [t for t in tree_leaves(module.eval()(*inputs, **options)) if t is not None]
        total = sum(output.sin().sum() for output in outputs)
        return outputs, torch.autograd.grad(total, list(module.parameters()))

    expected = run()
    with unfused(with_inner_layers(Weights(module)).values()):
        assert "forward" in vars(module)
        torch.testing.assert_close(run(), expected)
    assert "forward" not in vars(module)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("layout", ["batch", "single", "packed"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.RNN, {"nonlinearity": "relu", "bias": False}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 2, "dropout": 0.5}),
    ],
)
def test_an_unrolled_recurrent_layer_gives_what_torch_gives(kind, options, layout):
    module, x = kind(3, 5, **options), torch.randn(4, 4, 3)
    packed = pack_padded_sequence(x, [2, 4, 1, 3], enforce_sorted=False)
    x = {"batch": x, "single": x[0], "packed": packed}[layout]
    assert_unfused_agrees(module, x)
    with torch.no_grad():
        state = module(x)[1]
    assert_unfused_agrees(module, x, hx=state)


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_an_unfused_cell_gives_what_torch_gives(kind):
    module, x = kind(3, 5), torch.randn(4, 3)
    assert_unfused_agrees(module, x)
    with torch.no_grad():
        state = module(x)
    assert_unfused_agrees(module, x, state)


@pytest.mark.parametrize("options", [{}, {"kdim": 3, "vdim": 3}, {"add_bias_kv": True, "bias": False}])
def test_unfused_attention_gives_what_torch_gives(options):
    module = nn.MultiheadAttention(6, 2, batch_first=True, **options)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    query, memory = torch.randn(2, 4, 6), torch.randn(2, 5, module.kdim)
    assert_unfused_agrees(module, query, memory, memory, key_padding_mask=torch.eye(2, 5, dtype=torch.bool))
    if module.kdim == 6:
        assert_unfused_agrees(module, query, query, query, need_weights=False)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x):
        return self.block(self.lstm(x)[0]).mean(dim=1)


@pytest.mark.parametrize("method", [Consolidation, GPM])
def test_fused_matrices_get_factors_that_survive_a_state_dict(method):
    model = Reader()
    (first := method(model)).remember([torch.randn(20, 5, 3)])
    (second := method(model)).load_state_dict(first.state_dict())
    diagonal = {name for name, kind in first.treatment.items() if kind == "diagonal"}
    assert diagonal == {name for name, _ in model.named_parameters() if ".norm" in name}
    assert second.free_share == first.free_share < 1


def test_the_factors_of_a_cell_are_those_of_its_linear_layers():
    cell, linear, x = nn.RNNCell(3, 5), nn.Linear(3, 5), torch.randn(50, 3)
    linear.load_state_dict({"weight": cell.weight_ih, "bias": cell.bias_ih})
    nn.init.zeros_(cell.bias_hh)
    delta = torch.randn(5, 3)
    products = []
    for model, name in ((cell, "weight_ih"), (nn.Sequential(linear, nn.Tanh()), "0.weight")):
        (curvature := Curvature(model)).add([x])
        products.append((curvature @ {name: delta})[name])
    torch.testing.assert_close(*products)
