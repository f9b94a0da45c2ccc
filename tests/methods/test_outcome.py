"""No task ends ruined or unlearned in silence, whatever the model's outputs are."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avalanche_subspace import GPM, Consolidation, ConsolidationPlugin, GaussianHead, Protection
from avalanche_subspace.methods import consolidation
from tests.helpers import network, split_blobs, strategy_for
from tests.plain import flat, mlp, tiny_gpt2, train, two_tasks

FIRST, SECOND = two_tasks()


def end(method, batches):
    return getattr(method, "consolidate", method.remember)(batches)


@pytest.mark.parametrize("rate", [1e6, float("inf")])
@pytest.mark.parametrize("earlier", [[], [FIRST]], ids=["first task", "second task"])
@pytest.mark.parametrize("kind", [Consolidation, lambda model: Protection(model, strength=1), GPM])
def test_a_task_that_diverges_is_undone_and_can_be_trained_again(kind, earlier, rate):
    method = kind(model := mlp())
    method.attach(optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
    for batches in earlier:
        train(model, optimizer, batches)
        end(method, batches)
    sound = flat(model)
    optimizer.param_groups[0]["lr"] = rate
    train(model, optimizer, [(x, (y + 1) % 3) for x, y in SECOND])
    if rate < float("inf") and kind is Consolidation:  # Its proximal step would hold even this rate back.
        model[2].weight.data *= 1e3
        method.accept_weights()
    with pytest.raises(FloatingPointError, match="has diverged"):
        end(method, SECOND)
    assert torch.equal(flat(model), sound)
    optimizer.param_groups[0]["lr"] = 0.1
    train(model, optimizer, SECOND)
    end(method, SECOND)
    assert method.tasks == len(earlier) + 1


def test_the_plugin_names_the_experience_that_has_diverged():
    strategy = strategy_for(model := network(), [ConsolidationPlugin()], lr=float("inf"))
    sound = flat(model)
    with pytest.raises(FloatingPointError, match=r"has diverged.*experience 0.*lower learning rate"):
        strategy.train(split_blobs().train_stream)
    assert torch.equal(flat(model), sound)


def kept_progress():
    torch.manual_seed(0)
    method = Consolidation(model := mlp())
    for _ in range(20):
        method.remember(SECOND)
    method.attach(optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
    train(model, optimizer, SECOND, epochs=10)
    trained = sum(F.cross_entropy(model(x), y).item() for x, y in SECOND) / len(SECOND)
    outcome = method.consolidate(SECOND)
    return (outcome.loss_before - outcome.loss) / (outcome.loss_before - trained)


def test_the_merge_never_gives_back_most_of_what_was_learned(monkeypatch):
    assert 0.93 <= kept_progress() < 1
    monkeypatch.setattr(consolidation, "MIN_KEPT_PROGRESS", 0)
    assert kept_progress() < 0.2


def test_a_task_that_was_not_learned_is_reported():
    method = Consolidation(model := mlp())
    method.attach(optimizer := torch.optim.SGD(model.parameters(), lr=0.5))
    train(model, optimizer, FIRST, epochs=30)
    method.consolidate(FIRST)
    train(model, optimizer, [(x, (y + 1) % 3) for x, y in SECOND])
    with pytest.warns(UserWarning, match="has not been learned"):
        method.consolidate(SECOND)


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_a_regressor_learns_the_same_in_any_unit(unit):
    def learn(unit):
        torch.manual_seed(0)
        model = mlp().double()
        model.register_forward_hook(lambda _, __, y: unit * y)
        method = Consolidation(model)
        method.attach(optimizer := torch.optim.SGD(model.parameters(), lr=0.1 / unit**2))
        for task in two_tasks(torch.float64):
            batches = [(x, unit * (x[:, :3] - x[:, 3:]).sigmoid()) for x, _ in task]
            for x, y in batches * 30:
                optimizer.zero_grad()
                F.mse_loss(model(x), y).backward()
                optimizer.step()
            method.consolidate(batches, criterion=F.mse_loss)
        assert method.tasks == 2
        return flat(model)

    torch.testing.assert_close(learn(unit), learn(1.0))


class Proposing(nn.Module):
    """The proposal picks which inputs are used. The auxiliary layer runs, and decides nothing."""

    def __init__(self):
        super().__init__()
        self.proposal, self.auxiliary, self.head = nn.Linear(6, 6), nn.Linear(6, 1), nn.Linear(2, 3)

    def forward(self, x):
        self.auxiliary(x)
        return self.head(x.gather(1, self.proposal(x).topk(2).indices))


def test_a_layer_that_decides_the_outputs_without_a_gradient_is_named():
    (method := Protection(model := Proposing())).remember(FIRST)
    method.attach(optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
    with pytest.raises(ValueError, match=r"^proposal.weight, proposal.bias can train.*without a gradient"):
        train(model, optimizer, SECOND)
    model.proposal.requires_grad_(False)
    train(model, optimizer, SECOND)


def test_a_language_model_that_is_very_sure_keeps_most_of_its_text():
    pytest.importorskip("transformers")

    def counting(step):
        tokens = (torch.randint(40, (256, 1)) + step * torch.arange(12)) % 40
        return [{"input_ids": rows, "labels": rows} for rows in tokens.split(16)]

    def fit(model, batches, lr, method=None):
        optimizer = torch.optim.Adam(model.parameters(), lr=lr)
        method and method.attach(optimizer)
        for batch in batches:
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
        return model(**old[0]).loss.item(), model(**new[0]).loss.item()

    torch.manual_seed(0)
    model, old, new = (
        tiny_gpt2(vocab_size=40, n_embd=32, n_layer=2, initializer_range=0.02),
        *map(counting, (1, 3)),
    )
    sure, unlearned = fit(model, old * 10, 5e-3)
    plain, _ = fit(copy.deepcopy(model), new * 3, 1e-3)
    (method := Protection(model)).remember(old)
    protected, learned = fit(model, new * 3, 1e-3, method)
    assert sure < 0.05 and protected < plain / 2 and learned < unlearned / 4


def test_padding_does_not_count_in_question_answering():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertForQuestionAnswering(transformers.BertConfig(vocab_size=24, **sizes))
    tokens, factors = torch.randint(1, 24, (6, 4)), []
    for padding in (0, 12):
        ids = F.pad(tokens, (0, padding))
        (method := Protection(model)).remember([{"input_ids": ids, "attention_mask": (ids > 0).long()}])
        factors.append({name: x["inputs"] for name, x in method.state_dict()["kept"]["layers"].items()})
    torch.testing.assert_close(*factors)


def test_the_head_alone_undoes_a_backbone_that_has_diverged():
    (head := GaussianHead(model := mlp())).update(FIRST)
    sound = model.eval()(FIRST[0][0])
    train(model, torch.optim.SGD(model.parameters(), lr=float("inf")), SECOND)
    with pytest.raises(FloatingPointError, match="has diverged"):
        head.update(SECOND)
    assert torch.equal(model.eval()(FIRST[0][0]), sound)
