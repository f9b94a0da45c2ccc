"""A path's ends are the two models, and what lies between is a sound model."""

import copy

import pytest
import torch
from torch import nn

from avalanche_subspace import Curvature, CurvaturePath
from tests.plain import in_batches, mlp, sentences, tiny_gpt2, train, two_tasks

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*tie_word_embeddings")
FIRST, SECOND = two_tasks(batches=8, size=64)


def test_an_end_that_the_weights_do_not_describe_is_an_error():
    with pytest.raises(ValueError, match="does not give start's outputs"):
        CurvaturePath(mlp(nn.LeakyReLU(0.5)), mlp(nn.LeakyReLU(0.1)), FIRST)


def test_ends_that_share_a_trained_tensor_are_an_error():
    start, end = mlp(), mlp()
    end[0] = start[0]
    with pytest.raises(ValueError, match=r"share 0.weight"):
        CurvaturePath(start, end, FIRST)


def test_pissa_needs_a_copy_from_before_the_adapter():
    peft = pytest.importorskip("peft")
    start = copy.deepcopy(base := mlp())
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights="pissa"))
    train(tuned, torch.optim.SGD(tuned.parameters(), lr=0.1), SECOND)
    with pytest.raises(ValueError, match="before adapting it"):
        CurvaturePath(base, tuned, FIRST)
    torch.testing.assert_close(CurvaturePath(start, tuned, FIRST).at(0), start.state_dict())


def test_a_tied_head_that_peft_trains_has_exact_ends():
    peft = pytest.importorskip("peft")
    start, batches = tiny_gpt2().eval(), in_batches(sentences(1, 20))
    config = peft.LoraConfig(r=2, target_modules=["c_fc"], modules_to_save=["lm_head"])
    tuned = peft.get_peft_model(copy.deepcopy(start), config)
    tuned(**batches[0]).loss.backward()
    torch.optim.SGD(tuned.parameters(), lr=1).step()
    path, merged = CurvaturePath(start, tuned, batches), copy.deepcopy(tuned).merge_and_unload()
    for position, model in enumerate((start, tuned)):
        merged.load_state_dict(path.at(position))
        torch.testing.assert_close(merged(**batches[0]).logits, model(**batches[0]).logits, atol=1e-4, rtol=0)


def test_batch_norms_statistics_are_those_of_both_tasks_at_that_point():
    old, new = ([(x + 3, y) for x, y in task] for task in (FIRST, SECOND))
    train(start := mlp(nn.BatchNorm1d(8)), torch.optim.SGD(start.parameters(), lr=0.1), old)
    train(end := copy.deepcopy(start), torch.optim.SGD(end.parameters(), lr=0.3), new)
    (curvature := Curvature(start)).add(old)
    with pytest.raises(ValueError, match="must be measured again"):
        CurvaturePath(start, end, curvature)
    end.load_state_dict(CurvaturePath(start, end, old, new).at(0.5))
    variance, mean = torch.var_mean(end[0](torch.cat([x for x, _ in old + new])), dim=0)
    torch.testing.assert_close(end[1].running_mean, mean, atol=1e-3, rtol=0)
    torch.testing.assert_close(end[1].running_var, variance, atol=0, rtol=0.03)


def test_a_spectral_norms_vectors_fit_the_weights():
    start, end = (nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))) for _ in range(2))
    end.load_state_dict(CurvaturePath(start, end, FIRST, SECOND).at(0.5))
    assert torch.linalg.matrix_norm(end.eval()[0].weight, 2).item() == pytest.approx(1, abs=0.01)


def test_the_repair_survives_bfloat16():
    x = (torch.randn(1024, 256) / torch.arange(1, 257)) @ torch.linalg.qr(torch.randn(256, 256)).Q
    start = nn.Linear(256, 64, bias=False).bfloat16()
    end = copy.deepcopy(start)
    end.weight.data = (start.weight + 1e-4 * torch.randn(64, 256)).bfloat16().detach()
    repaired = CurvaturePath(start, end, x.bfloat16().split(256)).at(0.9)["weight"]
    left, whole = ((x @ (each.float() - start.weight).T).square().sum() for each in (repaired, end.weight))
    assert repaired.dtype == torch.bfloat16 and left < 0.3 * whole
