import math
import pickle
from types import SimpleNamespace

import pytest
import torch
from timm.models.cait import ClassAttn

from avalanche_subspace.models import DyToxTransformer, PODResNet
from avalanche_subspace.models.podnet import PODBlock, local_similarity
from tests.strategies.helpers import small_transformer


def with_classes(model, *blocks):
    for classes in blocks:
        model.adaptation(SimpleNamespace(classes_in_this_experience=classes))
    return model


def test_the_cifar_backbone_has_the_published_size_and_maps():
    model = with_classes(PODResNet(), [0, 1])
    sizes = [parameter.numel() for parameter in model.levels.parameters()]
    assert (sum(sizes), len(sizes)) == (463_504, 93)
    outputs = model(torch.randn(2, 3, 32, 32), details=True)
    assert [m.shape[1:] for m in outputs.maps] == [(16, 32, 32), (32, 16, 16), (64, 8, 8), (64, 8, 8)]
    assert all(m.min() < 0 and m.is_contiguous(memory_format=torch.channels_last) for m in outputs.maps)
    model.add_stable_branch()
    assert sum(p.numel() for name, p in model.named_parameters() if name.endswith("factors")) == 51_248


def test_the_imagenet_backbone_is_resnet18_with_a_small_stem():
    model = PODResNet(layout="imagenet")
    assert sum(p.numel() for p in model.levels.parameters()) == 11_176_512 - 64 * 3 * (49 - 9)
    maps = model(torch.randn(2, 3, 32, 32), details=True).maps
    assert [m.shape[1:3] for m in maps] == [(64, 16), (128, 8), (256, 4), (512, 2)]
    assert all(m.min() < 0 for m in maps)


def test_a_projection_shortcut_equals_one_with_the_stride_in_its_convolution():
    block, x = PODBlock(16, 32, projection=True).eval(), torch.randn(2, 16, 7, 7)
    subsampled = block(x)
    block.shortcut[0].stride = (2, 2)
    torch.testing.assert_close(block.residual(x) + block.shortcut(x), subsampled)
    torch.testing.assert_close(pickle.loads(pickle.dumps(block))(x), subsampled)  # As a checkpoint has it.


def test_local_similarity_by_hand():
    proxies = torch.tensor([[5.0, 0], [0, 2], [-1, 0], [-3, 0]])
    scores = local_similarity(torch.tensor([[7.0, 0]]), [proxies[:2], proxies[2:]], 2)
    assert scores[0].tolist() == pytest.approx([-2 / (1 + math.exp(2)), -4])


@pytest.mark.parametrize("layout", ["cifar", "imagenet"])
def test_the_stable_branch_does_not_change_the_logits(layout):
    model, x = with_classes(PODResNet(layout=layout, blocks=2, width=4), [0, 1]), torch.randn(4, 3, 16, 16)
    model(x)
    before = model.eval()(x)
    model.add_stable_branch()
    torch.testing.assert_close(model(x), before)


@pytest.mark.parametrize("network", [lambda: PODResNet(blocks=2, width=4), small_transformer])
def test_logits_go_by_class_id_and_evaluation_adds_no_weights(network):
    model = with_classes(network(), [4, 1], [0]).eval()
    names = list(model.state_dict())
    with_classes(model, [6])
    assert list(model.state_dict()) == names
    x = torch.randn(2, 3, 8, 8)
    assert torch.equal(model(x)[:, [1, 4, 0]], model(x, details=True).scores)
    assert model(x)[:, [2, 3, 5, 6]].eq(-1000).all()
    assert model.columns(torch.tensor([0, 1, 4])).tolist() == [2, 0, 1]


def test_dytox_has_the_published_size():
    model = with_classes(DyToxTransformer(), range(100))
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 1) == 10.7


def test_all_tokens_at_once_equal_class_attention_for_each_alone():
    model = with_classes(small_transformer(), [0], [1], [2]).double().eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    block, alone = model.task_block, ClassAttn(8, num_heads=4).double()
    alone.proj = block.attn.proj
    for layer, weight in zip((alone.q, alone.k, alone.v), block.attn.qkv.weight.chunk(3), strict=True):
        layer.weight.data = weight
    patches = torch.randn(2, 4, 8, dtype=torch.float64)
    for token, embedding in zip(model.tokens, model._task_attention(patches).unbind(1), strict=True):
        read = token + alone(block.norm1(torch.cat([token.expand(2, 1, 8), patches], dim=1)))[:, 0]
        torch.testing.assert_close(embedding, read + block.mlp(block.norm2(read)))
