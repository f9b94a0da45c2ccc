import copy

import pytest
import torch
import torch.nn.functional as F
from avalanche.training import Replay
from torch import nn

from avalanche_subspace import ConsolidationPlugin, ForgettingPlugin, explain_forgetting
from avalanche_subspace.analysis.attribution import directions, integration
from avalanche_subspace.models import MultiHeadMLP
from tests.experiments.helpers import result, run
from tests.helpers import SIZE, logged, network, random_state, seed_everything, split_blobs, strategy_for
from tests.paths.test_curvature_path import fine_tuned
from tests.plain import in_batches, mlp, sentences, tiny_gpt2


def loss(model, batches):
    x, y = map(torch.cat, zip(*batches, strict=True))
    return F.cross_entropy(copy.deepcopy(model).eval()(x), y).item()


def test_the_parts_sum_to_the_rise_and_nothing_is_changed():
    convolution = nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 2, 3, padding=1), nn.Flatten()
    start, end, old, _ = fine_tuned(mlp(nn.BatchNorm1d(8), *convolution, nn.Dropout(0.1)))
    end[3].load_state_dict(start[3].state_dict())
    states, randomness = [copy.deepcopy(model.state_dict()) for model in (start, end)], random_state()
    account = explain_forgetting(start, end, old)
    assert account.total == pytest.approx(loss(end, old) - loss(start, old), rel=1e-5)
    assert sum(account.by_layer.values()) == pytest.approx(account.total, rel=0.01)
    assert list(account.by_layer) == ["0", "1", "3", "7", "(buffers)"] and account.by_layer["3"] == 0
    assert account.in_sharpest(10**9) == pytest.approx(
        sum(account.by_layer.values()) - account.by_layer["(buffers)"]
    )
    torch.testing.assert_close([start.state_dict(), end.state_dict()], states, atol=0, rtol=0)
    assert end.training and random_state() == randomness
    assert account.to_frame()["share"].sum() == pytest.approx(1, abs=0.01)
    assert "(buffers)" in str(account) and "<img" in account._repr_html_()


def test_each_direction_has_its_closed_form_part():
    """For a linear model whose squared loss starts at 0, it is the eigenvalue times the squared change."""
    x = torch.randn(200, 4).double() * torch.tensor([3, 2, 1, 0.5])
    start, end = (nn.Linear(4, 1, bias=False).double() for _ in range(2))
    nn.init.zeros_(start.weight)
    account = explain_forgetting(start, end, [(x, torch.zeros(200, 1).double())], criterion=F.mse_loss)
    values, vectors = torch.linalg.eigh(x.T @ x / 200)
    parts = (values * (end.weight[0] @ vectors).square()).flip(0)
    assert [account.in_sharpest(k) for k in range(5)] == pytest.approx([0, *parts.cumsum(0).tolist()])
    torch.testing.assert_close(
        account.change_in_sharpest(1)["weight"], end.weight @ vectors[:, 3:] @ vectors[:, 3:].T
    )
    assert account.directions_for((parts[:2].sum() / parts.sum()).item() - 1e-6) == 2


def test_compact_factors_and_grouped_directions_keep_the_sum(monkeypatch):
    start, end, old, _ = fine_tuned(
        nn.Sequential(nn.Linear(6, 1100), nn.LayerNorm(1100), nn.Tanh(), nn.Linear(1100, 3))
    )
    whole = explain_forgetting(start, end, old, rank=8)
    monkeypatch.setattr(directions, "_UNBINNED", 20)
    grouped = explain_forgetting(start, end, old, rank=8)
    for account in (whole, grouped):
        assert account.parts().directions.sums[-2] == pytest.approx(account.in_sharpest(10**9), rel=1e-3)
        assert account.parts().directions.counts[-2] == sum(p.numel() for p in start.parameters())
    assert grouped.in_sharpest(20) == pytest.approx(whole.in_sharpest(20))


def test_what_is_left_is_said(monkeypatch):
    class Stairs(nn.Module):
        def forward(self, x):
            return x.round()

    monkeypatch.setattr(integration, "_MAX_INTERVALS", 8)
    start, end, old, _ = fine_tuned(mlp())
    for model in (start, end):
        model.insert(1, Stairs())
    account = explain_forgetting(start, end, old)
    assert account.unexplained and "left unexplained after 9 points" in str(account)


def test_new_rows_have_their_own_entry():
    start, _, old, _ = fine_tuned(mlp())
    end = copy.deepcopy(start)
    end[2] = nn.Linear(8, 5)
    end[2].weight.data[:3], end[2].bias.data[:3] = start[2].weight, start[2].bias
    assert explain_forgetting(start, end, old).by_layer == {
        "0": 0,
        "2": 0,
        "(new rows)": pytest.approx(loss(end, old) - loss(start, old), rel=1e-4),
    }


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_on_a_language_model(dtype):
    peft, base, old = pytest.importorskip("peft"), tiny_gpt2().to(dtype), in_batches(sentences(1, 9))
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["c_fc"]))
    tuned(**old[0]).loss.backward()
    torch.optim.SGD(tuned.parameters(), lr=3, maximize=True).step()
    account = explain_forgetting(base, tuned, old)
    assert {name: part for name, part in account.by_layer.items() if part} == {
        "transformer.h.0.mlp.c_fc": pytest.approx(account.total, rel=0.01)
    }


@pytest.mark.parametrize("head", ["growing", "cosine", "tasks"])
def test_the_plugin_logs_a_whole_account_and_changes_no_bit(head, device):
    outcomes = []
    for plugins in ([], [ForgettingPlugin(samples=20, every=3)]):
        seed_everything()
        model = (
            MultiHeadMLP(input_size=SIZE, width=8)
            if head == "tasks"
            else network(head, nn.BatchNorm1d(8), nn.Dropout())
        )
        strategy = strategy_for(model, [*plugins, ConsolidationPlugin()], Replay, device=device)
        strategy.train(split_blobs(tasks=head == "tasks").train_stream)
        outcomes.append(([tensor.tolist() for tensor in model.state_dict().values()], random_state()))
    assert outcomes[0] == outcomes[1]
    account = plugins[0].account
    assert abs(account.unexplained) <= 0.01 * abs(account.total)
    assert (
        list(logged(strategy, "Forgetting/total")) == [1, 2] and len(logged(strategy, "Forgetting/rise")) > 3
    )
    assert (account.by_layer["(new rows)"] == pytest.approx(0, abs=1e-6)) == (head == "tasks")


def test_the_report_shows_it_and_does_not_charge_its_samples(tmp_path):
    assert run(tmp_path, methods={"a": {"plugins": [{"type": "ForgettingPlugin", "samples": 32}]}}) == 0
    assert all(
        name in (tmp_path / "out/report.md").read_text() for name in ("forgetting_0.png", "old_loss.png")
    )
    assert result(tmp_path / "out/a/seed-0")["stored_bytes"] == 0
