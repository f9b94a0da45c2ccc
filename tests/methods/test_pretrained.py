"""Models from transformers and PEFT, built tiny from their configs."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from avalanche_subspace import CurvaturePath, Protection
from tests.plain import flat, in_batches, sentences, tiny_gpt2

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*pin_memory")
OLD, NEW = in_batches(sentences(1, 4)), in_batches(sentences(10, 20))


def fine_tune(model, guard=None, lr=0.01, batches=NEW * 3):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=lr)
    if guard:
        guard.attach(optimizer)
    for batch in batches:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()


def remembering(model, batches=OLD, **settings):
    (guard := Protection(model, **settings)).remember(batches)
    return guard


def with_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn", "c_fc"], **options))


def test_conv1d_takes_the_steps_of_its_linear_twin():
    model = tiny_gpt2()
    twin = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if type(layer).__name__ == "Conv1D":
            linear = nn.Linear(*layer.weight.shape)
            linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
            twin.set_submodule(name, linear)
    for each in (model.double(), twin.double()):
        fine_tune(each, guard := remembering(each), batches=NEW[:2])
        assert guard.treatment["transformer.h.0.attn.c_proj.weight"] == "kronecker"
    torch.testing.assert_close(model(**OLD[0]).logits, twin(**OLD[0]).logits, atol=1e-5, rtol=0)


def test_padding_on_either_side_counts_for_nothing():
    model, texts = tiny_gpt2(), [torch.randint(1, 20, (length,)) for length in (3, 8, 5)]
    factors = []
    for side in (None, "right", "left"):
        batches = [{"input_ids": text[None]} for text in texts]
        if side:
            tokens = nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_side=side)
            places = ((tokens > 0).cumsum(dim=1) - 1).clamp(min=0)
            batches = [{"input_ids": tokens, "attention_mask": (tokens > 0).long(), "position_ids": places}]
        factors.append(
            {
                n: kept["inputs"]
                for n, kept in remembering(model, batches).state_dict()["kept"]["layers"].items()
            }
        )
    torch.testing.assert_close(factors[1], factors[0])
    torch.testing.assert_close(factors[2], factors[0])


def test_tied_embeddings_stay_tied_and_added_tokens_are_free():
    model = tiny_gpt2()
    guard = remembering(model, strength=1e6)
    model.resize_token_embeddings(27, mean_resizing=False)
    before = model.lm_head.weight.detach().clone()
    fine_tune(model, guard, batches=in_batches(sentences(15, 27))[:1])
    moved = (model.lm_head.weight - before).abs()
    assert model.lm_head.weight is model.transformer.wte.weight
    assert moved[:20].max() < 1e-4
    torch.testing.assert_close(moved[20:], torch.full((7, 8), 0.01), atol=1e-4, rtol=0)


@pytest.mark.parametrize("adapter_first", [True, False])
def test_a_fresh_adapter_holds_the_merged_weight(adapter_first):
    """One token is kept, which leaves room to learn the others."""
    kept, outcomes = [{"input_ids": torch.ones(1, 1, dtype=torch.long)}] * 32, []
    for strength in (0, 300):
        torch.manual_seed(0)
        model = with_lora(tiny_gpt2()) if adapter_first else tiny_gpt2()
        guard = remembering(model, kept, strength=strength)
        model = model if adapter_first else with_lora(model)
        before, loss = model(**kept[0]).logits, model(**NEW[0]).loss
        fine_tune(model, guard, lr=1e-3)  # Short steps, since the curvature is a local measure.
        outcomes.append(((model(**kept[0]).logits - before).norm(), loss - model(**NEW[0]).loss))
    (free_drift, free_gain), (drift, gain) = outcomes
    assert drift / gain < 0.25 * free_drift / free_gain
    assert gain > 0


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"use_dora": True}], ids=str)
def test_a_path_to_an_adapted_model(options):
    base = tiny_gpt2().eval()
    plain = copy.deepcopy(base)
    fine_tune(tuned := with_lora(base, **options))
    expected = {0: plain(**OLD[0]).logits, 1: tuned(**OLD[0]).logits}
    path = CurvaturePath(base, tuned, OLD)
    for position, logits in expected.items():
        plain.load_state_dict(path.at(position))
        torch.testing.assert_close(plain(**OLD[0]).logits, logits)
    for name, parameter in tuned.named_parameters():
        parameter.data *= 2 if "lora_A" in name else 0.5 if "lora_B" in name else 1
    torch.testing.assert_close(CurvaturePath(base, tuned, OLD).at(0.5), path.at(0.5))


def trainer(folder, keep=OLD, **options):
    from avalanche_subspace.huggingface import ProtectionCallback

    torch.manual_seed(0)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    callbacks = [] if keep is None else [ProtectionCallback(keep)]
    return transformers.Trainer(tiny_gpt2(), arguments, train_dataset=sentences(10, 20), callbacks=callbacks)


def test_trainer_resumes_to_the_weights_of_an_unbroken_run(tmp_path):
    whole, resumed, free = (
        trainer(tmp_path / "a"),
        trainer(tmp_path / "b", keep=[]),
        trainer(tmp_path / "c", None),
    )
    start = flat(whole.model)
    whole.train()
    free.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "a" / "checkpoint-2"))
    assert torch.equal(flat(resumed.model), flat(whole.model))
    assert 0 < (flat(whole.model) - start).norm() < 0.8 * (flat(free.model) - start).norm()
    with pytest.raises(ValueError, match="holds no protection"):
        trainer(tmp_path / "d").train(resume_from_checkpoint=str(tmp_path / "c" / "checkpoint-2"))


def test_own_text_follows_the_models_distribution_and_changes_nothing():
    from avalanche_subspace.huggingface import own_text

    model, tokenizer = tiny_gpt2(), SimpleNamespace(bos_token_id=0)
    state = torch.get_rng_state()
    [batch] = own_text(model, tokenizer, samples=2000, length=3, batch_size=2000)
    assert model.training and torch.equal(state, torch.get_rng_state())
    expected = model(batch["input_ids"]).logits[:, :2].softmax(dim=2).mean(dim=0)
    found = nn.functional.one_hot(batch["input_ids"][:, 1:], 20).float().mean(dim=0)
    torch.testing.assert_close(found, expected, atol=0.04, rtol=0)
