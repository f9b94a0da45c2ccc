"""The sample stands for the data, and counts each output as the model's loss does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from avalanche_subspace import CurvaturePath, Protection, hessian_spectrum
from avalanche_subspace.core.data.drawing import draw
from avalanche_subspace.core.data.sampling import in_batches
from tests.plain import mlp, tiny_gpt2, word_tokenizer

SORTED = torch.arange(10.0).repeat_interleave(1000)[:, None]


@pytest.mark.parametrize(
    "data",
    [
        lambda: DataLoader(TensorDataset(SORTED), 1000),
        lambda: [(rows,) for rows in SORTED.split(1000)],
        lambda: ((rows,) for rows in SORTED.split(1000)),
    ],
    ids=["loader", "list", "generator"],
)
def test_large_sorted_batches_give_every_class_its_share(data):
    batches = draw(data(), 2000, lambda batch: [batch[0]])
    assert [len(x) for (x,) in batches] == [1000, 1000]
    counts = torch.cat([x for (x,) in batches]).flatten().long().bincount(minlength=10)
    assert counts.min() > 150 and counts.max() < 250


def test_rows_that_affect_one_another_stay_in_their_batches():
    batches = draw(list(SORTED.split(1000)), 2000, lambda x: [x - x.mean()])
    assert [len(x.unique()) for x in batches] == [1, 1]


def test_only_what_is_used_is_read():
    class Counting(TensorDataset):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    Protection(nn.Linear(1, 2), samples=200).remember(DataLoader(data := Counting(SORTED), 50))
    assert data.reads == 200


def test_no_batch_is_smaller_than_the_smallest_of_training():
    assert [len(rows) for rows in in_batches(torch.arange(100), 33, 16, 4)] == [16, 16, 4]
    assert [len(rows) for rows in in_batches(torch.arange(33), 33, 16, 16)] == [16, 16]


def test_batches_count_for_their_tokens_after_the_shift():
    start, end = tiny_gpt2().eval(), tiny_gpt2()
    texts = torch.randint(20, (16, 2)), torch.randint(20, (2, 16))
    data = [{"input_ids": each, "labels": each} for each in texts]
    losses = [
        F.cross_entropy(start(t).logits[:, :-1].mT, t[:, 1:], reduction="none").flatten() for t in texts
    ]
    found = CurvaturePath(start, end, data).tradeoff(data, data, [0]).old_losses
    assert found == pytest.approx([torch.cat(losses).mean().item()], rel=1e-5)


def test_the_sources_mask_is_not_applied_to_the_target():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **sizes))
    source, target, factors = torch.randint(2, 20, (2, 2)), torch.randint(2, 20, (2, 6)), []
    for padding in (0, 4):
        tokens = F.pad(source, (0, padding))
        (guard := Protection(model)).remember(
            [{"input_ids": tokens, "attention_mask": tokens > 0, "labels": target}]
        )
        factors.append(
            guard.state_dict()["kept"]["layers"]["decoder.block.0.layer.2.DenseReluDense.wi"]["inputs"]
        )
    torch.testing.assert_close(*factors)


def test_data_without_a_target_and_a_loss_that_is_not_finite_are_errors():
    x, hidden = torch.randn(8, 6), torch.full((8,), -100)
    with pytest.raises(ValueError, match="no target"):
        hessian_spectrum(mlp(), [(x, hidden)], k=1)
    path = CurvaturePath(mlp(), mlp(), [x])
    with pytest.raises(ValueError, match="no target"):
        path.position_for([(x, hidden)], 0.1)
    with pytest.raises(ValueError, match="old data is nan"):
        path.position_for(lambda _: torch.nan, 0.1)


def test_own_text_goes_through_the_chat_template():
    from avalanche_subspace.huggingface import own_text

    template = (
        "{% for m in messages %}2 {{ m.content }} 3 {% endfor %}{% if add_generation_prompt %}4{% endif %}"
    )
    model, tokenizer = tiny_gpt2(), word_tokenizer(chat_template=template)
    [batch] = own_text(model, tokenizer, samples=4, length=5)
    assert batch["input_ids"][:, 0].tolist() == [2] * 4
    [batch] = own_text(model, tokenizer, prompts=["7 8", "9"], samples=2, length=5)
    assert batch["input_ids"][0, :5].tolist() == [2, 7, 8, 3, 4]
    assert batch["input_ids"][1, :4].tolist() == [2, 9, 3, 4]
    assert (batch["labels"][:, :4] == -100).all() and batch["labels"][1, 4] == batch["input_ids"][1, 4]
